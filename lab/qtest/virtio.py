# SPDX-License-Identifier: GPL-2.0-or-later
"""Virtio's legacy PCI interface, and its queues."""

import struct
from collections.abc import Sequence

from lab.qtest.bus import Bus, write_command

_FEATURES, _QUEUE_PAGE, _QUEUE_SIZE, _QUEUE_SELECT, _NOTIFY, _STATUS = 4, 8, 12, 14, 16, 18
_FOUND, _READY = 3, 7
_NEXT, _DEVICE_WRITES = 1, 2
_PAGE = 4096
_INDEXES = 1 << 16

# Bytes for the device to read, or the size of a buffer for it to fill.
Part = bytes | int


class Virtio:
    """Make the queues, and then `start` it."""

    def __init__(self, bus: Bus, id: str, features: int = 0) -> None:
        self.bus = bus
        self.base = bus.enable_ports(id)
        bus.port_out(self.base + _STATUS, _FOUND)
        bus.port_out(self.base + _FEATURES, features, 4)

    def start(self) -> None:
        self.bus.port_out(self.base + _STATUS, _READY)


class Queue:
    """Requests take its slots in turn. Each has up to `parts` parts, of `room` bytes in all."""

    def __init__(self, device: Virtio, number: int, room: int = 2048, parts: int = 1) -> None:
        self._bus = bus = device.bus
        self._kick = f"outw {device.base + _NOTIFY} {number}"
        self._room, self._parts = room, parts
        bus.port_out(device.base + _QUEUE_SELECT, number, 2)
        self._size = bus.port_in(device.base + _QUEUE_SIZE, 2)
        self.slots = self._size // parts
        self._table = bus.allocate(16 * self._size + 4 + 2 * self._size)
        self._available = self._table + 16 * self._size
        self._used = bus.allocate(4 + 8 * self._size)
        self.used_index = self._used + 2
        self._buffers = bus.allocate(self.slots * room)
        bus.port_out(device.base + _QUEUE_PAGE, self._table // _PAGE, 4)

    def _added(self) -> int:
        return self._bus.load(self._available + 2, 2)

    def pending(self) -> int:
        """How many requests the device has not completed."""
        return (self._added() - self._bus.load(self.used_index, 2)) % _INDEXES

    def next_address(self) -> int:
        """Where the parts of the next request will be, one after another."""
        return self._buffers + self._added() % self.slots * self._room

    def add(self, requests: Sequence[Sequence[Part]]) -> None:
        index, commands = self._added(), []
        for request in requests:
            slot = index % self.slots
            head, address = slot * self._parts, self._buffers + slot * self._room
            for n, part in enumerate(request):
                size, flags = (part, _DEVICE_WRITES) if isinstance(part, int) else (len(part), 0)
                if isinstance(part, bytes):
                    commands.append(write_command(address, part))
                flags |= _NEXT if n + 1 < len(request) else 0
                descriptor = struct.pack("<QIHH", address, size, flags, head + n + 1)
                commands.append(write_command(self._table + 16 * (head + n), descriptor))
                address += size
            assert address <= self._buffers + (slot + 1) * self._room
            commands.append(f"writew {self._available + 4 + 2 * (index % self._size)} {head}")
            index = (index + 1) % _INDEXES
        self._bus.run([*commands, f"writew {self._available + 2} {index}", self._kick])

    def offer_buffers(self, count: int) -> None:
        self.add([[self._room]] * count)

    def take_filled(self, offered: int) -> list[bytes]:
        """For a queue that always has so many buffers on offer: what the device put there."""
        oldest = self._added() - offered
        filled = []
        for index in range(oldest, oldest + offered - self.pending()):
            entry = self._bus.read(self._used + 4 + 8 * (index % self._size), 8)
            head, size = struct.unpack("<II", entry)
            filled.append(self._bus.read(self._buffers + head * self._room, size))
        if filled:
            self.offer_buffers(len(filled))
        return filled
