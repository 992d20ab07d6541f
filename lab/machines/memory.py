# SPDX-License-Identifier: GPL-2.0-or-later
"""What a QEMU costs its host in memory."""

import re
from pathlib import Path

from lab.machines.vm import LabVM


def host_memory(vm: LabVM) -> int:
    """Anonymous memory plus the memfds' blocks: RSS misses memfd pages that are not mapped."""
    return anonymous_memory(vm) + guest_memory(vm)


def anonymous_memory(vm: LabVM) -> int:
    lines = Path(f"/proc/{vm.process.pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap")) << 10


def guest_memory(vm: LabVM) -> int:
    """The pages of guest RAM that the host has had to provide. Needs rollback=on."""
    memfds = {}
    for descriptor in Path(f"/proc/{vm.process.pid}/fd").iterdir():
        try:
            if str(descriptor.readlink()).startswith("/memfd:"):
                file = descriptor.stat()
                memfds[file.st_ino] = file.st_blocks * 512
        except FileNotFoundError:
            continue
    return sum(memfds.values())


def in_huge_pages(vm: LabVM) -> int:
    """The bytes of the memfds that QEMU has mapped as huge pages."""
    mappings = Path(f"/proc/{vm.process.pid}/smaps_rollup").read_text()
    return int(re.findall(r"ShmemPmdMapped: +(\d+) kB", mappings)[0]) << 10


def page_faults(vm: LabVM) -> int:
    """How often KVM has had to map a page for the guest, or to let it write one."""
    # Not pf_taken: a vCPU faults over and over while another is preempted in a copy-on-write.
    vcpus = vm.qmp("query-stats", {"target": "vcpu"})
    return sum(
        each["value"] for vcpu in vcpus for each in vcpu["stats"] if each["name"] == "pf_fixed"
    )
