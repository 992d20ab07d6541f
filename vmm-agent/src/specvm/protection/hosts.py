# SPDX-License-Identifier: GPL-2.0-or-later
"""What the two hosts call each other."""

import ipaddress
import socket
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

import libvirt

_ANY_PORT = 9


def host_of(uri: str) -> str | None:
    """None for the machine on which the URI is used."""
    try:
        return urlsplit(uri).hostname
    except ValueError:
        return None


def uri_for_peer(connection: libvirt.virConnect, peer: libvirt.virConnect) -> str:
    """A URI by which the host of `peer` should reach that of `connection`.

    If ours is this machine, it is the peer's own URI with our name or address in it.
    """
    ours, theirs = str(connection.getURI()), str(peer.getURI())
    if host_of(ours) or "socket" in parse_qs(urlsplit(ours).query):
        return ours
    if not (peer_host := host_of(theirs)):
        return ours
    address = _own_address_towards(peer_host)
    host = _named_like(peer_host, address) if address else str(connection.getHostname())
    parts = urlsplit(theirs)
    user = f"{parts.username}@" if parts.username else ""
    port = f":{parts.port}" if parts.port else ""
    return parts._replace(netloc=f"{user}{bracketed(host)}{port}").geturl()


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _named_like(peer_host: str, address: str) -> str:
    """SSH and TLS know a host as the user names it, and who names one host so names both."""
    with suppress(ValueError):
        ipaddress.ip_address(peer_host)
        return address
    with suppress(OSError):
        full_name = socket.getnameinfo((address, 0), socket.NI_NAMEREQD)[0]
        name = full_name if "." in peer_host else full_name.partition(".")[0]
        if address in (each[4][0] for each in socket.getaddrinfo(name, None)):
            return name
    return address


def _own_address_towards(host: str) -> str | None:
    """Connecting a datagram socket picks the route, and sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return None
