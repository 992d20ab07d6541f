# SPDX-License-Identifier: GPL-2.0-or-later
"""Ethernet frames with ARP, UDP or DNS, for a NetPort to send or receive."""

import struct
from ipaddress import IPv4Address

Endpoint = tuple[IPv4Address, int]

GUEST_MAC, PEER_MAC = bytes.fromhex("525400000001"), bytes.fromhex("020000000001")
A, CNAME = 1, 5
_ARP_FOR_IPV4 = bytes.fromhex("0806 0001 0800 06 04")


def udp(source: Endpoint, target: Endpoint, data: bytes, *, to_guest: bool = False) -> bytes:
    """Without checksums."""
    macs = GUEST_MAC + PEER_MAC if to_guest else PEER_MAC + GUEST_MAC
    ip = struct.pack("!BxH4xBBxx", 0x45, 28 + len(data), 64, 17)
    ports = struct.pack("!HHHxx", source[1], target[1], 8 + len(data))
    return macs + b"\x08\x00" + ip + source[0].packed + target[0].packed + ports + data


def arp_request(own: IPv4Address, sought: IPv4Address) -> bytes:
    addresses = GUEST_MAC + own.packed + bytes(6) + sought.packed
    return b"\xff" * 6 + GUEST_MAC + _ARP_FOR_IPV4 + b"\0\1" + addresses


def arp_reply(own: IPv4Address, asker: IPv4Address) -> bytes:
    addresses = GUEST_MAC + own.packed + PEER_MAC + asker.packed
    return PEER_MAC + GUEST_MAC + _ARP_FOR_IPV4 + b"\0\2" + addresses


def dns_name(name: str) -> bytes:
    return b"".join(bytes([len(label)]) + label.encode() for label in [*name.split("."), ""])


def dns_record(name: str, kind: int, data: bytes) -> bytes:
    return dns_name(name) + struct.pack("!HHIH", kind, 1, 60, len(data)) + data


def dns_message(name: str, id: int, *answers: bytes) -> bytes:
    """A query for the addresses of `name`, or with `answers` its response."""
    head = struct.pack("!6H", id, 0x8180 if answers else 0x100, 1, len(answers), 0, 0)
    return head + dns_name(name) + struct.pack("!HH", A, 1) + b"".join(answers)
