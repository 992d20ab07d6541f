# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether QEMU's user can run an emulator.

libvirt's probe does not tell: it overrides file permissions, and a domain's start does not.
"""

import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

import libvirt

from specvm.virt.document import Element
from specvm.virt.files import is_local, qemu_owner


def closed_to_qemu(connection: libvirt.virConnect, root: Element, emulator: str) -> Path | None:
    """The first folder or file on the way that keeps the domain's QEMU out, if we can tell."""
    owner = qemu_owner(connection, root)
    if not owner.user or owner.group is None or not is_local(connection):
        return None
    groups = [owner.group]
    with suppress(KeyError):
        groups = os.getgrouplist(pwd.getpwuid(owner.user).pw_name, owner.group)
    target = Path(os.path.realpath(emulator))
    for path in (*reversed(Path(emulator).parents), *reversed(target.parents), target):
        with suppress(OSError):
            found = path.stat()
            bit = stat.S_IXGRP if found.st_gid in groups else stat.S_IXOTH
            is_open = found.st_mode & (stat.S_IXUSR if found.st_uid == owner.user else bit)
            if not is_open and "system.posix_acl_access" not in os.listxattr(path):
                return path
    return None
