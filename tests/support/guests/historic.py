# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM without a guest system whose every byte of RAM and disk is known, and its forks."""

import zlib
from contextlib import ExitStack, closing
from dataclasses import dataclass

import specvm
from lab.machines.devices import Disk, Serial, create_image
from lab.machines.fork import LabFork
from lab.machines.state import read_ram_of
from lab.machines.vm import start
from lab.qtest.bus import DRIVERS_END
from lab.qtest.disk import LARGEST_REQUEST
from lab.qtest.guest import BareGuest, BareMachine

MIB = 1 << 20
PAGE = 4096
DISK_BYTES = MIB
FREE_PAGES = 2048


@dataclass(frozen=True)
class Contents:
    ram: dict
    disks: tuple


class Branch:
    """One QEMU. `disks` is what its guest should find on them."""

    def __init__(self, drivers, vm, channel, pid, disks):
        self.vm, self._drivers, self._channel, self.pid = vm, drivers, channel, pid
        self.disks = [bytearray(each) for each in disks]

    @property
    def guest(self):
        self._drivers.bus.follow(self._channel)
        return self._drivers

    def store(self, page, data):
        self.guest.bus.write(DRIVERS_END + page * PAGE, data)

    def write(self, disk, offset, data):
        list(self.guest.disks.values())[disk].write(offset, data)
        self.disks[disk][offset : offset + len(data)] = data

    def change(self, chance):
        """With zeroes and repeats, which are stored in ways of their own."""

        def data(size):
            return chance.choice([bytes(size), b"\x5a" * size, *[chance.randbytes(size)] * 2])

        for _ in range(chance.randint(1, 4)):
            self.store(chance.randrange(64), data(chance.randint(1, 3 * PAGE)))
            if self.disks:
                sectors = chance.randint(1, LARGEST_REQUEST // 512)
                end = chance.choice([256, DISK_BYTES // 512])
                offset = chance.randint(0, end - sectors) * 512
                self.write(chance.randrange(len(self.disks)), offset, data(sectors * 512))

    def read_disks(self):
        offsets = range(0, DISK_BYTES, LARGEST_REQUEST)
        return [
            b"".join(
                each.wait() for each in [disk.start_read(at, LARGEST_REQUEST) for at in offsets]
            )
            for disk in self.guest.disks.values()
        ]

    def _ram(self):
        return {name: zlib.crc32(data) for name, data in read_ram_of(self.vm, self.pid).items()}

    def contents(self):
        self.guest.bus.settle()
        return Contents(self._ram(), tuple(map(bytes, self.disks)))

    def keep(self, name):
        contents = self.contents()
        self.vm.keep(name)
        return contents

    def assert_disks(self, expected):
        found = self.read_disks()
        blocks = [
            (disk, at // PAGE)
            for disk, data in enumerate(expected)
            for at in range(0, DISK_BYTES, PAGE)
            if data[at : at + PAGE] != found[disk][at : at + PAGE]
        ]
        assert not blocks, "these blocks differ"

    def assert_is(self, contents):
        """RAM first, since to read the disks changes it."""
        assert self._ram() == contents.ram, "RAM differs"
        self.assert_disks(contents.disks)
        self.disks = [bytearray(each) for each in contents.disks]


class Historic(Branch, ExitStack):
    """By default with a raw and a qcow2 image in `folder`. `start` it, also after a kill."""

    def __init__(self, folder, *more, formats=("raw", "qcow2"), **properties):
        ExitStack.__init__(self)
        self.images = [create_image(folder / f"disk.{each}", 1, each) for each in formats]
        disks = [Disk(each, image, each) for each, image in zip(formats, self.images, strict=True)]
        self.devices = [*disks, Serial("uart"), *more]
        self.properties = {"journal-size": 8 * MIB} if formats else {}
        self.properties |= {name.replace("_", "-"): value for name, value in properties.items()}
        self.memory_mib = (DRIVERS_END + FREE_PAGES * PAGE) // MIB
        self.disks = [bytes(DISK_BYTES) for each in self.devices if isinstance(each, Disk)]

    @property
    def files(self):
        path = self.images[0].with_name(f"{self.images[0].name}.specvm-journal.history")
        return path, path.with_name(f"{path.name}-index")

    def start(self):
        machine = BareMachine(
            memory_mib=self.memory_mib, devices=self.devices, speculation=self.properties
        )
        vm = self.enter_context(start(machine))
        drivers = BareGuest(vm, self.devices)
        Branch.__init__(self, drivers, vm, vm.channel("qtest"), vm.process.pid, self.disks)
        return self

    def flush(self):
        """With xsync, only output shows that it is durable."""
        for disk in self.guest.disks.values():
            disk.flush()
        uart = self.guest.ports["uart"]
        uart.say("flushed")
        assert uart.outside.receive() == "flushed"

    def restart(self):
        self.vm.quit()
        self.start()

    def follow(self, vm, disks=()):
        """The branch of a fork, which somebody else removes."""
        fork = self.enter_context(closing(LabFork(vm)))
        return Branch(self._drivers, vm, fork.channel("qtest"), fork.pid("qtest"), disks)

    def fork(self, parent, point=None):
        vm = parent.vm.fork(point)
        self.callback(remove_fork, vm)
        return self.follow(vm)


def remove_fork(vm):
    """Unless that has been done."""
    vm.close()
    try:
        specvm.stop(vm.name)
    except specvm.Error as error:
        if "no such fork" not in str(error):
            raise


def point_names(vm):
    return [each.name for each in vm.history().points]
