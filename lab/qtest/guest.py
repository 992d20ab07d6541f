# SPDX-License-Identifier: GPL-2.0-or-later
"""A machine for qtest, and the drivers of its devices."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lab.machines.devices import Device, Disk, Nic, Serial, Wiring
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, start
from lab.qtest.bus import DRIVERS_END, Bus
from lab.qtest.disk import BlockDevice
from lab.qtest.nvme import Nvme
from lab.qtest.ports import NetPort, Port, SerialController, SerialPort, Uart

_PAGE = 4096


@dataclass(frozen=True)
class BareMachine(Machine):
    """Has no kernel, console or agent, and allows no channel by default."""

    memory_mib: int = 64
    accelerator: str = "qtest"

    def wire(self, folder: Path, *, dry_run: bool = False) -> Wiring:
        wiring = Wiring(folder)
        wiring.args += ["-nodefaults", "-no-user-config", "-display", "none"]
        wiring.args += ["-machine", self.type, "-accel", self.accelerator]
        wiring.args += ["-smp", str(self.cpus), "-m", f"{self.memory_mib}M"]
        if self.speculation is not None:
            properties = dict(self.speculation)
            if backend := os.environ.get("SPECVM_RAM_BACKEND"):
                properties.setdefault("ram-backend", backend)
            wiring.add("-object", {"qom-type": "speculation", "id": "spec", **properties})
        if any(isinstance(each, Serial) and each.kind != "uart" for each in self.devices):
            wiring.add("-device", {"driver": "virtio-serial-pci", "id": "ports", "max_ports": 8})
        for device in self.devices:
            device.plug(wiring)
        # Last, so that QEMU has accepted our other connections when it answers on this one.
        wiring.add_socket_chardev("qtest")
        wiring.args += ["-qtest", "chardev:qtest", "-qtest-log", "none"]
        return wiring


class Ram:
    """The part of RAM that no driver uses."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._changes = itertools.count(1)
        self._used = 0

    def dirty(self, pages: int = 1, first: int = 0) -> None:
        """Overwrite pages, with a result that RAM has never had before."""
        change, address = next(self._changes), DRIVERS_END + first * _PAGE
        self._bus.run([f"memset {address} {pages * _PAGE} {change % 255 + 1}"])
        self._bus.store(address, change)
        self._used = max(self._used, (first + pages) * _PAGE)

    def digest(self) -> str:
        dump = self._bus.vm.folder / "ram.dump"
        dump.unlink(missing_ok=True)  # to replace a file would cost a sync
        self._bus.vm.qmp(
            "pmemsave", {"val": DRIVERS_END, "size": self._used, "filename": str(dump)}
        )
        return hashlib.sha1(dump.read_bytes().rstrip(b"\0")).hexdigest()


class BareGuest:
    """Drives each Serial, virtio Nic, and virtio or NVMe Disk among `devices`, by its id."""

    def __init__(self, vm: LabVM, devices: Sequence[Device] = ()) -> None:
        self.vm = vm
        self.bus = bus = Bus(vm)
        self.ram = Ram(bus)
        self.ports: dict[str, Port] = {}
        self.disks: dict[str, BlockDevice | Nvme] = {}
        uarts = itertools.count()
        for device in devices:
            match device:
                case Serial(id, "uart"):
                    self.ports[id] = Uart(bus, id, next(uarts))
                case Serial(id, _, number):
                    self.ports[id] = SerialPort(self.serial_controller, id, number)
                case Nic(id, "virtio-net-pci"):
                    self.ports[id] = NetPort(bus, id, f"{id}-nic")
                case Disk(id, bus="virtio"):
                    self.disks[id] = BlockDevice(bus, f"{id}-device")
                case Disk(id, bus="nvme"):
                    self.disks[id] = Nvme(bus, f"{id}-device")
        # Devices defer work with timers that are set to the clock's first nanosecond.
        self.step_guest_clock(1e-6)

    @functools.cached_property
    def serial_controller(self) -> SerialController:
        return SerialController(self.bus, "ports")

    def step(self, seconds: float) -> None:
        """Move the host's clock, as specvm sees it, and run the timers that come due."""
        self.bus.run([f"speculation_clock_step {round(seconds * 1e9)}"])

    def step_guest_clock(self, seconds: float) -> None:
        """The same for devices, for replayed keys, and for QMP's throttling of events."""
        self.bus.run([f"clock_step {round(seconds * 1e9)}"])


@contextmanager
def bare_guest(*devices: Device, type: str = "q35", **properties: object) -> Iterator[BareGuest]:
    """`properties` are the speculation object's, with _ for -."""
    speculation = {name.replace("_", "-"): value for name, value in properties.items()}
    with start(BareMachine(type, devices=devices, speculation=speculation)) as vm:
        yield BareGuest(vm, devices)
