# SPDX-License-Identifier: GPL-2.0-or-later
"""A controller's own connection to QEMU, as `controller-link.h` describes it."""

import os
import select
import socket
import struct
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from specvm.errors import DisconnectedError, Error
from specvm.qemu.monitor import Monitor

MAX_PAYLOAD = 16 << 20

_HEADER = struct.Struct("<HHI")
_MAX_FDS = 16
_READ_SIZE = 64 << 10


@dataclass(frozen=True)
class Message:
    """The receiver closes `fds`."""

    type: int
    payload: bytes
    fds: tuple[int, ...] = ()


class Link:
    """Any thread may send, and one at a time may receive.

    QEMU sees it close when this process dies, unless a forked child has inherited it.
    """

    def __init__(self, name: str, connection: socket.socket) -> None:
        self.name = name
        self._socket = connection
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._sending = threading.Lock()
        self._input = bytearray()
        self._fds: deque[int] = deque()

    @classmethod
    def open(
        cls, monitor: Monitor, command: str, arguments: Mapping[str, object] | None = None
    ) -> Self:
        """Run a QMP command whose argument `fd` names the link."""
        fd_name = f"specvm-{uuid.uuid4().hex}"
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                monitor.pass_fd(fd_name, theirs.fileno())
            monitor.execute(command, {"fd": fd_name, **(arguments or {})})
            return cls(monitor.name, ours)
        except BaseException:
            ours.close()
            with suppress(Error):
                monitor.execute("closefd", {"fdname": fd_name})
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def fileno(self) -> int:
        """Once it is readable, call `receive(0)` until that returns None."""
        return self._socket.fileno()

    def send(self, type: int, payload: bytes = b"") -> None:
        if len(payload) > MAX_PAYLOAD:
            raise ValueError(f"a message holds {MAX_PAYLOAD} bytes at most, not {len(payload)}")
        try:
            with self._sending:
                self._socket.sendall(_HEADER.pack(type, 0, len(payload)) + payload)
        except OSError as error:
            raise self._lost() from error

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None if none is whole within `timeout` seconds."""
        end = None if timeout is None else time.monotonic() + timeout
        while (message := self._take()) is None:
            left_ms = None if end is None else max(end - time.monotonic(), 0) * 1000
            if not self._readable.poll(left_ms):
                return None
            self._read()
        return message

    def shut_down(self) -> None:
        """End the link from any thread. `receive` then raises `DisconnectedError`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shut_down()
        self._socket.close()
        while self._fds:
            os.close(self._fds.pop())

    def _lost(self) -> DisconnectedError:
        return DisconnectedError(f"{self.name}: QEMU closed the link. See if it still runs.")

    def _read(self) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, _READ_SIZE, _MAX_FDS)
        except OSError as error:
            raise self._lost() from error
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds.extend(fds)
        if not data:
            raise self._lost()
        self._input += data

    def _take(self) -> Message | None:
        if len(self._input) < _HEADER.size:
            return None
        type, fd_count, length = _HEADER.unpack_from(self._input)
        end = _HEADER.size + length
        if len(self._input) < end:
            return None
        if len(self._fds) < fd_count:
            raise Error(f"{self.name}: descriptors from QEMU got lost. Raise 'ulimit -n'.")
        payload = bytes(self._input[_HEADER.size : end])
        del self._input[:end]
        return Message(type, payload, tuple(self._fds.popleft() for _ in range(fd_count)))
