# SPDX-License-Identifier: GPL-2.0-or-later
"""A driver for NVMe, with one pair of I/O queues. Offsets and sizes are as for virtio-blk."""

import struct
from collections.abc import Sequence

from lab.host import LabError, wait_for
from lab.qtest.bus import Bus
from lab.qtest.disk import LARGEST_REQUEST

SLOTS = 64

_CONFIGURATION, _QUEUE_SIZES, _ADMIN_COMMANDS, _ADMIN_COMPLETIONS = 0x14, 0x24, 0x28, 0x30
_DOORBELLS = 0x1000
_ENABLED = 0x460001  # with entries of 64 and 16 bytes
_SHUT_DOWN = 1 << 14
_CREATE_COMMANDS, _CREATE_COMPLETIONS = 1, 5
_FLUSH, _WRITE, _READ = 0, 1, 2
_HAS_SGL, _FUA = 0x40, 1 << 30
_COMMAND = struct.Struct("<BBHI16xQQ6I")
_COMPLETION = struct.Struct("<I8xHH")
_UNDER_WAY = (1 << 64) - 1


class Command:
    def __init__(self, queue: "Queues", outcome: int, data: int, size: int) -> None:
        self._queue, self._outcome, self._data, self._size = queue, outcome, data, size

    def is_done(self) -> bool:
        self._queue.collect()
        return self._queue.bus.load(self._outcome, 8) != _UNDER_WAY

    def result(self) -> int:
        """The first word of its completion. LabError if it has failed."""
        wait_for(self.is_done, "the controller to complete a command")
        status, result = divmod(self._queue.bus.load(self._outcome, 8), 1 << 32)
        if status:
            raise LabError(f"the controller failed a command with status {status:#x}")
        return result

    def wait(self) -> bytes:
        """The same for its data."""
        self.result()
        return self._queue.bus.read(self._data, self._size)


class Queues:
    """One for commands and one for their completions. A command has its slot for one round."""

    def __init__(self, bus: Bus, doorbells: int, completions: int, room: int) -> None:
        self.bus, self._doorbells, self.length, self._room = bus, doorbells, completions, room
        self.commands = bus.allocate(_COMMAND.size * SLOTS)
        self.completions = bus.allocate(_COMPLETION.size * completions)
        self._buffers = bus.allocate(room * SLOTS)
        self._outcomes = bus.allocate(8 * SLOTS + 8)
        self._sent, self._collected = self._outcomes + 8 * SLOTS, self._outcomes + 8 * SLOTS + 4

    def send(
        self, opcode: int, words: Sequence[int] = (), data: bytes | int = 0, nsid: int = 0
    ) -> Command:
        """`words` begin with the tenth. `data` is for the controller, or the size of its reply."""
        buffer = self._buffers + self.bus.load(self._sent) % SLOTS * self._room
        if isinstance(data, bytes):
            self.bus.write(buffer, data)
        size = data if isinstance(data, int) else len(data)
        return self.send_at(buffer, opcode, words, size, nsid)

    def send_at(
        self, address: int, opcode: int, words: Sequence[int], size: int = 0, nsid: int = 0
    ) -> Command:
        bus, sent = self.bus, self.bus.load(self._sent)
        slot, flags = sent % SLOTS, _HAS_SGL if size > 4096 else 0
        words = [*words, *[0] * (6 - len(words))]
        command = _COMMAND.pack(opcode, flags, slot, nsid, address, size, *words)
        bus.write(self.commands + _COMMAND.size * slot, command)
        bus.store(self._outcomes + 8 * slot, _UNDER_WAY, 8)
        bus.store(self._sent, sent + 1)
        bus.store(self._doorbells, (sent + 1) % SLOTS)
        return Command(self, self._outcomes + 8 * slot, address, size)

    def collect(self) -> None:
        bus = self.bus
        while True:
            round, index = divmod(collected := bus.load(self._collected), self.length)
            entry = bus.read(self.completions + _COMPLETION.size * index, _COMPLETION.size)
            result, slot, status = _COMPLETION.unpack(entry)
            if status & 1 == round & 1:
                return
            if bus.load(self._outcomes + 8 * slot, 8) != _UNDER_WAY:
                raise LabError("the controller completed a command that it does not have")
            bus.store(self._outcomes + 8 * slot, status >> 1 << 32 | result, 8)
            bus.store(self._collected, collected + 1)
            bus.store(self._doorbells + 4, (collected + 1) % self.length)


class Nvme:
    """The I/O queue has room for only 7 completions, so the others wait in the controller."""

    def __init__(self, bus: Bus, device: str) -> None:
        self._bus = bus
        self._base = base = bus.enable_memory(device)
        self.admin = Queues(bus, base + _DOORBELLS, SLOTS, 4096)
        self.io = Queues(bus, base + _DOORBELLS + 8, 8, LARGEST_REQUEST)
        bus.store(base + _QUEUE_SIZES, (SLOTS - 1) * 0x10001)
        bus.store(base + _ADMIN_COMMANDS, self.admin.commands, 8)
        bus.store(base + _ADMIN_COMPLETIONS, self.admin.completions, 8)
        bus.store(base + _CONFIGURATION, _ENABLED)
        completions = [self.io.length - 1 << 16 | 1, 1]
        self.admin.send_at(self.io.completions, _CREATE_COMPLETIONS, completions).wait()
        commands = [SLOTS - 1 << 16 | 1, 0x10001]
        self.admin.send_at(self.io.commands, _CREATE_COMMANDS, commands).wait()

    def disable(self) -> None:
        self._bus.store(self._base + _CONFIGURATION, 0)

    def shut_down(self) -> None:
        self._bus.store(self._base + _CONFIGURATION, _ENABLED | _SHUT_DOWN)

    def read(self, offset: int, size: int = 512) -> bytes:
        return self.start_read(offset, size).wait()

    def write(self, offset: int, data: bytes, fua: bool = False) -> None:
        self.start_write(offset, data, fua).wait()

    def flush(self) -> None:
        self.io.send(_FLUSH, nsid=1).wait()

    def start_read(self, offset: int, size: int = 512) -> Command:
        return self.io.send(_READ, [offset // 512, 0, size // 512 - 1], size, 1)

    def start_write(self, offset: int, data: bytes, fua: bool = False) -> Command:
        data += bytes(-len(data) % 512)
        return self.io.send(_WRITE, [offset // 512, 0, len(data) // 512 - 1 | fua * _FUA], data, 1)
