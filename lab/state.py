# SPDX-License-Identifier: GPL-2.0-or-later
"""All of a paused VM's RAM and device state, read from outside to be compared.

Neither comes from specvm's own code, and reading them leaves the dirty log alone.
"""

import os
import re
from dataclasses import dataclass

from lab.host import LabError
from lab.vm import LabVM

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
        *_compare("RAM", before.ram, after.ram, _PAGE),
        *_compare("device", before.devices, after.devices, 1),
    ]


def read_ram(vm: LabVM) -> dict[str, bytes]:
    blocks = _RAM_BLOCK.findall(vm.hmp("info ramblock"))
    memory = os.open(f"/proc/{vm.process.pid}/mem", os.O_RDONLY)
    try:
        return {name: os.pread(memory, int(size, 16), int(at, 16)) for name, size, at in blocks}
    finally:
        os.close(memory)


def _read_devices(vm: LabVM) -> dict[str, bytes]:
    path = vm.folder / "devices.state"
    vm.qmp("xen-save-devices-state", {"filename": str(path), "live": False})
    stream = path.read_bytes()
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
            for clock in _IGNORED_BYTES.get(name, ()):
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
