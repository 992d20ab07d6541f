# SPDX-License-Identifier: GPL-2.0-or-later
"""QMP through libvirt, which owns the domain's only monitor and shares it among its clients."""

import json
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import libvirt
import libvirt_qemu

from specvm.errors import CommandError, DisconnectedError, MonitorError, ShutOffError
from specvm.qemu.monitor import UNREAD_EVENTS, Event
from specvm.virt.connection import (
    disconnect,
    explained,
    open_connection_for,
    reason,
    require_domain,
    within,
)

# In seconds. Python's locks refuse an infinite timeout.
_LONGEST_WAIT = 1e9


class LibvirtMonitor:
    """One run of a domain's QEMU.

    DisconnectedError means that this QEMU has exited. If only libvirtd is gone, QEMU
    probably runs on, and the error is a plain MonitorError: connect again.
    """

    def __init__(self, name: str, uri: str | None, timeout: float) -> None:
        self._name = name
        self._timeout = min(timeout, _LONGEST_WAIT)
        self._events: deque[Event] = deque(maxlen=UNREAD_EVENTS)
        self._changed = threading.Condition()
        self._stopped = self._cut_off = self._closed = False
        self._qmp_callback = self._lifecycle_callback = None
        self.connection = open_connection_for(name, uri, timeout)
        try:
            self.domain = require_domain(self.connection, name)
            with explained(name, kind=MonitorError):
                self._subscribe()
                if not self.domain.isActive():
                    raise ShutOffError(f"{name}: the domain is not running. Use 'virsh start'.")
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        return self._name

    def execute(self, command: str, arguments: Mapping[str, object] | None) -> Any:
        return self._execute(
            command, arguments, lambda text: libvirt_qemu.qemuMonitorCommand(self.domain, text, 0)
        )

    def pass_fd(self, name: str, fd: int) -> None:
        def send(text: str) -> str:
            return str(libvirt_qemu.qemuMonitorCommandWithFiles(self.domain, text, [fd], 0)[0])

        try:
            self._execute("getfd", {"fdname": name}, send)
        except DisconnectedError:
            raise
        except MonitorError as error:
            raise MonitorError(f"{error} A controller must run on the domain's host.") from error

    def _execute(
        self, command: str, arguments: Mapping[str, object] | None, send: Callable[[str], str]
    ) -> Any:
        self._require_alive()
        request = json.dumps({"execute": command, "arguments": dict(arguments or {})})
        try:
            text = within(self._timeout, lambda: send(request))
        except TimeoutError:
            raise MonitorError(
                f"{self._name}: no reply to {command} within {self._timeout:g} s. "
                "It may still take effect: check the status."
            ) from None
        except libvirt.libvirtError as error:
            raise self._failure(command, error) from error

        reply = json.loads(text)
        if "error" not in reply:
            return reply["return"]
        complaint = reply["error"]["desc"]
        if reply["error"]["class"] == "CommandNotFound" and "speculation" in command:
            complaint += ". Run 'specvm enable', then shut the domain down and start it"
        raise CommandError(f"{self._name}: {complaint}")

    def next_event(self, timeout: float | None) -> Event | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._events or self._stopped or self._cut_off or self._closed,
                timeout and min(timeout, _LONGEST_WAIT),
            )
            if self._events:
                return self._events.popleft()
        self._require_alive()
        return None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # A call that has timed out may still block the connection.
        with suppress(TimeoutError):
            within(self._timeout, self._disconnect)

    def _subscribe(self) -> None:
        self.connection.registerCloseCallback(self._take_close, None)
        self._lifecycle_callback = self.connection.domainEventRegisterAny(
            self.domain, libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE, self._take_lifecycle, None
        )
        self._qmp_callback = libvirt_qemu.qemuMonitorEventRegister(
            self.connection, self.domain, None, self._take_event, None, 0
        )

    def _disconnect(self) -> None:
        """Each callback holds a reference that would keep the socket open."""
        with suppress(libvirt.libvirtError):
            self.connection.unregisterCloseCallback()
        with suppress(libvirt.libvirtError):
            if self._qmp_callback is not None:
                libvirt_qemu.qemuMonitorEventDeregister(self.connection, self._qmp_callback)
            if self._lifecycle_callback is not None:
                self.connection.domainEventDeregisterAny(self._lifecycle_callback)
        disconnect(self.connection)

    def _require_alive(self) -> None:
        if self._closed:
            raise MonitorError(f"{self._name}: the connection is closed. Connect again.")
        if self._stopped:
            raise self._gone()
        if self._cut_off:
            raise MonitorError(f"{self._name}: lost the connection to libvirt. Connect again.")

    def _gone(self) -> MonitorError:
        return DisconnectedError(f"{self._name}: the domain has stopped. Use 'virsh start'.")

    def _failure(self, command: str, error: libvirt.libvirtError) -> MonitorError:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return self._gone()
        with suppress(libvirt.libvirtError):
            if self._stopped or not self.domain.isActive():
                return self._gone()
        return MonitorError(
            f"{self._name}: libvirt could not run {command}: {reason(error)}. "
            "It may still have taken effect: check the status."
        )

    # These three run in the thread of libvirt's event loop.

    def _take_event(
        self,
        _connection: object,
        _domain: object,
        name: str,
        seconds: int,
        microseconds: int,
        details: str | None,
        _opaque: object,
    ) -> None:
        event = Event(name, json.loads(details or "{}"), seconds + microseconds / 1e6)
        with self._changed:
            self._events.append(event)
            self._changed.notify_all()

    def _take_lifecycle(
        self, _connection: object, _domain: object, event: int, _detail: int, _opaque: object
    ) -> None:
        with self._changed:
            self._stopped |= event == libvirt.VIR_DOMAIN_EVENT_STOPPED
            self._changed.notify_all()

    def _take_close(self, _connection: object, _reason: int, _opaque: object) -> None:
        with self._changed:
            self._cut_off = True
            self._changed.notify_all()
