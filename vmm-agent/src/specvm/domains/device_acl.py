# SPDX-License-Identifier: GPL-2.0-or-later
"""Lets libvirt's QEMUs open the host module's device.

Domain XML cannot name it. Only qemu.conf's list puts a further device into a domain's
private /dev and its cgroup, and libvirtd reads that as it starts.
"""

import os
import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import libvirt

from specvm.errors import DomainError
from specvm.virt.files import is_local

DEVICE = "/dev/specvm-cow"

_CONFIGURATION = Path("/etc/libvirt/qemu.conf")
# A list in the file replaces libvirt's own.
_DEFAULTS = ("null", "full", "zero", "random", "urandom", "ptmx", "kvm", "userfaultfd")
_LIST = re.compile(r"^[ \t]*cgroup_device_acl\s*=\s*\[((?:#[^\n]*|[^\]#])*)\]", re.MULTILINE)
_BY_HAND = f"add {DEVICE} to cgroup_device_acl in {_CONFIGURATION}, and restart libvirtd"


def with_device(text: str) -> str:
    """The text of qemu.conf, with the device on its list."""
    found = _LIST.search(text)
    if found is None:
        devices = [*(f"/dev/{name}" for name in _DEFAULTS), DEVICE]
        lines = "".join(f'    "{device}",\n' for device in devices)
        return (
            f"{text}\n# libvirt's own list, and specvm's device\ncgroup_device_acl = [\n{lines}]\n"
        )
    listed = re.sub(r"#.*", "", found[1])
    if DEVICE in re.findall(r"[^\s,\"']+", listed):
        return text
    return f'{text[: found.start(1)]}\n    "{DEVICE}",{text[found.start(1) :]}'


def allow_device(connection: libvirt.virConnect, name: str, dry_run: bool) -> list[str]:
    """Returns what the operator has to know."""
    if urlsplit(connection.getURI()).path == "/session":
        return []
    if not is_local(connection):
        return [f"Unless that is done: on the host, install specvm-cow-dkms, {_BY_HAND}."]
    if not Path(DEVICE).exists():
        raise DomainError(
            f"{name}: the host has no {DEVICE}. Install specvm-cow-dkms and run "
            "'modprobe specvm-cow', or use --ram-backend portable."
        )
    if os.geteuid():
        return [f"Unless that is done: as root, {_BY_HAND}."]
    try:
        before = _CONFIGURATION.read_text(errors="surrogateescape")
        after = with_device(before)
        if after != before and not dry_run:
            _replace(_CONFIGURATION.resolve(), after)
    except OSError as error:
        raise DomainError(
            f"{name}: {error.strerror}: {_CONFIGURATION}. Please {_BY_HAND}."
        ) from None
    return [f"Allowed {DEVICE} in {_CONFIGURATION}. Restart libvirtd."] if after != before else []


def _replace(path: Path, text: str) -> None:
    """The file may hold passwords, and libvirtd cannot start with half of it."""
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.touch(mode=0o600)
        with draft.open("w", errors="surrogateescape") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
