# SPDX-License-Identifier: GPL-2.0-or-later
"""Saved guests that have used their disks, as by mounting them, and the images to match.

    state = prepared_state(machine, "truncate -s 8M a.img; mke2fs a.img", "mount /dev/vda /mnt")
    copy_images(state, machine)
    with saved.resume(machine, state) as vm:
        vm.agent.run("ls /mnt")

For a guest that has left its disks alone, booted.py needs no images.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lab.host import run
from lab.machines import saved
from lab.machines.devices import Device, Disk
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.network.lan import LanNic, network
from lab.storage.powercut import Storage


def prepared_state(machine: Machine, on_host: str, in_guest: str) -> Path:
    """Both are shell scripts. `on_host` makes the writable images in its working folder."""

    @contextmanager
    def boot_and_prepare(folder: Path) -> Iterator[LabVM]:
        run("sh", "-ec", on_host, cwd=folder)
        moved = _moved(machine, folder)
        with ExitStack() as stack:
            if any(isinstance(each, LanNic) for each in moved.devices):
                moved = stack.enter_context(network()).servers[0].place(moved)
            vm = stack.enter_context(boot(moved))
            vm.agent.run(f"set -e; {in_guest}")
            yield vm

    inputs = [*saved.inputs(_moved(machine, Path())), on_host, in_guest]
    names = [image.name for image in map(_image, machine.devices) if image]
    return saved.booted(inputs, boot_and_prepare, keep=names)


def copy_images(state: Path, machine: Machine) -> None:
    """Create the machine's writable images, as the saved guest has left them."""
    for image in filter(None, map(_image, machine.devices)):
        run("cp", "--sparse=always", state.with_name(image.name), image)


def _image(device: Device) -> Path | None:
    if isinstance(device, Disk) and not device.node.get("read-only"):
        assert isinstance(device.source, Path)
        return device.source
    return None


def _moved(machine: Machine, folder: Path) -> Machine:
    """With its writable images in that folder, on ordinary storage."""

    def moved(device: Device) -> Device:
        if isinstance(device, Disk) and (image := _image(device)):
            return replace(device, source=folder / image.name)
        return device

    devices = [moved(each) for each in machine.devices if not isinstance(each, Storage)]
    return replace(machine, devices=devices)
