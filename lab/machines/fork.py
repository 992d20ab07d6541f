# SPDX-License-Identifier: GPL-2.0-or-later
"""The fork of a lab's VM, with the same ways in and out as its parent."""

import socket
import struct
from pathlib import Path

import specvm
from lab.guests.agent import Agent
from lab.network.lines import Lines


class LabFork:
    """Its chardevs are sockets beside its monitor. Close it when done; that does not end it."""

    def __init__(self, vm: specvm.VM) -> None:
        self.vm = vm
        self.folder = Path(vm.name).parent
        self._channels: dict[str, Lines] = {}

    def channel(self, id: str) -> Lines:
        if id not in self._channels:
            self._channels[id] = Lines.unix(self.folder / f"{id}.sock")
        return self._channels[id]

    @property
    def agent(self) -> Agent:
        return Agent(self.channel("agent"))

    def pid(self, channel: str = "agent") -> int:
        credentials = self.channel(channel).socket.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, 12
        )
        return int(struct.unpack("3i", credentials)[0])

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
