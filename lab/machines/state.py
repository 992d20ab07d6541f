# SPDX-License-Identifier: GPL-2.0-or-later
"""All of a paused VM's RAM and device state, read from outside to be compared.

Neither comes from specvm's own code, and reading them leaves the dirty log alone.
"""

import os
import re
from dataclasses import dataclass

import specvm
from lab.host import LabError
from lab.machines.vm import LabVM

_PAGE = 4096
_CHUNK = 1 << 20
_SHOWN = 8

_RAM_BLOCK = re.compile(r"^\s*(\S+) .* 0x\w+ (0x\w+) 0x\w+ (0x\w+) +r[ow]\s*$", re.MULTILINE)

_STREAM_HEADER = 8
_SECTION, _FOOTER, _END = b"\x04", b"\x7e", b"\x00"

# Clocks move on across a rollback, and the user network is not part of the machine.
_IGNORED_SECTIONS = {"timer", "globalstate", "slirp"}
_IGNORED_BYTES = {
    # The counter, and after the three timers its offset from the virtual clock.
    "hpet": [slice(16, 24), slice(-8, None)],
    # In the CMOS the time, the date and the century; after it, the timers.
    "mc146818rtc": [slice(0, 10), slice(0x32, 0x33), slice(129, None)],
}
# KVM keeps more clocks, and dates each timer from the moment when it is read or loaded.
_IGNORED_UNDER_KVM = {
    "kvmclock": [slice(0, 8)],
    # The TSC; and the top of SYSENTER_ESP, which only an emulated AMD CPU keeps until a load.
    "cpu": [slice(0x485, 0x48D), slice(0x1B8, 0x1BC)],
    "apic": [slice(157, 181)],
    "i8254": [slice(20, 36), slice(52, 68), slice(84, 108)],
}
# Each load has KVM write the time of the guest's boot to the address in this MSR of a "cpu".
_WALL_CLOCK_MSR, _WALL_CLOCK_BYTES = slice(0x601, 0x609), 12
_APIC_REQUESTS = range(77, 109)


@dataclass(frozen=True, repr=False)
class State:
    ram: dict[str, bytes]  # by RAM block: main memory, video memory, flash and ROMs
    devices: dict[str, bytes]  # by migration section, CPUs among them


def capture(vm: LabVM) -> State:
    if vm.qmp("query-status")["running"]:
        raise LabError("stop the VM before capturing its state")
    return State(read_ram(vm), _read_devices(vm))


def differences(before: State, after: State) -> list[str]:
    """A line for each RAM block or device that differs, saying where."""
    return [
        *_compare("RAM", _without_wall_clock(before), _without_wall_clock(after), _PAGE),
        *_compare("device", before.devices, _without_new_interrupts(before, after), 1),
    ]


def read_ram(vm: LabVM) -> dict[str, bytes]:
    return read_ram_of(vm, vm.process.pid)


def read_ram_of(vm: specvm.VM, pid: int) -> dict[str, bytes]:
    blocks = _RAM_BLOCK.findall(vm.qmp("human-monitor-command", {"command-line": "info ramblock"}))
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return {name: os.pread(memory, int(size, 16), int(at, 16)) for name, size, at in blocks}
    finally:
        os.close(memory)


def _without_wall_clock(state: State) -> dict[str, bytes]:
    at = int.from_bytes(state.devices["cpu#0"][_WALL_CLOCK_MSR])
    if not at:
        return state.ram
    main = memoryview(state.ram["pc.ram"])
    parts = main[:at], bytes(_WALL_CLOCK_BYTES), main[at + _WALL_CLOCK_BYTES :]
    return state.ram | {"pc.ram": b"".join(parts)}


def _without_new_interrupts(before: State, after: State) -> dict[str, bytes]:
    """Under KVM, disks raise an interrupt at each load, to be safe. None may get lost."""
    devices = dict(after.devices)
    for name in devices.keys() & before.devices.keys():
        if name.startswith("apic#") and "kvmclock#0" in devices:
            fields = bytearray(devices[name])
            for at in _APIC_REQUESTS:
                fields[at] &= before.devices[name][at]
            devices[name] = bytes(fields)
    return devices


def _read_devices(vm: LabVM) -> dict[str, bytes]:
    path = vm.folder / "devices.state"
    vm.qmp("xen-save-devices-state", {"filename": str(path), "live": False})
    stream = path.read_bytes()
    ignored = _IGNORED_BYTES | (_IGNORED_UNDER_KVM if vm.qmp("query-kvm")["enabled"] else {})
    sections = {}
    at = _STREAM_HEADER
    while stream[at:] != _END:
        # A section: its type, id, name, instance and version; fields; a footer with its id.
        section_id, name_end = stream[at + 1 : at + 5], at + 6 + stream[at + 5]
        name = stream[at + 6 : name_end].decode()
        instance = int.from_bytes(stream[name_end : name_end + 4])
        footer = _FOOTER + section_id
        end = stream.find(footer + _SECTION, name_end + 8)
        if end < 0:
            end = stream.rindex(footer + _END)
        if name not in _IGNORED_SECTIONS:
            fields = bytearray(stream[name_end + 8 : end])
            for clock in ignored.get(name, ()):
                fields[clock] = bytes(len(fields[clock]))
            sections[f"{name}#{instance}"] = bytes(fields)
        at = end + len(footer)
    return sections


def _compare(kind: str, before: dict[str, bytes], after: dict[str, bytes], unit: int) -> list[str]:
    found = []
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name, b""), after.get(name, b"")
        if len(old) != len(new):
            found.append(f"{kind} {name}: {len(old)} bytes became {len(new)}")
        elif old != new:
            places = _differing_offsets(old, new, unit)
            shown = ", ".join(
                f"{at:#x}" if unit > 1 else f"{at:#x} ({old[at]:#x} to {new[at]:#x})"
                for at in places[:_SHOWN]
            )
            found.append(f"{kind} {name}: differs in {len(places)} places, at {shown}")
    return found


def _differing_offsets(old: bytes, new: bytes, unit: int) -> list[int]:
    return [
        at
        for chunk in range(0, len(old), _CHUNK)
        if old[chunk : chunk + _CHUNK] != new[chunk : chunk + _CHUNK]
        for at in range(chunk, min(chunk + _CHUNK, len(old)), unit)
        if old[at : at + unit] != new[at : at + unit]
    ]
