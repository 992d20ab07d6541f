# SPDX-License-Identifier: GPL-2.0-or-later
"""Two hosts that swap roles and restart, with a disk each and no guest system.

qemu-io writes to the disk in the guest's place, and qtest to RAM.
"""

import random
from contextlib import ExitStack, closing, contextmanager

from lab.host import run, wait_for
from lab.hosts.cluster import PATIENT_TIMEOUT_MS, replication
from lab.machines.devices import Args, Disk, create_image
from lab.machines.vm import start
from lab.network.link import FarLink
from lab.qtest.bus import Bus
from lab.qtest.guest import BareMachine, Ram

MIB = 1 << 20
DEVICE = "disk-device/virtio-backend"


class Twin:
    def __init__(self, stack, image, format, devices, properties, iothread):
        self._iothread = iothread
        self._stack, self._devices, self._properties = stack, devices, properties
        self.image, self.format = image, format
        self.journal = image.with_suffix(".journal")

    def start(self, *, incoming=False):
        disk = Disk(
            "disk", self.image, self.format, iothread=self._iothread, node={"discard": "unmap"}
        )
        waits = Args(["-incoming", "defer"] if incoming else ["-S"])
        machine = BareMachine(
            accelerator="tcg",
            devices=[disk, *self._devices, waits],
            speculation={"journal": str(self.journal), **self._properties},
        )
        self.vm = self._stack.enter_context(start(machine))
        self.ram = Ram(Bus(self.vm))
        return self.vm

    def io(self, command):
        assert self.vm.hmp(f'qemu-io -d {DEVICE} "{command}"') == ""

    def write(self, offset, size=4096, pattern=7):
        self.io(f"write -q -P {pattern} {offset} {size}")

    def content(self):
        """Of an image that is whole."""
        copy = self.image.with_suffix(".content")
        run("qemu-img", "convert", "-U", "-f", self.format, "-O", "raw", self.image, copy)
        return copy.read_bytes()

    def counter(self, name):
        return replication(self.vm)["counters"][name]


class Twins:
    """`primary` has random data, and `standby` a blank image."""

    def __init__(self, stack, folder, format, size_mib, devices, properties, iothread):
        self._stack = stack
        self.size = size_mib * MIB
        noise = folder / "noise"
        noise.write_bytes(random.Random(0).randbytes(self.size))
        run("qemu-img", "convert", "-f", "raw", "-O", format, noise, folder / "a")
        images = [folder / "a", create_image(folder / "b", size_mib, format)]
        self.primary, self.standby = (
            Twin(stack, image, format, devices, properties, iothread) for image in images
        )
        self.primary.start()
        self.standby.start(incoming=True)

    @property
    def vm(self):
        return self.primary.vm

    def listen(self, **options):
        """Through a new `link`."""
        self.standby.vm.qmp("speculation-standby", {"uri": "tcp:127.0.0.1:0", **options})
        port = int(replication(self.standby.vm)["uri"].rsplit(":", 1)[1])
        self.link = self._stack.enter_context(closing(FarLink(("127.0.0.1", port))))

    def replicate(self, **options):
        dashed = {name.strip("_").replace("_", "-"): value for name, value in options.items()}
        arguments = {"uri": self.link.uri, "timeout-ms": PATIENT_TIMEOUT_MS, **dashed}
        self.primary.vm.qmp("speculation-replicate", arguments)

    def wait_synced(self):
        def is_synced():
            now = replication(self.primary.vm)
            assert now["state"] in ("syncing", "protected", "trailing"), now
            return now["link"] == "up" and "sync" not in now

        wait_for(is_synced, "the sync")

    def protect(self, **options):
        self.listen()
        self.replicate(**options)
        self.wait_synced()

    def lose_link(self):
        self.link.close()
        for side in (self.primary, self.standby):
            wait_for(lambda side=side: replication(side.vm)["link"] != "up", "the link's loss")

    def take_over(self):
        """The former primary is left as it is, and called `standby`."""
        self.standby.vm.qmp("speculation-takeover")
        self.standby.vm.qmp("stop")
        self.primary, self.standby = self.standby, self.primary

    def switch_over(self):
        self.primary.vm.qmp("speculation-hand-over")
        self.take_over()
        wait_for(lambda: replication(self.standby.vm)["state"] == "deposed", "the deposition")
        self.standby.vm.quit()

    def end(self):
        """With a last epoch. Returns whether the images are equal."""
        self.primary.vm.quit()
        wait_for(lambda: replication(self.standby.vm)["link"] == "closed", "the goodbye")
        assert self.standby.counter("mismatches") == 0
        self.standby.vm.quit()
        return self.primary.content() == self.standby.content()


@contextmanager
def twins(folder, *devices, format="raw", size_mib=16, iothread=False, **properties):
    """`properties` are the speculation object's, with _ for -."""
    dashed = {name.replace("_", "-"): value for name, value in properties.items()}
    with ExitStack() as stack:
        yield Twins(stack, folder, format, size_mib, devices, dashed, iothread)
