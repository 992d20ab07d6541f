# SPDX-License-Identifier: GPL-2.0-or-later
"""What can be told of a journal and its images without QEMU.

Nothing here takes a lock, which could make the start or the migration of a VM fail.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specvm.locations import MARKER_SUFFIX

MAGIC = b"SPECVMJ\n"

_HEADER_COPIES = (0, 128 << 10)
_HEADER = struct.Struct("<8s88xI")  # the magic and the flags
_DRAINED = 1
_FLOCK = struct.Struct("hhqqi4x")
_MARKER_ATTRIBUTE = "user.specvm.marker"
_LONGEST_MARKER = 16384


def has_header(journal: Path) -> bool:
    return bool(_header_flags(journal))


def is_undrained(journal: Path) -> bool:
    return any(not flags & _DRAINED for flags in _header_flags(journal))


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


def is_image(path: Path) -> bool:
    """Whether it has a marker, be it empty."""
    return os.path.lexists(_marker(path)) or bool(marks(path))


def _marker(image: Path) -> Path:
    return Path(os.path.realpath(image) + MARKER_SUFFIX)


def _header_flags(journal: Path) -> list[int]:
    with _opened(journal) as fd:
        copies = [os.pread(fd, _HEADER.size, offset) for offset in _HEADER_COPIES]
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
