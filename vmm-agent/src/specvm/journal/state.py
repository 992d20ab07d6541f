# SPDX-License-Identifier: GPL-2.0-or-later
"""What can be told of a journal and its images without QEMU.

Nothing here takes a lock, which could make the start or the migration of a VM fail.
"""

import fcntl
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from specvm.locations import MARKER_SUFFIX

MAGIC = b"SPECVMJ\n"

_HEADER_COPIES = (0, 128 << 10)
_HEADER = struct.Struct("<8s88xI")  # the magic and the flags
HEADERS_END = _HEADER_COPIES[-1] + _HEADER.size
_DRAINED = 1
_FLOCK = struct.Struct("hhqqi4x")
_MARKER_ATTRIBUTE = "user.specvm.marker"
_LONGEST_MARKER = 16384
_MARKER = re.compile(r"^session=(\w+)\ndisk=(\d{1,9})\njournal=(/[^\n\0]*)$", re.MULTILINE)
_ESCAPES = {"s": " ", "n": "\n", "t": "\t", "r": "\r"}  # of GLib's key files
_FLAGGED_QCOW2 = re.compile(rb"QFI\xfb\0\0\0\x03.{64}[\x80-\xff]", re.DOTALL)


@dataclass(frozen=True)
class Marker:
    """Whoever could write to the image, or beside it, has chosen all this."""

    session: str
    disk: int
    journal: Path


def has_header(journal: Path) -> bool:
    return bool(_header_flags(_start(journal)))


def is_undrained(journal: Path) -> bool:
    return begins_undrained(_start(journal))


def begins_undrained(start: bytes) -> bool:
    """`start` is a journal's bytes up to HEADERS_END."""
    return any(not flags & _DRAINED for flags in _header_flags(start))


def is_in_use(journal: Path) -> bool:
    """By a QEMU on any host."""
    question = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
    with _opened(journal) as fd:
        answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, question)
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def marks(image: Path) -> list[bytes]:
    """The texts beside and on an image that tie it to a journal's session."""
    found = []
    with suppress(OSError), _opened(_marker(image)) as fd:
        found.append(os.read(fd, _LONGEST_MARKER))
    with suppress(OSError):
        found.append(os.getxattr(image, _MARKER_ATTRIBUTE))
    return list(filter(None, found))


def markers(image: Path) -> list[Marker]:
    """What its marks say."""
    return [
        Marker(found[1], int(found[2]), Path(_unescaped(found[3])))
        for mark in marks(image)
        if (found := _MARKER.search(os.fsdecode(mark)))
    ]


def has_qcow2_flag(image: Path) -> bool:
    """Of any session."""
    with suppress(OSError):
        return bool(_FLAGGED_QCOW2.match(_start(image)))
    return False


def is_image(path: Path) -> bool:
    """Whether it has a marker, be it empty."""
    return os.path.lexists(_marker(path)) or bool(marks(path))


def _marker(image: Path) -> Path:
    return Path(os.path.realpath(image) + MARKER_SUFFIX)


def _unescaped(value: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), value)


def _start(path: Path) -> bytes:
    with _opened(path) as fd:
        return os.pread(fd, HEADERS_END, 0)


def _header_flags(start: bytes) -> list[int]:
    copies = [start[offset : offset + _HEADER.size] for offset in _HEADER_COPIES]
    headers = (_HEADER.unpack(copy) for copy in copies if len(copy) == _HEADER.size)
    return [flags for magic, flags in headers if magic == MAGIC]


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Another user may have put a link or a FIFO in the file's place."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)
