# SPDX-License-Identifier: GPL-2.0-or-later
"""An outsider's end of a channel to the guest, a line at a time."""

import select
import socket
import time
from pathlib import Path

from lab.host import PATIENCE

FRAME_TYPE = 0x88B5  # as in programs/agent/service.c

# To all, from a locally administered address.
_FRAME_HEADER = bytes.fromhex("ffffffffffff 020000000001") + FRAME_TYPE.to_bytes(2)
_SHORTEST_FRAME = 60
RARP = bytes.fromhex("8035")


class Lines:
    """Lines on a stream socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.socket.settimeout(PATIENCE)
        self._received = bytearray()

    @classmethod
    def unix(cls, path: Path) -> "Lines":
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(path))
        return cls(connection)

    @classmethod
    def tcp(cls, port: int) -> "Lines":
        connection = socket.create_connection(("127.0.0.1", port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(connection)

    def close(self) -> None:
        self.socket.close()

    def send(self, line: str) -> None:
        self._write(line.encode() + b"\n")

    def receive(self, timeout: float = PATIENCE) -> str | None:
        """The next line, or None if none is whole in time. EOFError if the peer is gone."""
        deadline = time.monotonic() + timeout
        while (end := self._received.find(b"\n")) < 0:
            if not self._fill(deadline - time.monotonic()):
                return None
        line = self._received[:end].decode(errors="replace")
        del self._received[: end + 1]
        return line

    def ask(self, line: str) -> str | None:
        self.send(line)
        return self.receive()

    def is_silent(self, seconds: float) -> bool:
        """Whether nothing is unread, and not one byte or frame comes for this long."""
        return not self._received and not self._fill(seconds)

    def _is_readable(self, timeout: float) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(max(timeout, 0) * 1000))

    def _fill(self, timeout: float) -> bool:
        if not self._is_readable(timeout):
            return False
        self._received += self._read()
        return True

    def _write(self, data: bytes) -> None:
        self.socket.sendall(data)

    def _read(self) -> bytes:
        if data := self.socket.recv(1 << 16):
            return data
        raise EOFError("the peer closed the connection")


class Frames(Lines):
    """Lines as Ethernet frames, on a socket that carries one frame in each datagram."""

    def _is_readable(self, timeout: float) -> bool:
        """Skips QEMU's own announcements, which follow a migration or a takeover."""
        deadline = time.monotonic() + timeout
        while super()._is_readable(deadline - time.monotonic()):
            if self.socket.recv(len(_FRAME_HEADER), socket.MSG_PEEK)[12:] != RARP:
                return True
            self.socket.recv(1)
        return False

    def _write(self, data: bytes) -> None:
        self.socket.send((_FRAME_HEADER + data).ljust(_SHORTEST_FRAME, b"\0"))

    def _read(self) -> bytes:
        frame = self.socket.recv(1 << 16)
        if frame[12:14] != _FRAME_HEADER[12:]:
            return b""
        return frame[len(_FRAME_HEADER) :].rstrip(b"\0")
