# SPDX-License-Identifier: GPL-2.0-or-later
"""Recovers a domain's journal from libvirt's hooks: as its QEMU ends, and as libvirtd starts.

libvirtd waits for its hooks. So no start or snapshot command can come between the crash and the
recovery, and none is disturbed by it. The disks are those of the domain's XML: what the journal
names was written by a QEMU that a guest may have taken over.
"""

import re
import shutil
import syslog
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from specvm.domains import hooks, offline
from specvm.domains.blockdevs import Blockdevs
from specvm.errors import Error
from specvm.journal import state as journal_state
from specvm.journal.recovery import replay
from specvm.locations import JOURNAL_SUFFIX, TPM_SUFFIX
from specvm.ownership import User, lent, owned_file
from specvm.qemu.bare import BareQemu
from specvm.virt.document import Element, attribute, fork_folder, parse, writable_disks
from specvm.virt.settings import read_settings

# systemd gives libvirtd 90 s to start. The domain's own start finishes what is cut short.
PATIENCE = 60
_AT_ONCE = 4


def recover_stopped(xml: bytes) -> list[str]:
    """libvirt also calls this after a start that has failed. Returns the failures."""
    root, as_started = parse(xml), None
    note = hooks.STARTED / root.findtext("uuid", "")
    with suppress(FileNotFoundError, PermissionError):
        as_started = parse(note.read_bytes())
        note.unlink()
    return _attempt(root, as_started, time.monotonic() + PATIENCE)


def release_fork(xml: bytes) -> None:
    """A fork is transient, so nothing would lead to its folder once libvirt has let it go."""
    if folder := fork_folder(parse(xml)):
        shutil.rmtree(folder, ignore_errors=True)


def recover_all() -> list[str]:
    """Every defined domain. Returns the failures."""
    deadline = time.monotonic() + PATIENCE

    def attempt(file: Path) -> list[str]:
        try:
            return _attempt(parse(file.read_bytes(), str(file)), None, deadline)
        except (Error, OSError) as error:
            return [str(error)]

    files = sorted((offline.configuration_folder() / "qemu").glob("*.xml"))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [failure for failures in pool.map(attempt, files) for failure in failures]


def _attempt(root: Element, as_started: Element | None, deadline: float) -> list[str]:
    name = root.findtext("name")
    try:
        if path := _recover(root, as_started, deadline):
            syslog.syslog(syslog.LOG_NOTICE, f"{name}: recovered the journal '{path}'")
    except (Error, OSError) as error:
        cause = str(error).rstrip(".")
        return [f"{name}: its journal is not recovered: {cause}. 'virsh start' tries again."]
    return []


def _recover(root: Element, as_started: Element | None, deadline: float) -> Path | None:
    """`as_started` is None unless its QEMU has had the disks until now."""
    disks = writable_disks(root)
    places = [offline.source_path(disk) for disk in disks]
    if (variables := offline.variables_path(root)) and variables.is_file():
        places.append(variables)
    paths = [path for path in places if path]
    if (path := _journal(root, paths)) is None:
        return None
    file = owned_file(path)
    # In this order: a QEMU on another host locks the journal before it leaves any mark.
    is_needed = journal_state.is_undrained(file.path) or any(map(journal_state.marks, paths))
    if not is_needed or journal_state.is_in_use(file.path):
        return None
    if as_started is None and any(not path or path.is_block_device() for path in places):
        raise Error(
            "a block device or network disk cannot tell whether another host has used it since"
        )

    nodes = Blockdevs()
    for disk in disks:
        nodes.add_disk(disk)
    if variables and variables in paths:
        nodes.add_file(variables, attribute(root, "os/nvram", "format", "raw"))
    # It is not lent: QEMU's user may have put a link there. swtpm gets it at the next start.
    if (tpm := Path(f"{file.path}{TPM_SUFFIX}")).is_file():
        nodes.add_file(tpm, "raw")
    qemu = BareQemu(
        file.user,
        emulator=Path(root.findtext("devices/emulator", "")),
        timeout=deadline - time.monotonic(),
        secrets=nodes.secrets,
    )
    # libvirt gave QEMU its block devices in a /dev of its own, which has gone with it.
    with lent(paths if _ran_as(as_started, file.user) else [], file.user):
        replay(qemu, file.path, nodes.arguments)
    return file.path


def _journal(root: Element, images: list[Path]) -> Path | None:
    """None if there is none. A missing one is never made here."""
    if (settings := read_settings(root)) is None:
        return None
    beside = [Path(f"{image.resolve()}{JOURNAL_SUFFIX}") for image in images]
    candidates = [Path("/", settings.journal)] if settings.journal else beside
    return next(filter(Path.is_file, candidates), None)


def _ran_as(as_started: Element | None, user: User | None) -> bool:
    if as_started is None or user is None:
        return False
    label = as_started.findtext("seclabel[@model='dac']/label", "")
    return bool(re.fullmatch(rf"\+?{user.uid}:.*", label))
