# SPDX-License-Identifier: GPL-2.0-or-later
"""The way to QEMU: commands in, replies and events out."""

import asyncio
import os
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, cast

from qemu.qmp import ConnectError, ExecuteError, Message, QMPClient, QMPError, Runstate

from specvm.errors import CommandError, DisconnectedError, MonitorError

# A caller that never reads events must not grow without bound.
UNREAD_EVENTS = 10_000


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

    def next_event(self, timeout: float | None) -> Event | None: ...

    def close(self) -> None: ...


class SocketMonitor:
    """A QMP Unix socket.

    qemu.qmp runs on a private event loop in the caller's thread: a hand-over to
    another thread would add to the time of every command.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._events: deque[Event] = deque(maxlen=UNREAD_EVENTS)
        self._event_arrived = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._client = QMPClient()
        self._client.events.event_filter = self._take_event
        try:
            self._loop.run_until_complete(self._connect())
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        return self._path

    def execute(self, command: str, arguments: Mapping[str, object] | None) -> Any:
        self._require_open()
        return self._loop.run_until_complete(self._execute(command, arguments))

    def next_event(self, timeout: float | None) -> Event | None:
        if not self._events:
            self._require_open()
            self._loop.run_until_complete(self._await_event(timeout))
        return self._events.popleft() if self._events else None

    def close(self) -> None:
        if self._loop.is_closed():
            return
        # disconnect() raises whatever ended the connection, which is no news by now.
        with suppress(EOFError, OSError, QMPError):
            self._loop.run_until_complete(self._client.disconnect())
        self._loop.close()

    def _require_open(self) -> None:
        if self._loop.is_closed():
            raise MonitorError(f"{self._path}: the connection is closed. Connect again.")

    def _lost(self) -> MonitorError:
        return DisconnectedError(f"{self._path}: QEMU closed the connection. See if it still runs.")

    def _take_event(self, message: Message) -> bool:
        event = cast(Mapping[str, Any], message)
        time = event["timestamp"]["seconds"] + event["timestamp"]["microseconds"] / 1e6
        self._events.append(Event(event["event"], event.get("data", {}), time))
        self._event_arrived.set()
        # The client would keep every event that it accepts, for ever.
        return False

    async def _connect(self) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._client.connect(self._path)
        except TimeoutError:
            raise MonitorError(
                f"{self._path}: no QMP greeting within {self._timeout:g} s. A QMP socket serves "
                "one client at a time: close the other, or give QEMU a second -qmp."
            ) from None
        except ConnectError as error:
            cause = "it does not speak QMP"
            if isinstance(error.exc, OSError):
                cause = os.strerror(error.exc.errno) if error.exc.errno else str(error.exc)
            raise MonitorError(
                f"{self._path}: cannot connect: {cause}. "
                "Name the socket of QEMU's '-qmp unix:PATH,server=on,wait=off'."
            ) from error

    async def _execute(self, command: str, arguments: Mapping[str, object] | None) -> object:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._client.execute(command, arguments)
        except ExecuteError as error:
            reason = str(error)
            if error.error_class == "CommandNotFound" and "speculation" in command:
                reason += ". Start the VM with specvm-qemu."
            raise CommandError(f"{self._path}: {reason}") from None
        except TimeoutError:
            raise MonitorError(
                f"{self._path}: no reply to {command} within {self._timeout:g} s. "
                "It may still take effect: check the status."
            ) from None
        except QMPError as error:
            raise self._lost() from error

    async def _await_event(self, timeout: float | None) -> None:
        if self._client.runstate != Runstate.RUNNING:
            raise self._lost()
        self._event_arrived.clear()
        arrived = asyncio.create_task(self._event_arrived.wait())
        lost = asyncio.create_task(self._client.runstate_changed())
        waits: list[asyncio.Task[object]] = [arrived, lost]
        try:
            await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)
        if not self._events and self._client.runstate != Runstate.RUNNING:
            raise self._lost()
