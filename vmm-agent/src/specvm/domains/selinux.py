# SPDX-License-Identifier: GPL-2.0-or-later
"""Gives a starting domain's journal and markers the SELinux label of its images.

libvirt labels only the files that it finds in the XML, and its storage API ignores labels. sVirt
also picks new categories at each start. So libvirt's hook runs this module, on the domain's host.

libvirtd waits for its hook, so nothing here may call it.
"""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from specvm.domains import journal_files, offline
from specvm.errors import Error
from specvm.journal.state import is_in_use
from specvm.locations import HISTORY_SUFFIXES, MARKER_SUFFIX, REPLICA_SUFFIX, TPM_SUFFIXES
from specvm.virt.document import Element, fork_folder

# A label without categories suits every QEMU.
_ANY_VM = "system_u:object_r:svirt_image_t:s0"
_EMULATOR = "system_u:object_r:qemu_exec_t:s0"
# As for libvirt. On NFS, a boolean of the policy decides.
_NO_LABELS = (errno.EOPNOTSUPP, errno.EROFS)


def image_label(root: Element) -> str | None:
    """Of a domain that starts or runs. None if SELinux does not confine it."""
    own = root.find("seclabel[@model='selinux']")
    level = [] if own is None else own.findtext("label", "").split(":", 3)[3:]
    if own is None or not level:
        return None
    return own.findtext("imagelabel") or _ANY_VM.removesuffix("s0") + level[0]


def label_files(root: Element) -> None:
    """Those that exist. QEMU's own new files get the folder's type, and its categories."""
    if (label := image_label(root)) is None:
        return
    emulator = Path(root.findtext("devices/emulator", "")).resolve()
    if emulator.name == "specvm-qemu":
        _set_label(emulator, _EMULATOR)
    if folder := fork_folder(root):
        _set_label(Path(folder), _ANY_VM, is_folder=True)
    journals = offline.journal_paths(root)
    # The source of a migration must keep its access, and so must a VM that a copy would disturb.
    if any(each.is_file() and not each.is_symlink() and is_in_use(each) for each in journals):
        label = _ANY_VM
    for journal in journals:
        # Both sides of a pair may have their journals in it.
        if folder := journal_files.own_folder(str(journal)):
            _set_label(Path(folder), _ANY_VM, is_folder=True)
        for suffix in ("", REPLICA_SUFFIX, *HISTORY_SUFFIXES, *TPM_SUFFIXES):
            _set_label(Path(f"{journal}{suffix}"), label)
    for image in offline.image_files(root):
        _set_label(Path(f"{image}{MARKER_SUFFIX}"), label)


def _set_label(path: Path, label: str, is_folder: bool = False) -> None:
    """A link that QEMU's user has left must give nothing away."""
    with suppress(FileNotFoundError):
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            found = os.fstat(fd)
            is_file = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
            if stat.S_ISDIR(found.st_mode) if is_folder else is_file:
                os.setxattr(f"/proc/self/fd/{fd}", "security.selinux", label.encode() + b"\0")
        except OSError as error:
            # A user's own libvirt cannot label the installed emulator.
            if error.errno not in _NO_LABELS and not os.geteuid():
                raise Error(
                    f"cannot give '{path}' the SELinux label {label}: {error.strerror}. "
                    "See 'ausearch -m avc'."
                ) from None
        finally:
            os.close(fd)
