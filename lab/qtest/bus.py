# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest's view of memory, I/O ports and PCI, through QEMU's qtest protocol."""

import base64
from collections.abc import Sequence

from lab.host import LabError
from lab.machines.vm import LabVM
from lab.network.lines import Lines

# QEMU blocks if more replies than this are unread.
_PIPELINE = 128
_WIDTHS = {1: "b", 2: "w", 4: "l", 8: "q"}
_PAGE = 4096
_PCI_ADDRESS, _PCI_DATA = 0xCF8, 0xCFC
_PCI_COMMAND, _PCI_FIRST_BAR = 0x04, 0x10
_IO_MEMORY_AND_DMA = 7

# The drivers' buffers end here, and the RAM for tests begins.
DRIVERS_END = 32 << 20


def write_command(address: int, data: bytes) -> str:
    return f"b64write {address} {len(data)} {base64.b64encode(data).decode()}"


class Bus:
    def __init__(self, vm: LabVM) -> None:
        self.vm = vm
        self._channel = vm.channel("qtest")
        self._free_memory, self._free_port = 1 << 20, 0xC000
        self._free_window = 0xE000_0000

    def follow(self, channel: Lines) -> None:
        """Drive another QEMU with the same guest, such as a fork."""
        self._channel = channel

    def run(self, commands: Sequence[str]) -> list[str]:
        """Send qtest commands, and return what follows the OK of each."""
        replies = []
        for first in range(0, len(commands), _PIPELINE):
            batch = commands[first : first + _PIPELINE]
            self._channel.send("\n".join(batch))
            for command in batch:
                reply = self._channel.receive()
                if not reply or not reply.startswith("OK"):
                    raise LabError(f"qtest answered '{command[:80]}' with: {reply}")
                replies.append(reply[3:])
        return replies

    def settle(self) -> None:
        """Let devices do the work that they have deferred to the main loop.

        Each command takes one turn of it, and a packet takes three to reach the gate.
        """
        for _ in range(4):
            self.run(["endianness"])

    def read(self, address: int, size: int) -> bytes:
        return base64.b64decode(self.run([f"b64read {address} {size}"])[0]) if size else b""

    def write(self, address: int, data: bytes) -> None:
        self.run([write_command(address, data)])

    def load(self, address: int, size: int = 4) -> int:
        return int(self.run([f"read{_WIDTHS[size]} {address}"])[0], 16)

    def store(self, address: int, value: int, size: int = 4) -> None:
        self.run([f"write{_WIDTHS[size]} {address} {value}"])

    def port_in(self, port: int, size: int = 1) -> int:
        return int(self.run([f"in{_WIDTHS[size]} {port}"])[0], 16)

    def port_out(self, port: int, value: int, size: int = 1) -> None:
        self.run([f"out{_WIDTHS[size]} {port} {value}"])

    def allocate(self, size: int) -> int:
        """The address of so much zeroed RAM, at the start of a page."""
        address = self._free_memory
        self._free_memory += -(-size // _PAGE) * _PAGE
        if self._free_memory > DRIVERS_END:
            raise LabError("the drivers have no room for another device")
        return address

    def pci_function(self, id: str) -> int:
        """Slot and function of a device on the root bus. `id` may also be as "1af4:1000"."""
        (device,) = (
            each
            for each in self.vm.qmp("query-pci")[0]["devices"]
            if id in (each["qdev_id"], "{vendor:04x}:{device:04x}".format(**each["id"]))
        )
        return int(device["slot"] << 3 | device["function"])

    def configure(self, function: int, register: int, value: int, size: int = 4) -> None:
        self.port_out(_PCI_ADDRESS, 1 << 31 | function << 8 | register & ~3, 4)
        self.port_out(_PCI_DATA + (register & 3), value, size)

    def enable(self, id: str, *bars: int) -> None:
        """Map a PCI device's regions at these addresses, and switch it on."""
        function = self.pci_function(id)
        for index, address in enumerate(bars):
            self.configure(function, _PCI_FIRST_BAR + 4 * index, address)
        self.configure(function, _PCI_COMMAND, _IO_MEMORY_AND_DMA, 2)

    def enable_ports(self, id: str) -> int:
        """The same for a device whose first region has I/O ports. Returns the first of them."""
        self._free_port += 0x100
        self.enable(id, self._free_port)
        return self._free_port

    def enable_memory(self, id: str, region: int = 0) -> int:
        """The same for a region of memory, of up to 1 MiB."""
        self._free_window += 1 << 20
        self.enable(id, *[0] * region, self._free_window)
        return self._free_window
