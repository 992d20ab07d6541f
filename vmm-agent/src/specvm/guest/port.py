# SPDX-License-Identifier: GPL-2.0-or-later
"""The virtio-serial port of qemu-guest-agent, as QEMU sees it."""

import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specvm.errors import CommandError, GuestError
from specvm.qemu.monitor import Monitor

PORT_NAME = "org.qemu.guest_agent.0"
WAY_BY_SSH = "If ssh reaches the guest, 'specvm try --ssh USER@HOST' needs no agent"

# Seconds that QEMU may take to notice a client that comes or goes.
_NOTICE_TIME = 3


class Port:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._device = next(self._devices(), "")
        if not self._device:
            raise GuestError(
                f"{monitor.name}: the VM has no channel for qemu-guest-agent. Add a "
                f"virtserialport named {PORT_NAME}; 'specvm enable' does that for a domain. "
                f"{WAY_BY_SSH}."
            )
        self.chardev: str = self._get(self._device, "chardev")

    def is_open_in_guest(self) -> bool:
        chardevs = self._monitor.execute("query-chardev", None)
        return any(each["label"] == self.chardev and each["frontend-open"] for each in chardevs)

    def has_driver(self) -> bool:
        """Not from a reset until the next kernel has found the device. The event is held."""
        controller = self._get(self._device, "parent_bus").rpartition("/")[0]
        return bool(self._monitor.execute("x-query-virtio-status", {"path": controller})["started"])

    def connect(self) -> socket.socket:
        """Connect to the port's Unix socket, and make sure that this QEMU has answered.

        The same path can lead to another VM, if it is relative or the monitor is forwarded.
        """
        name, path = self._monitor.name, self._socket_path()
        if not self._await_client(False):
            raise GuestError(f"{name}: another program is connected to '{path}'. Close that one.")
        client = socket.socket(socket.AF_UNIX)
        try:
            client.settimeout(_NOTICE_TIME)
            client.connect(os.fspath(path))
            if not self._await_client(True):
                raise OSError("it belongs to another VM")
        except OSError as error:
            client.close()
            raise GuestError(
                f"{name}: cannot use the guest agent's socket '{path}': {error.strerror or error}. "
                "Give its chardev an absolute path, and run specvm on QEMU's host."
            ) from None
        return client

    def _get(self, path: str, property: str) -> Any:
        return self._monitor.execute("qom-get", {"path": path, "property": property})

    def _devices(self) -> Iterator[str]:
        for folder in ("/machine/peripheral", "/machine/peripheral-anon"):
            for child in self._monitor.execute("qom-list", {"path": folder}):
                device = f"{folder}/{child['name']}"
                is_port = child["type"] == "child<virtserialport>"
                if is_port and self._get(device, "name") == PORT_NAME:
                    yield device

    def _socket_path(self) -> Path:
        try:
            path = Path(self._get(f"/chardevs/{self.chardev}", "addr")["path"])
        except (CommandError, KeyError):
            raise GuestError(
                f"{self._monitor.name}: the guest agent's chardev '{self.chardev}' is not a Unix "
                f"socket. Use '-chardev socket,id={self.chardev},path=PATH,server=on,wait=off'."
            ) from None
        # QEMU's working directory is not known, but sockets tend to lie together.
        folder = Path(self._monitor.name).parent
        places = [path] if path.is_absolute() else [folder / path, folder / path.name, path]
        return next((place for place in places if place.is_socket()), path)

    def _await_client(self, connected: bool) -> bool:
        deadline = time.monotonic() + _NOTICE_TIME
        while True:
            # Before the look, so that a stall of this process is not held against QEMU.
            is_late = time.monotonic() > deadline
            if self._get(f"/chardevs/{self.chardev}", "connected") == connected:
                return True
            if is_late:
                return False
            time.sleep(0.005)
