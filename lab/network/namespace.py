# SPDX-License-Identifier: GPL-2.0-or-later
"""A network namespace of our own, with sockets and programs in it. Needs no privilege.

A small process keeps the namespace, and opens descriptors in it on request. It ends
when we do.
"""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

_TUN = "/dev/net/tun"


class Namespace:
    """Interfaces can move only between a namespace and those made `beside` it."""

    def __init__(self, beside: "Namespace | None" = None) -> None:
        self._lock = threading.Lock()
        as_root = ["--map-root-user"] if os.geteuid() and not beside else []
        command = [*(beside.launcher if beside else []), "unshare", "--net", *as_root]
        self._keeper, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [*command, sys.executable, "-I", "-S", __file__], stdin=theirs.fileno()
            )
        self.pid = self._process.pid
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        # Put before a command, it runs that in the namespace, as the same process.
        self.launcher: list[str] = ["nsenter", f"--target={self.pid}", "--net", *user]
        if not self._keeper.recv(1):
            self.close()
            raise OSError("cannot make a network namespace; see unshare's message above")

    def close(self) -> None:
        """The namespace lasts until its last descriptor and program are gone too."""
        self._keeper.close()
        self._process.wait()

    def socket(self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM) -> socket.socket:
        return socket.socket(fileno=self._open(b"%d %d" % (family, type)))

    def open_tun(self) -> int:
        """A descriptor of /dev/net/tun, whose interface will be in the namespace."""
        return self._open(_TUN.encode())

    def _open(self, request: bytes) -> int:
        with self._lock:
            self._keeper.send(request)
            _, fds, _, _ = socket.recv_fds(self._keeper, 1, 1)
        if not fds:
            raise OSError(f"cannot open {request.decode()} in a namespace; see the message above")
        os.set_inheritable(fds[0], False)
        return fds[0]


def _keep() -> None:
    with socket.socket(fileno=0) as owner:
        owner.send(b".")
        while request := owner.recv(64):
            if request == _TUN.encode():
                with Path(_TUN).open("r+b", buffering=0) as tun:
                    socket.send_fds(owner, [b"."], [tun.fileno()])
            else:
                with socket.socket(*map(int, request.split())) as made:
                    socket.send_fds(owner, [b"."], [made.fileno()])


if __name__ == "__main__":
    _keep()
