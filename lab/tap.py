# SPDX-License-Identifier: GPL-2.0-or-later
"""A tap device in a network namespace of its own, which lasts as long as its descriptors."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

from lab.host import REPOSITORY, LabError
from lab.lines import FRAME_TYPE

_NAME = b"tap0"
_IFREQ = "16sH22x"
_TUNSETIFF = 0x400454CA
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_IFF_TAP, _IFF_MULTI_QUEUE, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x100, 0x1000, 0x4000


def open_tap(queues: int) -> tuple[socket.socket, list[int]]:
    """A packet socket on the host's side of a new tap, and a descriptor for each queue."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        as_root = ["--map-root-user"] if os.geteuid() else []
        command = ["unshare", "--net", *as_root, sys.executable, "-m", "lab.tap", str(queues)]
        done = subprocess.run(
            command,
            stdin=theirs.fileno(),
            cwd=REPOSITORY,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise LabError(f"cannot make a tap in a network namespace:\n{done.stderr}")
        _, (packets, *fds), _, _ = socket.recv_fds(ours, 1, queues + 1)
    return socket.socket(fileno=packets), fds


def _create_in_namespace(queues: int) -> None:
    flags = _IFF_TAP | _IFF_MULTI_QUEUE | _IFF_NO_PI | _IFF_VNET_HDR
    fds = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(queues)]
    for fd in fds:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack(_IFREQ, _NAME, flags))
    packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    fcntl.ioctl(packets, _SIOCSIFFLAGS, struct.pack(_IFREQ, _NAME, _IFF_UP))
    packets.bind((_NAME.decode(), FRAME_TYPE))
    socket.send_fds(socket.socket(fileno=0), [b"."], [packets.fileno(), *fds])


if __name__ == "__main__":
    _create_in_namespace(int(sys.argv[1]))
