# SPDX-License-Identifier: GPL-2.0-or-later
"""Inspect, recover or discard the journal of a VM that is not running.

specvm-qemu does the reading and writing, with the rights of the journal's owner.
"""

import fcntl
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from specvm import journal_state
from specvm.bare_qemu import BareQemu, escape
from specvm.errors import Error
from specvm.ownership import OwnedFile, lent, owned_file

_NBD_URIS = ("nbd://", "nbd+unix://", "nbd+tcp://")


@dataclass(frozen=True)
class JournalDisk:
    index: int
    kind: str  # "file", "address" or "temporary"
    name: str
    format: str
    location: str  # relative to the journal's folder, if it was in there
    size: int
    records: int
    encrypted: bool = False


@dataclass(frozen=True)
class JournalFile:
    version: int
    state: str  # "clean" or "undrained"
    session: str
    size: int
    records: int
    bytes: int
    uncommitted_records: int
    torn_tail: bool
    disks: tuple[JournalDisk, ...]


def inspect(journal: Path) -> JournalFile:
    """Check `journal` and tell what recovery would replay. Writes nothing."""
    file = owned_file(journal)
    return inspect_with(BareQemu(file.user), file.path)


def inspect_with(qemu: BareQemu, journal: Path) -> JournalFile:
    reply = qemu.execute("speculation-inspect-journal", {"path": str(journal)})
    fields = {key.replace("-", "_"): value for key, value in reply.items()}
    return JournalFile(**{**fields, "disks": tuple(JournalDisk(**d) for d in reply["disks"])})


def recover(
    journal: Path, disks: Mapping[int, str] | None = None, *, overwrite: bool = False
) -> JournalFile:
    """Replay `journal` into its images, and return what it held.

    `disks` gives the path or NBD URI of each disk that has moved, has lost its marker, or is
    closed to the journal's owner. With `overwrite`, it replays over what others have written.
    """
    file = owned_file(journal)
    qemu = BareQemu(file.user, file.path.parent)
    found = inspect_with(qemu, file.path)
    chosen = {index: _absolute(place) for index, place in (disks or {}).items()}
    if unknown := chosen.keys() - {disk.index for disk in found.disks}:
        raise Error(
            f"journal '{journal}' has no disk {min(unknown)}. 'specvm journal inspect' lists them."
        )

    arguments = []
    for disk in found.disks:
        place = chosen.get(disk.index) or _place(disk, file)
        if disk.index not in chosen and not _is_needed(disk, found, place):
            continue
        drive = _drive(disk, place)
        if overwrite or disk.index in chosen:
            # The name tells QEMU which of the journal's disks it is, marker or not.
            drive += f",node-name=specvm-{'overwrite' if overwrite else 'recover'}-{disk.index}"
        arguments += ["-drive", drive]
    named = [Path(place) for place in chosen.values() if place.startswith("/")]
    way = "name it with --disk INDEX=PATH, or start the VM, as with 'virsh start --paused'"
    with lent(named, file.user), _denial_explained(file, way):
        replay(qemu, file.path, arguments)
    return found


def replay(qemu: BareQemu, journal: Path, disks: Sequence[str]) -> None:
    """`disks` are QEMU's arguments for them. It recovers as it starts."""
    speculation = f"speculation,id=spec,rollback=off,journal={escape(journal)}"
    qemu.execute("query-status", {}, ["-object", speculation, *disks])


def discard(*paths: str | os.PathLike[str]) -> list[str]:
    """Give up the writes that images lack, so that any tool opens them again.

    A path is a journal, which is emptied; or an image or NBD URI whose journal is lost.
    Returns the images that were cleared.
    """
    places = list(dict.fromkeys(os.fspath(path) for path in paths))
    files = {place: owned_file(Path(place)) for place in places if not place.startswith(_NBD_URIS)}
    journals = {place: file for place, file in files.items() if _is_journal(file)}
    images = [place for place in places if place not in journals]
    contents = {place: _contents(file, bool(images)) for place, file in journals.items()}

    for place in images:
        file = files.get(place)
        _clear(BareQemu(file.user if file else None), str(file.path) if file else place)
    for place, file in journals.items():
        images += _empty(file, contents[place])
    return images


def _is_journal(file: OwnedFile) -> bool:
    """A guest can make its raw image begin as a journal does, but cannot take its marker away."""
    if not stat.S_ISREG(file.status.st_mode) or journal_state.is_image(file.path):
        return False
    return not file.status.st_size or journal_state.has_header(file.path)


def _contents(journal: OwnedFile, has_images: bool) -> JournalFile | None:
    """None if it cannot tell what its images are."""
    if journal_state.is_in_use(journal.path):
        raise Error(f"journal '{journal.path}' is in use. Stop its VM first.")
    try:
        return inspect_with(BareQemu(journal.user), journal.path)
    except Error as error:
        if has_images:
            return None
        raise Error(
            f"{str(error).rstrip('.')}. To discard it all the same, name its images with it."
        ) from None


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
        with _denial_explained(journal, "name it too: specvm journal discard IMAGE JOURNAL"):
            for image in images:
                _clear(qemu, image, **own)
        os.ftruncate(fd, 0)
        os.fsync(fd)
    finally:
        os.close(fd)
    return images


def _marked_images(journal: OwnedFile, found: JournalFile) -> Iterator[str]:
    for disk in found.disks:
        place = _place(disk, journal)
        if disk.kind == "temporary":
            continue
        if disk.kind == "file" or Path(place).is_file():
            if any(found.session.encode() in mark for mark in journal_state.marks(Path(place))):
                yield place
        elif disk.format == "qcow2" and found.state == "undrained":
            yield _checked(disk, place)


def _clear(qemu: BareQemu, image: str, **only: str) -> None:
    qemu.execute("speculation-discard-marks", {"image": image, **only})


@contextmanager
def _denial_explained(journal: OwnedFile, way: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if journal.user is None or "Permission denied" not in str(error):
            raise
        raise Error(
            f"{str(error).rstrip('.')}. It was opened as user {journal.user.uid}, who owns the "
            "journal, and libvirt takes images back from that user once QEMU has ended. If it is "
            f"this VM's image, {way}."
        ) from None


def _absolute(place: str) -> str:
    return place if "://" in place else str(Path(place).absolute())


def _place(disk: JournalDisk, journal: OwnedFile) -> str:
    return str(journal.path.parent / disk.location) if disk.kind == "file" else disk.location


def _is_needed(disk: JournalDisk, journal: JournalFile, place: str) -> bool:
    """Whether to open it. QEMU decides if a disk that is left out is missed."""
    is_undrained = journal.state == "undrained"
    if disk.kind == "temporary":
        return False
    is_path = place.startswith("/")
    if is_path and os.path.isfile(place):  # noqa: PTH113  # Path raises in a closed folder
        return is_undrained or bool(journal_state.marks(Path(place)))
    # A qcow2 image has a flag to clear, even if there is nothing to write to it.
    has_flag = is_undrained and disk.format == "qcow2" and (not is_path or os.path.lexists(place))
    return disk.kind != "file" and (disk.records > 0 or has_flag)


def _checked(disk: JournalDisk, place: str) -> str:
    """A journal is untrusted: it may not name any other protocol."""
    if not place.startswith(("/", *_NBD_URIS)):
        raise Error(
            f"disk {disk.index} is at '{place}', which is neither a path nor an NBD URI. "
            f"Start its VM instead, or name it with --disk {disk.index}=PLACE."
        )
    return place


def _drive(disk: JournalDisk, place: str) -> str:
    if disk.encrypted:
        raise Error(
            f"disk {disk.index} ('{place}') is encrypted, and only its VM has the key. Start the "
            "VM, paused if you like: that recovers the journal."
        )
    return (
        f"if=none,discard=unmap,format={escape(disk.format)},file={escape(_checked(disk, place))}"
    )
