# SPDX-License-Identifier: GPL-2.0-or-later
"""Tap devices in network namespaces. A tap lasts as long as its descriptors."""

import fcntl
import socket
import struct
from contextlib import closing

from lab.network.lines import FRAME_TYPE
from lab.network.namespace import Namespace

_IFREQ = "16sH22x"
_TUNSETIFF = 0x400454CA
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_IFF_TAP, _IFF_MULTI_QUEUE, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x100, 0x1000, 0x4000


def add_tap(
    namespace: Namespace, queues: int = 0, *, vnet_header: bool = True
) -> tuple[str, list[int]]:
    """A new tap's name, and a descriptor for each queue. With 0 it is not multi-queue."""
    flags = _IFF_TAP | _IFF_NO_PI
    flags |= (_IFF_MULTI_QUEUE if queues else 0) | (_IFF_VNET_HDR if vnet_header else 0)
    fds = [namespace.open_tun() for _ in range(queues or 1)]
    name = b"tap%d"
    for fd in fds:
        name, _ = struct.unpack(
            _IFREQ, fcntl.ioctl(fd, _TUNSETIFF, struct.pack(_IFREQ, name, flags))
        )
    return name.rstrip(b"\0").decode(), fds


def open_tap(queues: int) -> tuple[socket.socket, list[int]]:
    """A tap in a namespace of its own: a packet socket on the host's side, and its queues."""
    with closing(Namespace()) as namespace:
        name, fds = add_tap(namespace, queues)
        packets = namespace.socket(socket.AF_PACKET, socket.SOCK_RAW)
    fcntl.ioctl(packets, _SIOCSIFFLAGS, struct.pack(_IFREQ, name.encode(), _IFF_UP))
    packets.bind((name, FRAME_TYPE))
    return packets, fds
