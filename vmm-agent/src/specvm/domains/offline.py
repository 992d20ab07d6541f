# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain's disks and secrets, for a hook: libvirtd waits for that, and so cannot be asked."""

import os
from pathlib import Path

from specvm.locations import JOURNAL_SUFFIX
from specvm.virt.document import Element, attribute, parse, writable_disks
from specvm.virt.settings import read_settings

_POOL_STATES = Path("/run/libvirt/storage")
# For each type of a reference to a secret, the secret's usage.
_USAGES = {"passphrase": "volume", "ceph": "ceph", "iscsi": "iscsi"}
_VARIABLES = Path("/var/lib/libvirt/qemu/nvram")


def configuration_folder() -> Path:
    """That of the daemon which runs the hook."""
    if not os.geteuid():
        return Path("/etc/libvirt")
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "libvirt"


def source_path(disk: Element) -> Path | None:
    """The file or block device of a <disk> or <backingStore>."""
    if disk.get("type") != "volume":
        path = attribute(disk, "source", "file") or attribute(disk, "source", "dev")
        return Path(path) if path else None
    for folder in (_POOL_STATES, configuration_folder() / "storage"):
        pool = folder / f"{attribute(disk, 'source', 'pool')}.xml"
        if pool.is_file() and (target := parse(pool.read_bytes()).findtext(".//target/path")):
            return Path(target, attribute(disk, "source", "volume"))
    return None


def stored_secret(reference: Element) -> bytes | None:
    """What a disk's <secret> names, in base64. None if libvirt keeps it in memory only."""
    for file in (configuration_folder() / "secrets").glob("*.xml"):
        secret, value = parse(file.read_bytes()), file.with_suffix(".base64")
        if uuid := reference.get("uuid"):
            is_named = secret.findtext("uuid") == uuid
        else:
            is_named = attribute(secret, "usage", "type") == _USAGES.get(
                reference.get("type", "")
            ) and secret.findtext("usage/*") == reference.get("usage")
        if is_named and value.is_file():
            return value.read_bytes()
    return None


def variables_path(root: Element) -> Path | None:
    """The file of UEFI's variables. With automatic firmware, only a running domain names it."""
    path = (root.findtext("os/nvram") or "").strip() or attribute(root, "os/nvram/source", "file")
    if not path and attribute(root, "os", "firmware") == "efi":
        return _VARIABLES / f"{root.findtext('name')}_VARS.fd"
    return Path(path) if path else None


def image_files(root: Element) -> list[Path]:
    """The files that go through the journal. One that is a link is there under both names."""
    disks = (disk for disk in writable_disks(root) if disk.get("type") != "block")
    found = filter(None, [*map(source_path, disks), variables_path(root)])
    # The kernel sees paths without links.
    return [path for file in found for path in (file.parent.resolve() / file.name, file.resolve())]


def journal_paths(root: Element) -> list[Path]:
    """Each place where the domain's QEMU may have its journal."""
    if (settings := read_settings(root)) is None:
        return []
    if not settings.journal:
        return [Path(f"{image}{JOURNAL_SUFFIX}") for image in image_files(root)]
    journal = Path("/", settings.journal)
    # A link in its place is not followed: a rogue QEMU could have made that.
    return [journal.parent.resolve() / journal.name]
