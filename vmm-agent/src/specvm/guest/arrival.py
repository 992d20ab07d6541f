# SPDX-License-Identifier: GPL-2.0-or-later
"""Puts what the guest sends on this machine's disk. None of it is trusted.

All goes into a new hidden folder beside its target first, and is renamed at the end. Nothing
is ever written through a link, and no link is made that leads out of the copied folder.
"""

import errno
import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import IO, Self, cast

from specvm.guest.tally import KEPT_MODE, SPECIAL, Tally

Read = Callable[[int], bytes]

DEEPEST = 200
# Of what describes one entry. tarfile would read any length into memory.
LONGEST_HEADER = 1 << 20
_CHUNK = 256 << 10


class BadArchiveError(Exception):
    """No honest tar sends this."""


class _Metered:
    """The archive, of which only `allowed` more bytes may be read."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self.allowed = LONGEST_HEADER

    def read(self, size: int) -> bytes:
        data = self._read(size)
        self.allowed -= len(data)
        if self.allowed < 0:
            raise BadArchiveError("an endless header")
        return data


def _stays_inside(link: str, depth: int) -> bool:
    """For a link `depth` folders down. After a name, which may be a link, ".." leads anywhere."""
    parts = PurePosixPath(link).parts
    names = list(dropwhile("..".__eq__, parts))
    return not link.startswith("/") and ".." not in names and len(parts) - len(names) <= depth


def _error(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _moves(new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
    """The renames that merge `new` into `old`."""
    if not os.path.lexists(old):
        yield new, old
    elif _is_folder(new):
        if not _is_folder(old):
            raise _error(errno.ENOTDIR, old)
        for child in sorted(new.iterdir()):
            yield from _moves(child, old / child.name)
    elif old.is_symlink() or old.is_file():
        yield new, old
    else:
        raise _error(errno.EISDIR if old.is_dir() else errno.EEXIST, old)


class Arrival:
    """The copy is put in place at the end of the block, unless that raises."""

    def __init__(self, destination: str, name: str, is_folder: bool, tally: Tally) -> None:
        # The user has named `destination`, so it may be a link. What is in it, a guest may have.
        target = Path(os.path.realpath(destination))
        if target.is_dir():
            target /= name
        elif destination.endswith("/.") or (destination.endswith("/") and not is_folder):
            raise _error(errno.ENOENT, Path(destination))
        beside = target if target.is_dir() and not target.is_symlink() else target.parent
        try:
            self._stage = Path(tempfile.mkdtemp(prefix=".specvm-", dir=beside))
        except OSError as error:
            raise _error(error.errno or errno.EIO, beside) from None
        self._target, self._new, self._tally = target, self._stage / "new", tally
        # Folders whose modes would keep us out until the end, with their inodes.
        self._closed: list[tuple[Path, int, int]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        try:
            if kind is None:
                self._put_in_place()
        finally:
            shutil.rmtree(self._stage)

    def write(self, read: Read, mode: int) -> None:
        self._make_file(self._new, read, mode)

    def unpack(self, read: Read, mode: int, source: str) -> None:
        """`source` is the guest's name for the folder."""
        self._make_folder(self._new, mode)
        metered = _Metered(read)
        try:
            with tarfile.open(fileobj=cast(IO[bytes], metered), mode="r|") as archive:
                while entry := archive.next():
                    if entry.size < 0 or entry.issparse():
                        raise BadArchiveError(f"a false size for {entry.name!r}")
                    metered.allowed = entry.size + LONGEST_HEADER
                    if why := self._take(archive, entry):
                        self._tally.skip(str(PurePosixPath(source, entry.name)), why)
                    metered.allowed = LONGEST_HEADER
                    # It would remember every entry.
                    vars(archive).update(members=[], pax_headers={})
        except (tarfile.TarError, ValueError, RecursionError, OverflowError) as error:
            raise BadArchiveError(f"a damaged archive ({error})") from None

    def _place(self, name: str) -> Path:
        """The path for an entry, in a folder that an earlier entry has made."""
        parts = PurePosixPath(name).parts
        path = self._new.joinpath(*parts)
        has_link = os.path.realpath(path.parent) != str(path.parent)
        if name.startswith("/") or ".." in parts or has_link:
            raise BadArchiveError(f"the name {name[:200]!r}, which leads outside")
        if len(parts) > DEEPEST:
            raise BadArchiveError(f"folders that are more than {DEEPEST} deep")
        return path

    def _take(self, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> str | None:
        """Or tell why it is left out."""
        path = self._place(entry.name)
        if entry.isdir():
            if path != self._new:
                self._make_folder(path, entry.mode)
        elif entry.isreg():
            file = archive.extractfile(entry)
            assert file
            self._make_file(path, file.read, entry.mode)
        elif entry.issym():
            if not _stays_inside(entry.linkname, len(path.relative_to(self._new).parts) - 1):
                return "it is a link that may lead out of the folder"
            path.symlink_to(entry.linkname)
            self._tally.files += 1
        elif entry.islnk():
            first = self._place(entry.linkname)
            if first.is_symlink() or not first.is_file():
                return "it is a second name for something other than a file"
            path.hardlink_to(first)
            self._tally.files += 1
        else:
            return SPECIAL
        return None

    def _make_folder(self, path: Path, mode: int) -> None:
        path.mkdir()
        path.chmod(mode & KEPT_MODE | stat.S_IRWXU)
        if ~mode & stat.S_IRWXU:
            self._closed.append((path.relative_to(self._new), path.stat().st_ino, mode & KEPT_MODE))

    def _make_file(self, path: Path, read: Read, mode: int) -> None:
        with path.open("xb") as file:
            while data := read(_CHUNK):
                file.write(data)
                self._tally.add(len(data))
            os.fchmod(file.fileno(), mode & KEPT_MODE)
            # Or a crash could leave it half written in place of the old one.
            if os.path.lexists(self._target / path.relative_to(self._new)):
                file.flush()
                os.fsync(file.fileno())
        self._tally.files += 1

    def _put_in_place(self) -> None:
        for _ in _moves(self._new, self._target):  # finds what is in the way, before any change
            pass
        for new, old in _moves(self._new, self._target):
            if old.is_file() and not old.is_symlink():
                with suppress(PermissionError):
                    os.lchown(new, old.stat().st_uid, old.stat().st_gid)
            new.replace(old)
        for name, inode, mode in reversed(self._closed):
            if (path := self._target / name).lstat().st_ino == inode:
                path.chmod(mode)
