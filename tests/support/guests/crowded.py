# SPDX-License-Identifier: GPL-2.0-or-later
"""Guests with every supported device at once, and a way to use each device."""

import itertools
import tempfile
from contextlib import contextmanager
from pathlib import Path

from lab.guests.service import Service
from lab.host import wait_for
from lab.machines.booted import restore
from lab.machines.devices import Args, Disk, Nic, Serial, create_image
from lab.machines.machine import Machine

UEFI_VARIABLE = "/sys/firmware/efi/efivars/Specvm-5f0c8d1e-7b1a-4c53-9a60-3d2f6e8b4a17"
BALLOON = "/machine/peripheral/balloon"


def _devices(*specs, modules=()):
    return Args([word for spec in specs for word in ("-device", spec)], modules)


def crowded_machine(kind, folder):
    def disk(name, format, **options):
        return Disk(name, create_image(folder / name, 8, format), format, **options)

    common = [
        Serial("uart"),
        Serial("port", "virtio"),
        _devices("VGA", "pvpanic", modules=["pvpanic-mmio", "evdev", "usbhid", "hid-generic"]),
        _devices("virtio-rng-pci", modules=["virtio-rng"]),
        _devices(
            "virtio-balloon-pci,id=balloon,free-page-reporting=on", modules=["virtio_balloon"]
        ),
        Args(["-no-shutdown", "-action", "panic=pause"]),
    ]
    xhci = _devices("qemu-xhci", "usb-tablet", modules=["xhci-pci"])
    if kind == "q35":
        devices = [
            Nic("multi", tap_queues=2),
            Nic("e1000e", "e1000e"),
            Nic("igb", "igb"),
            disk("blk", "qcow2", iothread=True),
            disk("scsi", "raw", bus="scsi"),
            disk("ahci", "raw", bus="ahci"),
            xhci,
        ]
        return Machine(cpus=2, interleave=True, memory_mib=256, devices=[*common, *devices])
    if kind == "pc":
        devices = [
            Nic("virtio"),
            Nic("e1000", "e1000"),
            disk("blk", "raw"),
            disk("scsi", "qcow2", bus="scsi", iothread=True),
            _devices("usb-ehci,id=ehci", "usb-tablet,bus=ehci.0", modules=["ehci-pci"]),
            _devices("piix3-usb-uhci,id=uhci", "usb-tablet,bus=uhci.0", modules=["uhci-hcd"]),
        ]
        return Machine(type="pc", memory_mib=256, devices=[*common, *devices])
    devices = [Nic("virtio"), disk("blk", "raw"), xhci]
    return Machine(firmware="uefi", memory_mib=256, devices=[*common, *devices])


class Crowded:
    def __init__(self, vm, machine):
        self.vm = vm
        self.machine = machine
        self._serial = itertools.count(1)
        self.disks = vm.agent.run("ls /dev/[sv]d?").split()
        assert len(self.disks) == sum(isinstance(each, Disk) for each in machine.devices)

        self.nics = [each.id for each in machine.devices if isinstance(each, Nic)]
        self.services = {name: Service(vm, name) for name in self.nics}
        self.services["uart"] = Service(vm, "/dev/ttyS1", "uart")
        self.services["port"] = Service(vm, "/dev/port2", "port")
        # UEFI firmware has written to every UART.
        assert self.services["uart"].outside.ask("hello").endswith("hello")
        for name in self.nics:
            state = f"cat /sys/class/net/{name}/operstate"
            wait_for(lambda state=state: vm.agent.run(state) in ("up", "unknown"), "a link")

        tablets = 2 if machine.type == "pc" else 1
        find = "grep -l Tablet /sys/class/input/event*/device/name | cut -d/ -f5"
        wait_for(lambda: len(vm.agent.run(find).split()) == tablets, "the tablets")
        vm.agent.run(
            f"for tablet in $({find}); do\n"
            "  exec 3</dev/input/$tablet 4>>/tmp/pointer; dd bs=24 <&3 >&4 2>&- &\n"
            "done"
        )
        self._poll_balloon()

    def _poll_balloon(self):
        """A setting of this QEMU, and no part of the guest's state."""
        interval = {"property": "guest-stats-polling-interval", "value": 1}
        self.vm.qmp("qom-set", {"path": BALLOON, **interval})

    def follow(self, vm):
        """The guest runs in another QEMU now."""
        self.vm = vm
        self._poll_balloon()
        for name, service in self.services.items():
            service.follow(vm, name)

    def disk_digests(self):
        read = "dd if=$disk bs=64k count=1 iflag=direct 2>&- | md5sum"
        return self.vm.agent.run(f"for disk in {' '.join(self.disks)}; do {read}; done").split("\n")

    def write_disks(self):
        write = "dd if=/dev/urandom of=$disk bs=4k count=16 oflag=direct conv=fsync"
        self.vm.agent.run(f"for disk in {' '.join(self.disks)}; do {write} || exit; done")

    def move_pointers(self):
        for mouse in self.vm.qmp("query-mice"):
            if mouse["absolute"] and "Tablet" in mouse["name"]:
                self.vm.hmp(f"mouse_set {mouse['index']}")
                before = self._pointer_bytes()
                position = {"axis": "x", "value": next(self._serial) * 100}
                self.vm.qmp("input-send-event", {"events": [{"type": "abs", "data": position}]})
                wait_for(lambda before=before: self._pointer_bytes() > before, "the pointer")

    def _pointer_bytes(self):
        return int(self.vm.agent.run("stat -c %s /tmp/pointer"))

    def draw(self):
        """Write to video memory, and to a register of the VGA."""
        self.vm.agent.run(
            "vga=$(dirname $(grep -l 0x030000 /sys/bus/pci/devices/*/class))\n"
            f"devmem $(($(head -c 18 $vga/resource) + 0x800000)) 32 {next(self._serial)}\n"
            f"printf '\\{next(self._serial) % 64:o}' | dd of=/dev/port bs=1 seek=$((0x3c8))"
        )

    def use_devices(self):
        """Needs no output, so it works inside a speculation too."""
        self.write_disks()
        self.move_pointers()
        self.draw()
        assert self.vm.agent.run("head -c 64 /dev/hwrng | wc -c") == "64"

    def balloon_stats_time(self):
        return self.vm.qmp("qom-get", {"path": BALLOON, "property": "guest-stats"})["last-update"]

    def assert_devices_work(self):
        stats_time = self.balloon_stats_time()
        for name, service in self.services.items():
            line = f"{name} {next(self._serial)}"
            assert service.outside.ask(line) == line
        disks = self.disk_digests()
        self.use_devices()
        assert all(old != new for old, new in zip(disks, self.disk_digests(), strict=True))
        wait_for(lambda: self.balloon_stats_time() > stats_time, "new statistics from the balloon")


@contextmanager
def crowded_guest(kind):
    with tempfile.TemporaryDirectory() as folder:
        machine = crowded_machine(kind, Path(folder))
        with restore(machine) as vm:
            yield Crowded(vm, machine)
