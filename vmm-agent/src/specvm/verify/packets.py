# SPDX-License-Identifier: GPL-2.0-or-later
"""Finds the parts of streams in Ethernet frames, which may be malformed in any way."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

FIN, SYN, RST = 0x01, 0x02, 0x04

_VLAN_TAGS = (0x8100, 0x88A8, 0x9100)
_IPV4, _IPV6 = 0x0800, 0x86DD
_TCP, _UDP, _FRAGMENT, _AUTHENTICATION = 6, 17, 44, 51
_IPV6_OPTIONS = (0, 43, 60)

_U16 = struct.Struct("!H")
_IPV4_HEAD = struct.Struct("!BxHHHxB2x4s4s")
_IPV6_HEAD = struct.Struct("!4xHBx16s16s")
_IPV6_OPTION = struct.Struct("!BB")
_IPV6_FRAGMENT = struct.Struct("!BxHI")
_TCP_HEAD = struct.Struct("!HHI4xBB")
_UDP_HEAD = struct.Struct("!HH4x")


class Flow(NamedTuple):
    """For the fragments of a datagram, the ports are its protocol and its id."""

    protocol: str
    source: bytes
    destination: bytes
    source_port: int
    destination_port: int

    def __str__(self) -> str:
        if self.protocol == "fragments":
            return f"fragments from {_host(self.source)} to {_host(self.destination)}"
        return (
            f"{self.protocol} from {_host(self.source)}:{self.source_port} "
            f"to {_host(self.destination)}:{self.destination_port}"
        )


class Segment(NamedTuple):
    """`sequence` is None if the data follows whatever the flow has carried before."""

    flow: Flow
    sequence: int | None
    flags: int
    data: memoryview


class _Datagram(NamedTuple):
    source: bytes
    destination: bytes
    protocol: int
    data: memoryview
    fragment_id: int | None
    fragment_offset: int


def _host(address: bytes) -> str:
    if len(address) == 4:
        return socket.inet_ntop(socket.AF_INET, address)
    return f"[{socket.inet_ntop(socket.AF_INET6, address)}]"


def segments(frame: memoryview) -> Iterator[Segment]:
    """None for a frame that is not IP, and two for the first fragment of a datagram."""
    try:
        if not (datagram := _datagram(frame)):
            return
        source, destination, protocol, data, fragment_id, offset = datagram
        if fragment_id is not None:
            flow = Flow("fragments", source, destination, protocol, fragment_id)
            yield Segment(flow, offset, 0, data)
        if protocol == _TCP and not offset:
            source_port, port, sequence, words, flags = _TCP_HEAD.unpack_from(data)
            flow = Flow("TCP", source, destination, source_port, port)
            yield Segment(flow, sequence, flags, data[(words >> 4) * 4 :])
        elif protocol == _UDP and not offset:
            flow = Flow("UDP", source, destination, *_UDP_HEAD.unpack_from(data))
            yield Segment(flow, None, 0, data[_UDP_HEAD.size :])
    except struct.error:
        return  # cut short


def _datagram(frame: memoryview) -> _Datagram | None:
    at = 12
    while (ether_type := _U16.unpack_from(frame, at)[0]) in _VLAN_TAGS:
        at += 4
    if ether_type == _IPV4:
        return _ipv4(frame[at + 2 :])
    return _ipv6(frame[at + 2 :]) if ether_type == _IPV6 else None


# In both, the length is 0 in a packet that the host has yet to cut into segments.


def _ipv4(packet: memoryview) -> _Datagram:
    words, length, id, fragment, protocol, source, destination = _IPV4_HEAD.unpack_from(packet)
    data = packet[(words & 15) * 4 : length or None]
    fragment_id = id if fragment & 0x3FFF else None
    return _Datagram(source, destination, protocol, data, fragment_id, (fragment & 0x1FFF) * 8)


def _ipv6(packet: memoryview) -> _Datagram:
    length, protocol, source, destination = _IPV6_HEAD.unpack_from(packet)
    data = packet[_IPV6_HEAD.size :][: length or None]
    while protocol in _IPV6_OPTIONS or protocol == _AUTHENTICATION:
        following, size = _IPV6_OPTION.unpack_from(data)
        data = data[(size + 2) * 4 if protocol == _AUTHENTICATION else (size + 1) * 8 :]
        protocol = following
    if protocol != _FRAGMENT:
        return _Datagram(source, destination, protocol, data, None, 0)
    protocol, offset, id = _IPV6_FRAGMENT.unpack_from(data)
    return _Datagram(source, destination, protocol, data[_IPV6_FRAGMENT.size :], id, offset & ~7)
