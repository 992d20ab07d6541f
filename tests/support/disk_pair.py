# SPDX-License-Identifier: GPL-2.0-or-later
"""A primary and a standby with a disk and no guest. qemu-io writes in the guest's place."""

import random

from lab.host import run
from lab.machines.devices import Args, Disk, create_image
from lab.machines.machine import Machine
from lab.machines.saved import incoming

MIB = 1 << 20


def machine(image, *more, **properties):
    disk = Disk("disk", image, "qcow2" if image.suffix == ".qcow2" else "raw")
    return Machine(devices=[disk, Args(["-S"]), *more], speculation=properties)


class Pair:
    """A primary with random data, and a blank standby on `storage`."""

    def __init__(self, launch, folder, storage, format="raw", size_mib=4, **properties):
        self.source = folder / "primary.raw"
        self.source.write_bytes(random.Random(0).randbytes(size_mib * MIB))
        self.image = create_image(storage.path / f"standby.{format}", size_mib, format)
        storage.settle()
        self.standby_machine = machine(self.image, storage, **properties)
        self.primary = launch(machine(self.source), booted=False)
        self.standby = launch(incoming(self.standby_machine), booted=False)
        self.uri = f"unix:{self.standby.folder}/link"
        self.standby.qmp("speculation-standby", {"uri": self.uri})

    def replicate(self, timeout_ms=60_000, on_loss="continue"):
        arguments = {"uri": self.uri, "timeout-ms": timeout_ms, "on-loss": on_loss}
        self.primary.qmp("speculation-replicate", arguments)

    def write(self, size):
        assert (
            self.primary.hmp(f'qemu-io -d disk-device/virtio-backend "write -P 7 0 {size}"') == ""
        )

    def assert_images_are_equal(self):
        run("qemu-img", "compare", "-U", self.source, self.image)
