# SPDX-License-Identifier: GPL-2.0-or-later
"""Gives up the writes that images lack."""

import fcntl
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from specvm.errors import Error
from specvm.journal import state, tpm
from specvm.journal.images import (
    NETWORK_URIS,
    checked_place,
    clear_marks,
    denial_explained,
    has_session,
    place_of,
)
from specvm.journal.inspection import (
    JournalFile,
    inspect_with,
    with_advice,
)
from specvm.journal.pending import (
    find_pending,
    original_image,
    recovery_advice,
)
from specvm.ownership import OwnedFile, owned_file
from specvm.qemu.bare import BareQemu


def discard(*paths: str | os.PathLike[str]) -> list[str]:
    """Give up the writes that images lack, so that any tool opens them again.

    A path is a journal, which is emptied; or an image or network disk whose journal is lost.
    Returns the images that were cleared.
    """
    places = list(dict.fromkeys(os.fspath(path) for path in paths))
    files = {
        place: owned_file(Path(place)) for place in places if not place.startswith(NETWORK_URIS)
    }
    journals = {place: file for place, file in files.items() if _is_journal(file)}
    images = [place for place in places if place not in journals]
    contents = {place: _contents(file, bool(images)) for place, file in journals.items()}
    for place in images:
        if place in files:
            _require_no_recovery(Path(place), [file.path for file in journals.values()])

    for place in images:
        file = files.get(place)
        clear_marks(BareQemu(file.user if file else None), str(file.path) if file else place)
    for place, file in journals.items():
        images += _empty(file, contents[place])
    return images


def _require_no_recovery(image: Path, discarded: Sequence[Path]) -> None:
    """A copy may do without its writes, since the original still gets them."""
    pending = find_pending(image, discarded)
    if pending and not original_image(image, pending):
        raise Error(
            f"the writes that '{image}' lacks can be recovered: {recovery_advice(image, pending)}. "
            "To give them up all the same, with those for the VM's other disks, name that journal "
            "too."
        )


def _is_journal(file: OwnedFile) -> bool:
    """A guest can make its raw image begin as a journal does, but cannot take its marker away."""
    if not stat.S_ISREG(file.status.st_mode) or state.is_image(file.path):
        return False
    return not file.status.st_size or state.has_header(file.path)


def _contents(journal: OwnedFile, has_images: bool) -> JournalFile | None:
    """None if it cannot tell what its images are."""
    if state.is_in_use(journal.path):
        raise Error(f"journal '{journal.path}' is in use. Stop its VM first.")
    try:
        return inspect_with(BareQemu(journal.user), journal.path)
    except Error as error:
        if has_images:
            return None
        raise with_advice(error, "To discard it all the same, name its images with it.") from None


def _empty(journal: OwnedFile, found: JournalFile | None) -> list[str]:
    """The images come first, so that the journal still lists them after an interruption."""
    qemu = BareQemu(journal.user, journal.path.parent)
    fd = os.open(journal.path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not os.path.samestat(os.fstat(fd), journal.status):
            raise Error(f"journal '{journal.path}' has just been replaced. Inspect it again.")
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Error(f"journal '{journal.path}' is in use. Stop its VM first.") from None
        images = list(_marked_images(journal, found)) if found else []
        own = {"session": found.session} if found else {}
        with denial_explained(journal, "name it too: specvm journal discard IMAGE JOURNAL"):
            for image in images:
                clear_marks(qemu, image, **own)
        tpm.give_up(journal)
        os.ftruncate(fd, 0)
        os.fsync(fd)
    finally:
        os.close(fd)
    return images


def _marked_images(journal: OwnedFile, found: JournalFile) -> Iterator[str]:
    for disk in found.disks:
        place = place_of(disk, journal)
        if disk.kind == "temporary":
            continue
        if disk.kind == "file" or Path(place).is_file():
            if has_session(place, found):
                yield place
        elif disk.format == "qcow2" and found.state == "undrained":
            yield checked_place(disk, place)
