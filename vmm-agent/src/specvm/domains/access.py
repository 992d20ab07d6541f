# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether QEMU's user can run an emulator, or make files in a folder.

libvirt's probe does not tell: it overrides file permissions, and a domain's start does not.
"""

import os
import pwd
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import libvirt

from specvm.virt.document import Element
from specvm.virt.files import is_local, qemu_owner


def _first_closed(
    connection: libvirt.virConnect, root: Element, paths: Iterable[Path], right: int
) -> Path | None:
    """`right` is one of the bits for others."""
    owner = qemu_owner(connection, root)
    if not owner.user or owner.group is None or not is_local(connection):
        return None
    groups = [owner.group]
    with suppress(KeyError):
        groups = os.getgrouplist(pwd.getpwuid(owner.user).pw_name, owner.group)
    for path in paths:
        with suppress(OSError):
            found = path.stat()
            shift = 6 if found.st_uid == owner.user else 3 if found.st_gid in groups else 0
            is_open = found.st_mode & right << shift
            if not is_open and "system.posix_acl_access" not in os.listxattr(path):
                return path
    return None


def closed_to_qemu(connection: libvirt.virConnect, root: Element, emulator: str) -> Path | None:
    """The first folder or file on the way that keeps the domain's QEMU out, if we can tell."""
    target = Path(os.path.realpath(emulator))
    paths = (*reversed(Path(emulator).parents), *reversed(target.parents), target)
    return _first_closed(connection, root, paths, stat.S_IXOTH)


def is_read_only_to_qemu(connection: libvirt.virConnect, root: Element, folder: str) -> bool:
    """False also if we cannot tell."""
    return _first_closed(connection, root, [Path(folder)], stat.S_IWOTH) is not None
