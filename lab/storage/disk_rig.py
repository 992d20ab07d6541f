# SPDX-License-Identifier: GPL-2.0-or-later
"""Small disks on storage that forgets, and a guest that does to them what it is told.

The guest is resumed from a saved state, so a start takes well under a second. It
keeps nothing of the disks in its RAM, which makes that as good as a boot.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lab.guests.agent import tcp_service
from lab.host import PATIENCE, LabError, run, wait_for
from lab.machines import saved
from lab.machines.devices import Device, Disk, Nic, Serial, create_image
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.storage import nbd
from lab.storage.disk_history import History
from lab.storage.disk_script import SECTORS_PER_MIB, Script, Stamps, stamps_of
from lab.storage.powercut import Storage

IMAGES = "*.img"
JOURNAL = "*.specvm-journal"
MARKERS = "*.specvm-marker"

_PORT = 7000
_LEAKED_CLUSTERS = 3
_QCOW2_MAGIC = b"QFI\xfb"
_QCOW2_INCOMPATIBLE_FEATURES = 72
_NAME_DISK = """
until found=$(grep -l {id} /sys/block/*/serial /sys/block/*/device/serial \
    /sys/block/*/device/vpd_pg80 2>/dev/null | cut -d/ -f4 | head -1); [ -b "/dev/$found" ]
do sleep 0.1; done
ln -s "/dev/$found" /dev/{id}
"""
_START_SCRIPTS = f"""
for port in /dev/port2 /dev/port3; do agent disk-script forever <>$port >&0 2>&0 & done
{tcp_service(_PORT, "agent disk-script")}
"""


@dataclass(frozen=True)
class Drive:
    """An "nbd" drive is a raw image behind qemu-nbd."""

    format: Literal["raw", "qcow2", "nbd"] = "raw"
    bus: Literal["virtio", "scsi", "ahci", "ide"] = "virtio"
    cache: Literal["writeback", "writethrough", "none", "unsafe"] = "writeback"
    iothread: bool = False
    size_mib: int = 4
    reconnect_delay: int = 0

    @property
    def file_format(self) -> str:
        return "qcow2" if self.format == "qcow2" else "raw"

    def disk(self, id: str, source: Mapping[str, object]) -> Disk:
        cache = {"no-flush": self.cache == "unsafe", "direct": self.cache == "none"}
        properties: dict[str, object] = {}
        if self.cache == "writethrough":
            properties["write-cache"] = "off"
        if self.bus == "scsi":
            properties["dpofua"] = True
        node = {"cache": cache}
        return Disk(id, source, self.file_format, self.bus, self.iothread, node, properties)


class Guest:
    """A running rig. `client` is behind the gate; `control` is an allowed channel."""

    def __init__(self, vm: LabVM, disks: int) -> None:
        self.vm = vm
        self.client = Script(vm.channel("client"))
        self.control = Script(vm.channel("control"))
        self._disks = disks

    def tcp_client(self) -> Script:
        return Script(self.vm.connect(_PORT))

    def disks(self) -> list[Stamps]:
        return [self.control.read(disk) for disk in range(self._disks)]

    def journal(self) -> Mapping[str, Any]:
        """That part of query-speculation."""
        journal: Mapping[str, Any] = self.vm.qmp("query-speculation")["journal"]
        return journal

    def wait_journal_active(self) -> None:
        wait_for(lambda: self.journal()["state"] == "active", "the journal to be active")


class Rig:
    """Images disk0.img and up in `folder`. `scratch` is a folder on ordinary storage."""

    def __init__(self, storage: Storage, folder: Path, scratch: Path, *drives: Drive) -> None:
        self.storage = storage
        self.folder = folder
        self.drives = drives
        self.journal: Path | None = None  # None for the default
        self.servers: list[nbd.Server] = []  # while they run
        self._scratch = scratch
        folder.mkdir(parents=True, exist_ok=True)
        for index, drive in enumerate(drives):
            create_image(self.image(index), drive.size_mib, drive.file_format)
        if any(drive.format == "nbd" for drive in drives):
            self.journal = folder / "vm.specvm-journal"
            self.journal.touch()
        storage.settle()

    def image(self, index: int) -> Path:
        return self.folder / f"disk{index}.img"

    @property
    def journal_path(self) -> Path:
        return self.journal or Path(f"{self.image(0)}.specvm-journal")

    def machine(self, properties: Mapping[str, object] | None, *more: Device) -> Machine:
        """With these properties of the object, or None for no object. A None drops a default."""
        if properties is not None:
            journal = {"journal": str(self.journal)} if self.journal else {}
            defaults = {"allow": ["agent", "control"], "journal-size": 16 << 20, **journal}
            given = {**defaults, **properties}
            properties = {name: value for name, value in given.items() if value is not None}
        disks = [drive.disk(f"disk{i}", self._source(i)) for i, drive in enumerate(self.drives)]
        return _machine([*disks, self.storage, *more], properties)

    @contextmanager
    def run(self, properties: Mapping[str, object] | None, cold: bool = False) -> Iterator[Guest]:
        """Run the guest, from a real boot if `cold`. QEMU is killed at the end."""
        machine = self.machine(properties)
        with ExitStack() as stack:
            stack.enter_context(self.nbd_servers())
            if cold:
                vm = stack.enter_context(boot(machine))
                _start_scripts(vm, len(self.drives))
            else:
                vm = stack.enter_context(saved.resume(machine, _saved_state(self.drives)))
            guest = Guest(vm, len(self.drives))
            if properties is not None:
                guest.wait_journal_active()
            yield guest

    @contextmanager
    def nbd_servers(self) -> Iterator[None]:
        with ExitStack() as stack:
            environment = self.storage.environment
            self.servers = [
                stack.enter_context(nbd.serve(self.image(index), self._address(index), environment))
                for index, drive in enumerate(self.drives)
                if drive.format == "nbd"
            ]
            yield

    def cut(self, guest: Guest, seed: int = 0, keep: float | None = 0.0) -> None:
        """Cut the power of storage and VM. By default, nothing unsynced survives."""
        self.storage.power_off()
        guest.vm.kill()
        self.storage.power_on(seed, keep)

    def disks_after_restart(self) -> list[Stamps]:
        with self.run({}) as guest:
            return guest.disks()

    def history(self, seed: int = 0) -> History:
        """One that starts with empty disks."""
        return History([[0] * drive.size_mib * SECTORS_PER_MIB for drive in self.drives], seed)

    def check_images(self) -> None:
        """Raise if a qcow2 image is corrupt. A power cut may leak clusters, which is harmless."""
        for index, drive in enumerate(self.drives):
            if drive.format == "qcow2":
                copy = unflagged_copy(self.image(index), self._scratch / "unflagged")
                command = ["qemu-img", "check", "-f", "qcow2", str(copy)]
                done = subprocess.run(command, capture_output=True, text=True, check=False)
                if done.returncode not in (0, _LEAKED_CLUSTERS):
                    raise LabError(f"{self.image(index)} is corrupt: {done.stderr}")

    def images(self) -> list[Stamps]:
        """What the images hold without their journal."""
        return [
            read_image(self.image(index), drive.file_format, self._scratch)
            for index, drive in enumerate(self.drives)
        ]

    def journal_command(self, verb: str, *args: str) -> "subprocess.CompletedProcess[str]":
        """Run `specvm journal VERB`, which may fail."""
        specvm = Path(sys.executable).with_name("specvm")
        command = [str(specvm), "journal", verb, str(self.journal_path)]
        with self.nbd_servers():
            return subprocess.run(
                [*command, *args], capture_output=True, text=True, check=False, timeout=PATIENCE
            )

    def inspect(self) -> Mapping[str, Any]:
        report: Mapping[str, Any] = json.loads(self._require("inspect", "--json"))
        return report

    def recover(self) -> None:
        self._require("recover")

    def _require(self, verb: str, *args: str) -> str:
        done = self.journal_command(verb, *args)
        if done.returncode:
            raise LabError(f"specvm journal {verb} exited with {done.returncode}: {done.stderr}")
        return done.stdout

    def _address(self, index: int) -> Path:
        return self._scratch / f"nbd{index}.sock"

    def _source(self, index: int) -> Mapping[str, object]:
        if self.drives[index].format == "nbd":
            delay = {"reconnect-delay": self.drives[index].reconnect_delay}
            return nbd.client_options(self._address(index)) | delay
        return {"driver": "file", "filename": str(self.image(index))}


def unflagged_copy(image: Path, copy: Path) -> Path:
    """A copy that stock tools open, even if the image says that it lacks writes."""
    data = bytearray(image.read_bytes())
    if data.startswith(_QCOW2_MAGIC):
        data[_QCOW2_INCOMPATIBLE_FEATURES] = 0
    copy.write_bytes(data)
    return copy


def read_image(image: Path, format: str, scratch: Path) -> Stamps:
    if format != "raw":
        raw = scratch / "converted.raw"
        copy = unflagged_copy(image, scratch / "unflagged")
        run("qemu-img", "convert", "-f", format, "-O", "raw", copy, raw)
        image = raw
    return stamps_of(image.read_bytes())


def _machine(disks: Sequence[Device], properties: Mapping[str, object] | None) -> Machine:
    ports = [Serial("client", "virtio", 2), Serial("control", "virtio", 3)]
    devices: list[Device] = [*ports, Nic("net", forward=[_PORT]), *disks]
    ide = any(isinstance(disk, Disk) and disk.bus == "ide" for disk in disks)
    return Machine("pc" if ide else "q35", memory_mib=128, devices=devices, speculation=properties)


def _start_scripts(vm: LabVM, disks: int) -> None:
    names = [_NAME_DISK.format(id=f"disk{index}") for index in range(disks)]
    vm.agent.run("".join([*names, _START_SCRIPTS]))
    guest = Guest(vm, disks)
    guest.client.run([])
    guest.control.run([])


def _saved_state(drives: Sequence[Drive]) -> Path:
    # Without what the guest cannot see.
    shapes = [
        replace(
            drive,
            format="raw",
            cache=drive.cache if drive.cache == "writethrough" else "writeback",
            reconnect_delay=0,
        )
        for drive in drives
    ]

    @contextmanager
    def scripted(scratch: Path) -> Iterator[LabVM]:
        disks = []
        for index, shape in enumerate(shapes):
            image = create_image(scratch / str(index), shape.size_mib)
            disks.append(shape.disk(f"disk{index}", {"driver": "file", "filename": str(image)}))
        with boot(_machine(disks, None)) as vm:
            _start_scripts(vm, len(shapes))
            yield vm

    disks = [shape.disk(f"disk{index}", {}) for index, shape in enumerate(shapes)]
    inputs = [*saved.inputs(_machine(disks, None)), _NAME_DISK, _START_SCRIPTS, repr(shapes)]
    return saved.booted(inputs, scripted)
