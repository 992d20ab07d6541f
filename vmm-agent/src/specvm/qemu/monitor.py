# SPDX-License-Identifier: GPL-2.0-or-later
"""The way to QEMU: commands in, replies and events out."""

import itertools
import json
import math
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from specvm.errors import CommandError, DisconnectedError, MonitorError

# A caller that never reads events must not grow without bound.
UNREAD_EVENTS = 10_000
LONGEST_MESSAGE = 64 << 20

# In seconds; poll() takes no more than 24 days.
_LONGEST_WAIT = 2_000_000
_RETRY_SECONDS = 0.02
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True)
class Event:
    """A QMP event. `time` is when QEMU sent it, in seconds since the epoch."""

    name: str
    data: Mapping[str, Any]
    time: float


class Monitor(Protocol):
    """What a VM needs of a connection, whatever carries it."""

    @property
    def name(self) -> str: ...

    def execute(self, command: str, arguments: Mapping[str, object] | None) -> Any: ...

    def pass_fd(self, name: str, fd: int) -> None:
        """Give QEMU a copy of `fd`, which a later command can call `name`."""

    def next_event(self, timeout: float | None) -> Event | None: ...

    def close(self) -> None: ...


class SocketMonitor:
    """A QMP Unix socket.

    It blocks in the caller's thread. An event loop would take longer for each command than
    QEMU takes for a checkpoint.
    """

    def __init__(self, path: str, timeout: float, *, greeting_timeout: float | None = None) -> None:
        self._path = path
        self._timeout = timeout
        self._events: deque[Event] = deque(maxlen=UNREAD_EVENTS)
        self._ids = itertools.count()
        self._received = bytearray()
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._connect(timeout if greeting_timeout is None else greeting_timeout)
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        return self._path

    def execute(self, command: str, arguments: Mapping[str, object] | None) -> Any:
        return self._call(command, arguments)

    def pass_fd(self, name: str, fd: int) -> None:
        self._call("getfd", {"fdname": name}, [fd])

    def next_event(self, timeout: float | None) -> Event | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._events:
            self._require_open()
            if self._receive(deadline) is None:
                return None
        return self._events.popleft()

    def close(self) -> None:
        self._socket.close()

    def peer_uid(self) -> int:
        """Whom QEMU runs as now, which need not be the one who has made the socket."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        self._call("query-name", None)
        self._send(b'{"execute":"query-name","id":"credentials"}', ())
        try:
            _, ancillary, _, _ = self._socket.recvmsg(1, socket.CMSG_SPACE(12), socket.MSG_PEEK)
            return int(struct.unpack("iII", ancillary[0][2])[1])
        except (OSError, IndexError) as error:
            raise self._lost() from error

    def _require_open(self) -> None:
        if self._socket.fileno() < 0:
            raise MonitorError(f"{self._path}: the connection is closed. Connect again.")

    def _wait_at_most(self, seconds: float) -> None:
        self._socket.settimeout(max(seconds, 0) if seconds < _LONGEST_WAIT else None)

    def _lost(self) -> MonitorError:
        return DisconnectedError(f"{self._path}: QEMU closed the connection. See if it still runs.")

    def _unusable(self, cause: str = "it does not speak QMP") -> MonitorError:
        return MonitorError(
            f"{self._path}: cannot connect: {cause}. "
            "Name the socket of QEMU's '-qmp unix:PATH,server=on,wait=off'."
        )

    def _await_greeting(self, deadline: float) -> dict[str, Any] | None:
        self._wait_at_most(0)
        while True:
            try:
                self._socket.connect(self._path)
                break
            except BlockingIOError:  # the queue of those who wait for their turn is full
                if time.monotonic() > deadline:
                    return None
                time.sleep(_RETRY_SECONDS)
        while (message := self._receive(deadline)) and "event" in message:
            if time.monotonic() > deadline:
                return None
        return message

    def _connect(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        try:
            greeting = self._await_greeting(deadline)
        except OSError as error:
            raise self._unusable(os.strerror(error.errno) if error.errno else str(error)) from error
        except DisconnectedError as error:
            raise self._unusable() from error
        if greeting is None:
            raise MonitorError(
                f"{self._path}: no QMP greeting within {timeout:g} s. Either this is not a QMP "
                "socket, or QEMU is still starting, or it is in use. One serves one client at a "
                "time: close the other, or give QEMU a second -qmp."
            )
        match greeting:
            case {"QMP": {"capabilities": list(capabilities)}}:
                pass
            case _:
                raise self._unusable()
        # Without "oob", QEMU stops reading for each command, and wakes a thread to go on.
        offered = "oob" in capabilities
        self._call("qmp_capabilities", {"enable": ["oob"]} if offered else None)

    def _call(
        self, command: str, arguments: Mapping[str, object] | None, fds: Sequence[int] = ()
    ) -> Any:
        self._require_open()
        deadline = time.monotonic() + self._timeout
        id = next(self._ids)
        request: dict[str, object] = {"execute": command, "id": id}
        if arguments:
            request["arguments"] = dict(arguments)
        self._send(_encode(request).encode(), fds)
        # Replies to commands that timed out or were interrupted come first.
        while (reply := self._receive(deadline)) is not None:
            if "error" in reply and reply.get("id", id) == id:
                raise self._refused(command, reply["error"])
            if reply.get("id") == id:
                return reply.get("return")
        raise MonitorError(
            f"{self._path}: no reply to {command} within {self._timeout:g} s. "
            "It may still take effect: check the status."
        )

    def _refused(self, command: str, error: Mapping[str, str]) -> CommandError:
        reason = error["desc"]
        if error["class"] == "CommandNotFound" and "speculation" in command:
            reason += ". Start the VM with specvm-qemu."
        return CommandError(f"{self._path}: {reason}")

    def _send(self, data: bytes, fds: Sequence[int]) -> None:
        self._wait_at_most(self._timeout)
        try:
            sent = socket.send_fds(self._socket, [data], fds) if fds else 0
            if sent < len(data):
                self._socket.sendall(data[sent:])
        except TimeoutError:
            self.close()  # QEMU may have half a command
            raise MonitorError(
                f"{self._path}: QEMU took no command for {self._timeout:g} s. Connect again."
            ) from None
        except ConnectionError as error:
            raise self._lost() from error

    def _receive(self, deadline: float | None) -> dict[str, Any] | None:
        """The next message, or None at the deadline. An event is also kept."""
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            if searched > LONGEST_MESSAGE or (searched and self._received[0] != ord("{")):
                raise self._unusable()
            if not self._fill(deadline):
                return None
        line = self._received[:end]
        del self._received[: end + 1]
        try:
            message = json.loads(line.decode())
        except (ValueError, RecursionError):
            raise self._unusable() from None
        match message:
            case {"event": str(name), "timestamp": {"seconds": int(s), "microseconds": int(us)}}:
                self._events.append(Event(name, message.get("data", {}), s + us / 1e6))
            case {"return": _} | {"error": {"class": str(), "desc": str()}} | {"QMP": _}:
                pass
            case _:
                raise self._unusable()
        return dict(message)

    def _fill(self, deadline: float | None) -> bool:
        self._wait_at_most(math.inf if deadline is None else deadline - time.monotonic())
        try:
            data = self._socket.recv(1 << 16)
        except (TimeoutError, BlockingIOError):
            return False
        except ConnectionError as error:
            raise self._lost() from error
        if not data:
            raise self._lost()
        self._received += data
        return True
