# SPDX-License-Identifier: GPL-2.0-or-later
"""A driver for virtio-blk. Offsets and sizes are in bytes, and multiples of 512."""

import struct

from lab.host import LabError, wait_for
from lab.qtest.bus import Bus
from lab.qtest.virtio import Part, Queue, Virtio

LARGEST_REQUEST = 32 << 10

_READ, _WRITE, _FLUSH = 0, 1, 4
_CAN_FLUSH = 1 << 9
_HEADER = struct.Struct("<IIQ")
_UNDER_WAY = 0xFF


class Request:
    def __init__(self, bus: Bus, data: int, size: int) -> None:
        self._bus, self._data, self._size = bus, data, size

    def is_done(self) -> bool:
        return self._bus.load(self._data + self._size, 1) != _UNDER_WAY

    def wait(self) -> bytes:
        """Its data. LabError if the disk reports an error."""
        wait_for(self.is_done, "the disk to complete a request")
        result = self._bus.read(self._data, self._size + 1)
        if result[-1]:
            raise LabError(f"the disk failed a request with status {result[-1]}")
        return result[:-1]


class BlockDevice:
    """A request must be done before 64 later ones have started."""

    def __init__(self, bus: Bus, device: str) -> None:
        self._bus = bus
        virtio = Virtio(bus, device, _CAN_FLUSH)
        self.queue = Queue(virtio, 0, room=_HEADER.size + LARGEST_REQUEST + 1, parts=4)
        virtio.start()

    def read(self, offset: int, size: int = 512) -> bytes:
        return self.start_read(offset, size).wait()

    def write(self, offset: int, data: bytes) -> None:
        self.start_write(offset, data).wait()

    def flush(self) -> None:
        self.start_flush().wait()

    def start_read(self, offset: int, size: int = 512) -> Request:
        return self._start(_READ, offset, size, size)

    def start_write(self, offset: int, data: bytes) -> Request:
        """Zeroes fill up the last sector."""
        data += bytes(-len(data) % 512)
        return self._start(_WRITE, offset, len(data), data)

    def start_flush(self) -> Request:
        return self._start(_FLUSH, 0, 0)

    def _start(self, kind: int, offset: int, size: int, *data: Part) -> Request:
        address = self.queue.next_address() + _HEADER.size
        self._bus.store(address + size, _UNDER_WAY, 1)
        self.queue.add([[_HEADER.pack(kind, 0, offset // 512), *data, 1]])
        return Request(self._bus, address, size)
