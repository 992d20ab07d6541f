# SPDX-License-Identifier: GPL-2.0-or-later
"""The block drivers that our QEMU loads on demand, whose libraries a host may lack."""

import re
import subprocess
from pathlib import Path

from specvm.virt.document import Element

# By libvirt's protocol.
_MODULES = {"rbd": "block-rbd.so", "iscsi": "block-iscsi.so"}


def missing_libraries(root: Element, emulator: Path) -> dict[str, list[str]]:
    """On this machine, for each protocol of the domain's disks that lacks any."""
    used = {source.get("protocol", "") for source in root.iterfind("devices/disk//source")}
    bundle = emulator.resolve().with_name("qemu-bundle")
    missing = {}
    for protocol in sorted(used & _MODULES.keys()):
        for module in bundle.rglob(_MODULES[protocol]):
            listed = subprocess.run(["ldd", module], capture_output=True, text=True, check=False)
            if names := re.findall(r"(\S+) => not found", listed.stdout):
                missing[protocol] = names
    return missing
