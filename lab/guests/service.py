# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest's counter service (programs/agent/service.c), seen from outside and from inside."""

from lab.host import wait_for
from lab.machines.vm import LabVM
from lab.network.lines import Lines


class Service:
    """Starts serving at `address` in the guest.

    `outside` is what a client sees: a new TCP connection to that port, or the lines
    of the channel with the id `channel`, which for a NIC is its address. The methods
    look through the agent, and so work while output is held.
    """

    def __init__(self, vm: LabVM, address: int | str, channel: str | None = None) -> None:
        self.address = address
        self._agent = vm.agent
        self._agent.call("serve", address)
        self.outside: Lines = (
            vm.connect(address) if isinstance(address, int) else vm.channel(channel or address)
        )

    def follow(self, vm: LabVM, channel: str | None = None) -> None:
        """After a takeover: look through the new QEMU, and at its `channel` if one is named."""
        self._agent = vm.agent
        if channel:
            self.outside = vm.channel(channel)

    def counter(self) -> int:
        return self._served()[0]

    def deliver(self, *lines: str) -> None:
        """Send lines from outside, and wait until the guest has answered them all."""
        expected = self._served()[1] + len(lines)
        for line in lines:
            self.outside.send(line)
        wait_for(lambda: self._served()[1] >= expected, f"the guest's answers on {self.address}")

    def _served(self) -> tuple[int, int]:
        counter, lines = self._agent.call("served", self.address).split()
        return int(counter), int(lines)
