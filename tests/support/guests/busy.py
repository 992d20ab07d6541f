# SPDX-License-Identifier: GPL-2.0-or-later
"""Guests that keep their devices at work, and check what those do.

Between them they have every section of device state that resets.c exempts from a reset of the
machine.
"""

import itertools
from array import array
from dataclasses import dataclass

from lab.guests.desktop import Desktop, desktop_files
from lab.guests.driver import HintDevice
from lab.guests.service import Service
from lab.host import wait_for
from lab.machines.devices import Args, Disk, Nic, Serial, create_image
from lab.machines.machine import Machine
from tests.support.observe import assert_kernel_is_healthy

CD_BYTES = 1 << 20
INPUT = ["evdev", "usbhid", "hid-generic"]

# A driver that has had to recover from a lost or garbled request says so.
RECOVERIES = (
    "exception Emask",
    "lost interrupt",
    "timed out",
    "timeout, ",
    "invalid id",
    "Unit Hang",
    "Reset adapter",
    "USB disconnect",
    "HC died",
)


@dataclass(frozen=True)
class Plan:
    """`sections` are those that this guest answers for.

    `pokes` leave a register of a device that the guest seldom touches in another state. They
    are HMP commands, and `{n}` in one counts up.
    """

    sections: str
    machine: Machine
    pokes: tuple[str, ...] = ()
    setup: str = ""
    loops: tuple[str, ...] = ()  # shell commands that the guest repeats


def _devices(*specs, modules=()):
    return Args([word for spec in specs for word in ("-device", spec)], modules)


def cd(folder, bus):
    image = folder / "cd.iso"
    image.write_bytes(array("Q", range(0, CD_BYTES, 8)).tobytes())
    drive = f"if=none,id=cd,format=raw,readonly=on,file={image}"
    return Args(["-drive", drive, "-device", f"ide-cd,drive=cd,bus={bus}"], ["sr_mod"])


def _disk(folder, bus, **options):
    return Disk(bus, create_image(folder / bus, 1), bus=bus, **options)


def pc(folder):
    devices = [
        _disk(folder, "ide"),
        cd(folder, "ide.1"),
        _disk(folder, "virtio"),
        Nic("e1000", "e1000"),
        Serial("uart"),
        Serial("port", "virtio"),
        _devices("VGA", "vmgenid"),
        _devices("virtio-rng-pci", "virtio-balloon-pci", modules=["virtio-rng", "virtio_balloon"]),
        _devices("usb-ehci,id=ehci", "usb-tablet,bus=ehci.0", modules=["ehci-pci", *INPUT]),
        _devices("piix3-usb-uhci,id=uhci", "usb-hub,bus=uhci.0,port=1", modules=["uhci-hcd"]),
        _devices("usb-kbd,bus=uhci.0,port=1.1"),
    ]
    return Plan(
        "cpu cpu_common apic ioapic mc146818rtc PCIBUS PCIHost PIIX3 piix4_pm ide virtio-blk "
        "e1000 serial virtio-console virtio-rng virtio-balloon vga ehci uhci usb-ptr "
        "usb-hub usb-kbd",
        Machine(type="pc", devices=devices, kernel_args="pci=nomsi"),
        pokes=(
            "o /w 0xcf8 {n}",
            "o /h 0x602 0x321",
            "o /b 0x3c8 {n}",
            "o /b 0x3ff {n}",
            "o /b 0x70 {n}",
        ),
        setup="cat /dev/hwrng >/dev/null 2>&1 &",
        loops=("read time </sys/class/rtc/rtc0/time",),
    )


def old_pc(folder):
    """No APIC and so no MSI, no HPET, and no DMA for the IDE drives."""
    devices = [_disk(folder, "ide"), cd(folder, "ide.1"), Desktop("virtio-vga", "ac97")]
    devices.append(_disk(folder, "nvme"))
    return Plan(
        "i8259 i8254 ide pckbd ps2kbd virtio-vga ac97 nvme",
        Machine("pc,hpet=off", devices=devices, files=desktop_files(), kernel_args="nolapic"),
        pokes=("o /b 0xa0 0xb", "o /b 0x43 0x80", "o /b 0x64 0xd3"),
        setup="rmmod ata_piix libata; insmod /modules/*-libata.ko dma=0\n"
        "insmod /modules/*-ata_piix.ko; until [ -e /dev/sr0 -a -e /dev/sda ]; do sleep 0.1; done",
    )


def q35(folder):
    devices = [
        _disk(folder, "ahci"),
        cd(folder, "ide.1"),
        _disk(folder, "scsi", iothread=True),
        Nic("virtio"),
        Nic("e1000e", "e1000e"),
        Nic("igb", "igb"),
        Desktop("virtio-gpu-pci", "hda"),
        HintDevice(),
        _devices("i6300esb", modules=["i6300esb"]),
        _devices("qemu-xhci", "usb-tablet", modules=["xhci-pci", *INPUT]),
    ]
    return Plan(
        "hpet ICH9LPC i6300esb_wdt ich9_ahci virtio-scsi virtio-net e1000e igb xhci virtio-gpu "
        "intel-hda hda-audio specvm-pci",
        Machine(
            cpus=2,
            interleave=True,
            memory_mib=256,
            devices=devices,
            files=desktop_files(),
            kernel_args="clocksource=hpet",
        ),
        pokes=("o /h 0x602 0x321",),
        loops=("echo >/dev/watchdog",),
    )


def nvme_q35(folder):
    """Its input devices would get no events beside USB ones."""
    devices = [
        _disk(folder, "nvme"),
        cd(folder, "ide.1"),
        Nic("rtl8139", "rtl8139"),
        _devices("virtio-keyboard-pci", "virtio-tablet-pci", modules=["virtio_input", "evdev"]),
    ]
    return Plan("nvme rtl8139 virtio-input", Machine(devices=devices, modules=["ahci"]))


class Busy:
    def __init__(self, vm, plan):
        self.vm = vm
        self._plan = plan
        self._count = itertools.count(1)
        self._sent = []
        devices = plan.machine.devices
        self._has_desktop = any(isinstance(each, Desktop) for each in devices)
        self._has_tablet = any("Tablet" in mouse["name"] for mouse in vm.qmp("query-mice"))

        vm.agent.run(plan.setup)
        self._services = [self._serve(each) for each in devices if isinstance(each, Nic | Serial)]
        self._read_input()
        if self._has_desktop:
            vm.agent.call("mode", 320, 200, 1)
            vm.agent.call("tone", 1)
        for command in plan.loops:
            vm.agent.run(f"while :; do {command}; usleep 20000; done >/dev/null 2>&1 &")
        for disk in vm.agent.run("ls /dev/[sv]d? /dev/nvme?n1 2>&-; true").split():
            vm.agent.call("disk-load", disk, 64)
        vm.agent.call("read-load", "/dev/sr0")

    def _serve(self, device):
        if isinstance(device, Serial):
            return Service(
                self.vm, "/dev/ttyS1" if device.kind == "uart" else "/dev/port2", device.id
            )
        state = f"cat /sys/class/net/{device.id}/operstate"
        wait_for(lambda: self.vm.agent.run(state) in ("up", "unknown"), "a link")
        return Service(self.vm, device.id)

    def _read_input(self):
        usb_devices = self.vm.hmp("info usb").count("QEMU USB") - self.vm.hmp("info usb").count(
            "Hub"
        )
        found = "cat /sys/class/input/event*/device/name | grep 'QEMU USB' | wc -l"
        wait_for(lambda: int(self.vm.agent.run(found)) == usb_devices, "the USB devices")
        self.vm.agent.run(
            ": >/tmp/input; for device in /dev/input/event*; do\n"
            "  exec 3<$device 4>>/tmp/input; dd bs=240 <&3 >&4 2>&- &\n"
            "done"
        )

    def follow(self, vm):
        """After a takeover."""
        self.vm = vm
        for service in self._services:
            service.follow(vm, service.address)

    def _press_key(self):
        key = {"type": "qcode", "data": "shift"}
        events = [{"type": "key", "data": {"key": key, "down": down}} for down in (True, False)]
        self.vm.qmp("input-send-event", {"events": events})

    def _move_pointer(self):
        position = {"axis": "x", "value": next(self._count) % 30000}
        self.vm.qmp("input-send-event", {"events": [{"type": "abs", "data": position}]})

    def _inputs(self):
        return [self._press_key, *([self._move_pointer] if self._has_tablet else [])]

    def work(self):
        """Give the devices more to do, and let the guest begin on it."""
        self._sent.append(str(next(self._count)))
        for service in self._services:
            service.outside.send(self._sent[-1])
        for send in self._inputs():
            send()
        if self._has_desktop:
            self.vm.agent.call("paint", len(self._sent) % 200, 0, 0, 8, 8)
        else:
            self.vm.agent.call("echo")

    def poke(self):
        """Only for a speculation that fails at once."""
        for poke in self._plan.pokes:
            self.vm.hmp(poke.format(n=next(self._count) % 255 + 1))

    def assert_answered(self):
        """Each line once and in order, however often its answer was rolled back."""
        for service in self._services:
            assert [service.outside.receive() for _ in self._sent] == self._sent
        self._sent.clear()

    def assert_healthy(self):
        vm = self.vm
        assert_cd_is_read(vm)
        assert vm.agent.call("disk-load-stop").split()[1] == "0"
        for send in self._inputs():
            _assert_goes_on(vm, "input", "sh", "stat -c %s /tmp/input", cause=send)
        if self._has_desktop:
            _assert_goes_on(vm, "the sound", "played")
        assert_no_driver_has_recovered(vm)


def _assert_goes_on(vm, what, *request, cause=lambda: None):
    before = vm.agent.call(*request).split()[0]
    cause()
    wait_for(lambda: vm.agent.call(*request).split()[0] != before, f"{what} to go on")


def assert_cd_is_read(vm):
    _assert_goes_on(vm, "the CD", "read-load-status")
    assert vm.agent.call("read-load-status").split()[1] == "0"


def assert_no_driver_has_recovered(vm):
    assert_kernel_is_healthy(vm)
    log = vm.agent.run("dmesg")
    assert not [sign for sign in RECOVERIES if sign in log], log[-4000:]
