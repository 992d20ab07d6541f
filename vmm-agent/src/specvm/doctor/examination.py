# SPDX-License-Identifier: GPL-2.0-or-later
"""All checks, in the order in which they are shown."""

from pathlib import Path

from specvm.doctor import host
from specvm.doctor.finding import Finding
from specvm.doctor.libvirt_host import examine_libvirt
from specvm.locations import find_qemu


def examine(uri: str | None = None, arbiter: str | None = None) -> list[Finding]:
    """Check this machine, the libvirt at `uri` and the `arbiter`."""
    findings = list(host.examine_emulator())
    emulator = None if findings[0].level == "error" else find_qemu()
    findings += host.examine_kernel(Path("/"))
    findings += host.examine_supervisor()
    findings += examine_libvirt(uri, emulator)
    if arbiter is not None:
        findings.append(host.examine_arbiter(arbiter))
    return findings
