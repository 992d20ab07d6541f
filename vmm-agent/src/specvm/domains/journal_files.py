# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain's journal and markers.

libvirt gives QEMU access to the images alone, and their folder is usually root's. So the
journal gets a folder of its own beside them, and the markers are made here, empty.
"""

import os
import posixpath
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import libvirt

from specvm.errors import DomainError
from specvm.journal import state as journal_state
from specvm.locations import (
    HISTORY_SUFFIXES,
    JOURNAL_SUFFIX,
    MARKER_SUFFIX,
    TPM_SUFFIX,
    TPM_SUFFIXES,
)
from specvm.virt import files
from specvm.virt.connection import is_session
from specvm.virt.document import Element, attribute, definition, writable_disks
from specvm.virt.settings import read_settings

_SYSTEM_IMAGES = "/var/lib/libvirt/images"
# The UUID tells a clone that the journal is not its own.
_DEFAULT_JOURNAL = re.compile(r".*/libvirt-([0-9a-f-]{36})\.specvm/journal", re.DOTALL)


def images(connection: libvirt.virConnect, root: Element) -> list[str]:
    """The writable disks that are files."""
    paths = (files.disk_file(connection, disk) for disk in writable_disks(root))
    return [_resolved(connection, path) for path in paths if path]


def markers(connection: libvirt.virConnect, root: Element) -> list[str]:
    return [f"{image}{MARKER_SUFFIX}" for image in images(connection, root)]


def qcow2_files(connection: libvirt.virConnect, root: Element) -> Iterator[tuple[Element, str]]:
    """The writable disks of that format that are files, with their paths."""
    for disk in writable_disks(root):
        if attribute(disk, "driver", "type") == "qcow2" and (
            path := files.disk_file(connection, disk)
        ):
            yield disk, _resolved(connection, path)


def _backing_files(connection: libvirt.virConnect, root: Element) -> list[str]:
    """By the images' headers, as the XML need not list them. Each may once have been the top."""
    found: list[str] = []
    for _, path in qcow2_files(connection, root):
        with suppress(DomainError):  # the chain leaves the host's folders
            status = files.stat_file(connection, path)
            while status and status.backing and posixpath.isabs(status.backing):
                below = _resolved(connection, status.backing)
                if below in found or below.startswith("/dev/"):
                    break
                status = files.stat_file(connection, below)
                found.append(below)
    return found


def _resolved(connection: libvirt.virConnect, path: str) -> str:
    return os.path.realpath(path) if files.is_local(connection) else posixpath.normpath(path)


def default_journal(connection: libvirt.virConnect, root: Element) -> str:
    """On the storage of the first image, so that a host that has that also has the journal."""
    found = images(connection, root)
    folder = posixpath.dirname(found[0]) if found else usual_folder(connection)
    return posixpath.join(folder, f"libvirt-{root.findtext('uuid')}.specvm", "journal")


def usual_folder(connection: libvirt.virConnect) -> str:
    return str(Path.home()) if is_session(connection) else _SYSTEM_IMAGES


def journal_path(connection: libvirt.virConnect, root: Element) -> str | None:
    """Where QEMU will have it."""
    settings = read_settings(root)
    if settings is None:
        return None
    beside = (f"{image}{JOURNAL_SUFFIX}" for image in images(connection, root))
    return settings.journal or next(beside, None)


def unmarkable_disk(connection: libvirt.virConnect, root: Element) -> str | None:
    """The first disk that xsync lets lag behind the journal, and that cannot say so itself.

    It may be shared with other hosts, so only the operator knows where its journal belongs.
    """
    settings = read_settings(root)
    for disk in writable_disks(root) if settings and settings.xsync else ():
        if files.disk_file(connection, disk) is None:
            return attribute(disk, "target", "dev")
    return None


def is_named(root: Element) -> bool:
    """Whether the operator has chosen the journal's place."""
    settings = read_settings(root)
    return bool(settings and settings.journal and not own_folder(settings.journal))


def is_missing(connection: libvirt.virConnect, root: Element) -> bool:
    journal = journal_path(connection, root)
    with suppress(DomainError):  # so is its folder
        return journal is not None and stat_beside(connection, journal) is None
    return True


def other_user(connection: libvirt.virConnect, root: Element) -> str | None:
    """The name of another domain of this host with the same journal."""
    ours = read_settings(root)
    for domain in connection.listAllDomains() if ours and ours.journal else ():
        with suppress(libvirt.libvirtError, DomainError):  # it has gone, or is none of ours
            theirs = read_settings(definition(domain))
            is_same = ours and theirs and theirs.journal == ours.journal
            if is_same and domain.UUIDString() != root.findtext("uuid"):
                return str(domain.name())
    return None


def own_folder(journal: str) -> str | None:
    """The journal's folder, if that was made for it."""
    return posixpath.dirname(journal) if _DEFAULT_JOURNAL.fullmatch(journal) else None


def is_inherited(root: Element) -> bool:
    """Whether the journal is that of another domain, as after virt-clone."""
    return inherited_from(root) is not None


def inherited_from(root: Element) -> str | None:
    """The UUID of that domain."""
    settings = read_settings(root)
    made_for = _DEFAULT_JOURNAL.fullmatch(settings.journal or "") if settings else None
    return made_for[1] if made_for and made_for[1] != root.findtext("uuid") else None


def stat_beside(
    connection: libvirt.virConnect, journal: str, suffix: str = ""
) -> files.FileStatus | None:
    """Of the journal, or of the file whose name goes on with `suffix`."""
    folder = own_folder(journal)
    if folder and files.stat_file(connection, folder) is None:
        return None
    return files.stat_file(connection, journal + suffix)


def prepare(connection: libvirt.virConnect, root: Element) -> list[str]:
    """Create what is missing, and give it all to the domain's QEMU.

    Returns the new paths, for `discard`. After an error none of them is left.
    """
    owner = files.qemu_owner(connection, root)
    journal = journal_path(connection, root)
    folder = own_folder(journal) if journal else None
    tpm = journal and root.find("devices/tpm") is not None and journal + TPM_SUFFIX
    paths = [path for path in (folder, journal, tpm, *markers(connection, root)) if path]
    created: list[str] = []
    try:
        for path in paths:
            if path == folder:
                is_new = files.create_folder(connection, path, owner)
            else:
                mode = 0o600 if path in (journal, tpm) else 0o644
                is_new = files.create_file(connection, path, owner, mode=mode)
            if is_new:
                created.append(path)
            else:
                _hand_over(connection, path, owner, path == folder, path == journal)
    except BaseException:
        discard(connection, created)
        raise
    return created


def discard(connection: libvirt.virConnect, created: list[str]) -> None:
    """Undo `prepare`, as far as the host lets us."""
    for path in reversed(created):
        with suppress(DomainError):
            files.remove_file(connection, path)


def remove(connection: libvirt.virConnect, root: Element) -> None:
    """Remove the markers, the journal and its folder. The journal must be drained."""
    remove_markers(connection, root)
    remove_journal(connection, root)
    remove_folder(connection, root)


def remove_markers(connection: libvirt.virConnect, root: Element) -> None:
    below = [f"{image}{MARKER_SUFFIX}" for image in _backing_files(connection, root)]
    for marker in [*markers(connection, root), *below]:
        status = files.stat_file(connection, marker)
        if status is not None and not status.size:
            files.remove_file(connection, marker)


def remove_journal(connection: libvirt.virConnect, root: Element) -> None:
    """With its restore points. Only one in a folder of its own: a clone may share another."""
    journal = journal_path(connection, root) or ""
    if own_folder(journal) and not is_inherited(root) and stat_beside(connection, journal):
        for suffix in (*TPM_SUFFIXES, *reversed(HISTORY_SUFFIXES), ""):
            files.remove_file(connection, journal + suffix)


def remove_folder(connection: libvirt.virConnect, root: Element) -> None:
    """Only if it is empty. The domain need not be speculative any more."""
    with suppress(DomainError):
        journal = journal_path(connection, root) or default_journal(connection, root)
        if (folder := own_folder(journal)) and not is_inherited(root):
            files.remove_file(connection, folder)


def _hand_over(
    connection: libvirt.virConnect, path: str, owner: files.Owner, is_folder: bool, is_journal: bool
) -> None:
    """The storage API sets the owner of new files only."""
    status = files.stat_file(connection, path)
    if status is None or owner.user is None or status.owner.user == owner.user:
        return
    with suppress(OSError):
        if files.is_local(connection):
            _require_ours(Path(path), is_folder, is_journal)
            os.chown(path, owner.user, owner.group or 0, follow_symlinks=False)
            return
    raise DomainError(
        f"'{path}' at {connection.getURI()} does not belong to QEMU's user. If it is meant for "
        f"that, give it to {owner.user}:{owner.group} with chown; or else choose another path."
    )


def _require_ours(path: Path, is_folder: bool, is_journal: bool) -> None:
    """A slip of the operator's, or a link that QEMU's user has left, must give nothing away."""
    found = path.lstat()
    if is_folder:
        is_ours = stat.S_ISDIR(found.st_mode)
    else:
        is_ours = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
    if is_ours and is_journal:
        with path.open("rb") as file:
            is_ours = file.read(len(journal_state.MAGIC)) in (b"", journal_state.MAGIC)
    if not is_ours:
        fix = "Name a new file with --journal" if is_journal else "Move it away"
        raise DomainError(f"'{path}' exists, and is not specvm's. {fix}.")
