# SPDX-License-Identifier: GPL-2.0-or-later
"""A fresh guest for any machine, restored from a saved state instead of booted.

    with restore(Machine(devices=[Nic("net")])) as vm:
        vm.agent.run("uname")

The state is that of a stand-in: the same machine with blank disks, just after its boot. The
guest keeps nothing of a disk that it has not mounted. It differs from a booted one in that its
wall clock is behind, its console log is empty, and its random numbers repeat.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lab.cache import cache_root
from lab.guests.driver import HintDevice
from lab.machines import saved
from lab.machines.devices import Device, Disk, virtual_size
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.network.lan import LanNic, network


@contextmanager
def restore(machine: Machine, prepare: str = "") -> Iterator[LabVM]:
    """As `boot` followed by the shell script `prepare`, which must leave the disks alone."""
    if state := booted_state(machine, prepare):
        with saved.resume(machine, state) as vm:
            yield vm
    else:
        with boot(machine) as vm:
            vm.agent.run(prepare)
            yield vm


def booted_state(machine: Machine, prepare: str = "") -> Path | None:
    """None if the machine has no stand-in, as with a remote disk or a path of one test's."""
    disks = [each for each in machine.devices if isinstance(each, Disk)]
    if machine.initrd or "init" in machine.files or not all(map(_is_plain_image, disks)):
        return None

    with tempfile.TemporaryDirectory() as scratch:
        inputs = saved.inputs(_stand_in(machine, Path(scratch)), Path(scratch))
    words = " ".join(inputs).replace(str(cache_root()), "")
    if f"{tempfile.gettempdir()}/" in words:
        return None
    sizes = [str(_size(disk)) for disk in disks]

    @contextmanager
    def boot_stand_in(folder: Path) -> Iterator[LabVM]:
        stand_in = _stand_in(machine, folder)
        with ExitStack() as stack:
            if any(isinstance(each, LanNic) for each in stand_in.devices):
                stand_in = stack.enter_context(network()).servers[0].place(stand_in)
            vm = stack.enter_context(boot(stand_in))
            vm.agent.run(prepare)
            yield vm

    return saved.booted([*inputs, *sizes, prepare], boot_stand_in)


def _is_plain_image(disk: Disk) -> bool:
    only_flags = disk.node.keys() <= {"read-only", "cache"}
    return isinstance(disk.source, Path) and disk.format in ("raw", "qcow2") and only_flags


def _size(disk: Disk) -> int:
    assert isinstance(disk.source, Path)
    return virtual_size(disk.source, disk.format)


def _stand_in(machine: Machine, folder: Path) -> Machine:
    """Without what the guest cannot see, so that many machines share one state."""

    def blank(device: Device) -> Device:
        if not isinstance(device, Disk):
            return device
        image = folder / device.id
        image.touch()
        os.truncate(image, _size(device))
        node = {"read-only": True} if device.node.get("read-only") else {}
        return replace(device, source=image, format="raw", node=node)

    # Only through the hint device does a guest learn of the speculation object.
    speculation = None
    if machine.speculation is not None and any(isinstance(d, HintDevice) for d in machine.devices):
        speculation = {k: v for k, v in machine.speculation.items() if k != "journal"}
    return replace(machine, devices=list(map(blank, machine.devices)), speculation=speculation)
