# SPDX-License-Identifier: GPL-2.0-or-later
"""Replays a journal into its images."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from specvm.errors import Error
from specvm.journal import state, tpm
from specvm.journal.images import (
    checked_place,
    clear_marks,
    denial_explained,
    is_file,
    is_marked,
    is_same_file,
    place_of,
)
from specvm.journal.inspection import DISCARD_ADVICE, JournalDisk, JournalFile, open_journal
from specvm.journal.pending import (
    PendingWrites,
    find_pending,
    original_image,
    recover_command,
    recovery_advice,
)
from specvm.ownership import lent
from specvm.qemu.bare import BareQemu
from specvm.qemu.options import escape

# An NBD server that is busy with another client does not answer.
_NBD_TIMEOUT = 10


def recover(
    journal: Path,
    disks: Mapping[int, str] | None = None,
    *,
    overwrite: bool = False,
    swtpm: Path | None = None,
) -> JournalFile:
    """Replay `journal` into its images, and return what it held. One of those may stand for it.

    `disks` gives the path or address of each disk that has moved, has lost its marker, or is
    closed to the journal's owner. With `overwrite`, it replays over what others have written.
    `swtpm` is the control socket of the VM's TPM, which otherwise waits for the VM's next start.
    """
    if state.is_image(journal):
        journal = _journal_of(journal, bool(disks))
    file, found = open_journal(journal)
    qemu = BareQemu(file.user, file.path.parent)
    chosen = {index: _absolute(place) for index, place in (disks or {}).items()}
    if unknown := chosen.keys() - {disk.index for disk in found.disks}:
        raise Error(
            f"journal '{journal}' has no disk {min(unknown)}. 'specvm journal inspect' lists them."
        )
    places = {disk: chosen.get(disk.index) or place_of(disk, file) for disk in found.disks}

    arguments = []
    for disk, place in places.items():
        if disk.index not in chosen and not _is_needed(disk, found, place):
            continue
        if not overwrite and (original := original_image(place, PendingWrites(file, found, disk))):
            raise Error(
                f"disk {disk.index} of journal '{journal}' is still at {original!r}, and would "
                f"never get the writes that went to '{place}'. Name that image instead, or add "
                "--overwrite."
            )
        drive = _drive(disk, place)
        if overwrite or disk.index in chosen:
            # The name tells QEMU which of the journal's disks it is, marker or not.
            drive += f",node-name=specvm-{'overwrite' if overwrite else 'recover'}-{disk.index}"
        arguments += ["-drive", drive]
    named = [Path(place) for place in chosen.values() if place.startswith("/")]
    way = (
        f"run {recover_command(file)} --disk INDEX=PATH, or start the VM, as with "
        "'virsh start --paused'"
    )
    with lent(named, file.user), denial_explained(file, way):
        replay(qemu, file.path, arguments)
        for disk, place in places.items():
            _clear_stale_marks(qemu, found, disk, place)
    if swtpm:
        tpm.hand_over(qemu, file, _speculation(file.path), swtpm)
    return replace(found, tpm_waits=tpm.has_state(file))


def replay(qemu: BareQemu, journal: Path, disks: Sequence[str]) -> None:
    """`disks` are QEMU's arguments for them. It recovers as it starts."""
    qemu.execute("query-status", {}, ["-object", _speculation(journal), *disks])


def _speculation(journal: Path) -> str:
    return f"speculation,id=spec,rollback=off,journal={escape(journal)}"


def _journal_of(image: Path, has_disks: bool) -> Path:
    """A marker is untrusted. So the journal must name the image too, and is lent nothing."""
    pending = find_pending(image)
    if pending is None:
        named = "".join(f" {str(each.journal)!r}" for each in state.markers(image)[:1])
        raise Error(
            f"'{image}' is an image, and no writes wait for it in its journal{named}. If that is "
            f"in use, stop its VM. If it has moved, name it instead. Otherwise {DISCARD_ADVICE}."
        )
    if has_disks or not is_same_file(place_of(pending.disk, pending.file), image):
        raise Error(
            f"'{image}' is an image. To give it its writes, run {recovery_advice(image, pending)}"
        )
    return pending.file.path


def _clear_stale_marks(qemu: BareQemu, found: JournalFile, disk: JournalDisk, place: str) -> None:
    """After the replay, which leaves the flag of an image that it did not need or recognise."""
    if is_file(place):
        path = Path(place).resolve()
        is_bare = disk.format == "qcow2" and not state.marks(path)
        if is_marked(place, found) or (is_bare and state.has_qcow2_flag(path)):
            clear_marks(qemu, place, session=found.session)
    elif disk.kind == "address" and disk.format == "qcow2" and found.state == "clean":
        with suppress(Error):  # it may have gone on without this journal, anywhere
            with_timeout = replace(qemu, timeout=_NBD_TIMEOUT)
            clear_marks(with_timeout, checked_place(disk, place), session=found.session)


def _absolute(place: str) -> str:
    return place if "://" in place or place.startswith("rbd:") else str(Path(place).absolute())


def _is_needed(disk: JournalDisk, journal: JournalFile, place: str) -> bool:
    """Whether to open it. QEMU decides if a disk that is left out is missed."""
    is_undrained = journal.state == "undrained"
    if disk.kind == "temporary":
        return False
    is_path = place.startswith("/")
    if is_file(place):
        return is_undrained or bool(state.marks(Path(place)))
    # A qcow2 image has a flag to clear, even if there is nothing to write to it.
    has_flag = is_undrained and disk.format == "qcow2" and (not is_path or os.path.lexists(place))
    return disk.kind != "file" and (disk.records > 0 or has_flag)


def _drive(disk: JournalDisk, place: str) -> str:
    if disk.encrypted:
        raise Error(
            f"disk {disk.index} ('{place}') is encrypted, and only its VM has the key. Start the "
            "VM, paused if you like: that recovers the journal."
        )
    file = escape(checked_place(disk, place))
    return f"if=none,discard=unmap,format={escape(disk.format)},file={file}"
