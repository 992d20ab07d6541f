# SPDX-License-Identifier: GPL-2.0-or-later
"""Inspect, recover or discard the journal of a VM that is not running.

specvm-qemu does the reading and writing, with the rights of the journal's owner.
"""

import fcntl
import os
import shlex
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from specvm import journal_state
from specvm.bare_qemu import BareQemu, escape
from specvm.errors import Error
from specvm.locations import JOURNAL_SUFFIX
from specvm.ownership import OwnedFile, lent, owned_file

_NBD_URIS = ("nbd://", "nbd+unix://", "nbd+tcp://")
# An NBD server that is busy with another client does not answer.
_UNFLAG_TIMEOUT = 10
_WHERE = (
    "A VM's journal is its journal=PATH, or else IMAGE.specvm-journal beside its first image. "
    "For a libvirt domain, see 'virsh dumpxml DOMAIN | grep journal='."
)
_AS_IT_IS = "'specvm journal discard IMAGE' lets any tool open the image as it is"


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


@dataclass(frozen=True)
class _Owed:
    """An undrained journal, and the one of its disks that an image is or is a copy of."""

    file: OwnedFile
    found: JournalFile
    disk: JournalDisk


def inspect(journal: Path) -> JournalFile:
    """Check `journal` and tell what recovery would replay. Writes nothing."""
    return _open(journal)[1]


def _open(journal: Path) -> tuple[OwnedFile, JournalFile]:
    try:
        file = owned_file(journal)
        return file, inspect_with(BareQemu(file.user), file.path)
    except Error as error:
        if "No such file" in str(error):
            raise _continued(error, _WHERE) from None
        if "is not a specvm journal" in str(error):
            raise _continued(error, f"{_WHERE} If that is clean or lost, {_AS_IT_IS}.") from None
        raise


def inspect_with(qemu: BareQemu, journal: Path) -> JournalFile:
    reply = qemu.execute("speculation-inspect-journal", {"path": str(journal)})
    fields = {key.replace("-", "_"): value for key, value in reply.items()}
    return JournalFile(**{**fields, "disks": tuple(JournalDisk(**d) for d in reply["disks"])})


def recover(
    journal: Path, disks: Mapping[int, str] | None = None, *, overwrite: bool = False
) -> JournalFile:
    """Replay `journal` into its images, and return what it held. One of those may stand for it.

    `disks` gives the path or NBD URI of each disk that has moved, has lost its marker, or is
    closed to the journal's owner. With `overwrite`, it replays over what others have written.
    """
    if journal_state.is_image(journal):
        journal = _journal_of(journal, bool(disks))
    file, found = _open(journal)
    qemu = BareQemu(file.user, file.path.parent)
    chosen = {index: _absolute(place) for index, place in (disks or {}).items()}
    if unknown := chosen.keys() - {disk.index for disk in found.disks}:
        raise Error(
            f"journal '{journal}' has no disk {min(unknown)}. 'specvm journal inspect' lists them."
        )
    places = {disk: chosen.get(disk.index) or _place(disk, file) for disk in found.disks}

    arguments = []
    for disk, place in places.items():
        if disk.index not in chosen and not _is_needed(disk, found, place):
            continue
        if not overwrite and (original := _original(place, _Owed(file, found, disk))):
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
        f"run {_recovery(file)} --disk INDEX=PATH, or start the VM, as with 'virsh start --paused'"
    )
    with lent(named, file.user), _denial_explained(file, way):
        replay(qemu, file.path, arguments)
        for disk, place in places.items():
            _unflag(qemu, found, disk, place)
    return found


def _journal_of(image: Path, has_disks: bool) -> Path:
    """A marker is untrusted. So the journal must name the image too, and is lent nothing."""
    owed = _find_owed(image)
    if owed is None:
        named = "".join(f" {str(each.journal)!r}" for each in journal_state.markers(image)[:1])
        raise Error(
            f"'{image}' is an image, and no writes wait for it in its journal{named}. If that is "
            f"in use, stop its VM. If it has moved, name it instead. Otherwise {_AS_IT_IS}."
        )
    if has_disks or not _is_same(_place(owed.disk, owed.file), image):
        raise Error(f"'{image}' is an image. To give it its writes, run {_advice(image, owed)}")
    return owed.file.path


def _find_owed(image: Path, but: Sequence[Path] = ()) -> _Owed | None:
    """A journal that has the image at its present place comes first, as in a copied folder."""
    image, fallback = Path(os.path.realpath(image)), None
    markers = journal_state.markers(image)
    for path in _possible_journals(image):
        file = owned_file(path)
        if file.path in but:
            continue
        if journal_state.is_in_use(file.path) or not journal_state.is_undrained(file.path):
            continue
        try:
            found = inspect_with(BareQemu(file.user), file.path)
        except Error as error:
            way = "To give up its writes, run 'specvm journal discard IMAGE... JOURNAL'."
            raise _continued(error, way) from None
        marked = {each.disk for each in markers if each.session == found.session}
        for disk in found.disks:
            if _is_same(_place(disk, file), image) and (marked or not markers):
                return _Owed(file, found, disk)
            if disk.index in marked:
                fallback = fallback or _Owed(file, found, disk)
    return fallback


def _possible_journals(image: Path) -> list[Path]:
    """Where it is by default, where the marks say, and where it is if their folder has moved."""
    paths = [Path(f"{image}{JOURNAL_SUFFIX}")]
    for journal in (marker.journal for marker in journal_state.markers(image)):
        beside = image.parent / journal.name, image.parent / journal.parent.name / journal.name
        paths += [*beside, journal]
    return [path for path in dict.fromkeys(paths) if _is_file(path)]


def _original(place: str | Path, owed: _Owed) -> str | None:
    """The image that waits for the journal at its own place, if that is not `place`."""
    own = _place(owed.disk, owed.file)
    waits = owed.found.state == "undrained" and _is_marked(own, owed.found)
    return own if waits and not _is_same(own, place) else None


def _recovery(journal: OwnedFile) -> str:
    return f"specvm journal recover {_word(str(journal.path))}"


def _advice(image: Path, owed: _Owed) -> str:
    return f"{_recovery(owed.file)} --disk {_word(f'{owed.disk.index}={image}')}"


def _word(text: str) -> str:
    """For a shell. Whoever chose the text must not steer the reader's terminal."""
    return shlex.quote(text) if text.isprintable() else ascii(text)


def _unflag(qemu: BareQemu, found: JournalFile, disk: JournalDisk, place: str) -> None:
    """After the replay, which leaves the flag of an image that it did not need or recognise."""
    if _is_file(place):
        path = Path(place).resolve()
        is_bare = disk.format == "qcow2" and not journal_state.marks(path)
        if _is_marked(place, found) or (is_bare and journal_state.has_qcow2_flag(path)):
            _clear(qemu, place, session=found.session)
    elif disk.kind == "address" and disk.format == "qcow2" and found.state == "clean":
        with suppress(Error):  # it may have gone on without this journal, anywhere
            impatient = replace(qemu, timeout=_UNFLAG_TIMEOUT)
            _clear(impatient, _checked(disk, place), session=found.session)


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
        if place in files:
            _require_no_recovery(Path(place), [file.path for file in journals.values()])

    for place in images:
        file = files.get(place)
        _clear(BareQemu(file.user if file else None), str(file.path) if file else place)
    for place, file in journals.items():
        images += _empty(file, contents[place])
    return images


def _require_no_recovery(image: Path, discarded: Sequence[Path]) -> None:
    """A copy may do without its writes, since the original still gets them."""
    owed = _find_owed(image, discarded)
    if owed and not _original(image, owed):
        raise Error(
            f"the writes that '{image}' lacks can be recovered: {_advice(image, owed)}. To give "
            "them up all the same, with those for the VM's other disks, name that journal too."
        )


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
        raise _continued(error, "To discard it all the same, name its images with it.") from None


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
            if _has_session(place, found):
                yield place
        elif disk.format == "qcow2" and found.state == "undrained":
            yield _checked(disk, place)


def _clear(qemu: BareQemu, image: str, **only: str) -> None:
    try:
        qemu.execute("speculation-discard-marks", {"image": image, **only})
    except Error as error:
        if '" lock' not in str(error):
            raise
        raise Error(f"image {image!r} is in use by a VM or another program. Stop that.") from None


def _continued(error: Error, advice: str) -> Error:
    return Error(f"{str(error).rstrip('.')}. {advice}")


def _has_session(place: str, found: JournalFile) -> bool:
    return any(found.session.encode() in mark for mark in journal_state.marks(Path(place)))


def _is_marked(place: str, found: JournalFile) -> bool:
    """A marker may outlast its image."""
    return _is_file(place) and _has_session(place, found)


def _is_file(place: str | Path) -> bool:
    # Path raises in a closed folder.
    return os.fspath(place).startswith("/") and os.path.isfile(place)  # noqa: PTH113


def _is_same(place: str, other: str | Path) -> bool:
    with suppress(OSError):
        return Path(place).samefile(other)
    return False


@contextmanager
def _denial_explained(journal: OwnedFile, way: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if journal.user is None or "Permission denied" not in str(error):
            raise
        raise _continued(
            error,
            f"It was opened as user {journal.user.uid}, who owns the journal, and libvirt takes "
            f"images back from that user once QEMU has ended. If it is this VM's image, {way}.",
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
    if _is_file(place):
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
