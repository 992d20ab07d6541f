# SPDX-License-Identifier: GPL-2.0-or-later
"""An arbiter on shared storage: in one folder, a file for each session that was claimed.

A claim is written and synced under a name of its own, then hard-linked to the session's.
link(2) is atomic on every version of NFS, needs no lock manager, and never shows a file
that is half written.
"""

import errno
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from specvm.arbiter.base import Arbiter, Exchange

_LONGEST_RECORD = 64


class FolderArbiter(Arbiter):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._folder = folder

    def _ways(self) -> Mapping[str, Exchange]:
        return {self.name: self._exchange}

    def _exchange(self, session: str, record: bytes | None) -> bytes | None:
        # While the storage is not mounted, a mount point is an empty folder in which
        # every claim wins. A folder below it is missing then, and we never create it.
        if os.path.ismount(self._folder.resolve()):
            raise OSError(errno.EINVAL, "it is a mount point; name a folder inside it")
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if record is not None:
                _offer(folder, session, record)
            elif not os.access(self._folder, os.W_OK):
                raise OSError(errno.EACCES, "the folder is not writable")
            return _read(folder, session)
        finally:
            os.close(folder)


def _offer(folder: int, session: str, record: bytes) -> None:
    draft = f".{session}.{uuid.uuid4()}"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder)
    try:
        with os.fdopen(fd, "wb") as file:
            # The other side may run as another user.
            os.fchmod(fd, 0o444)
            file.write(record)
            file.flush()
            os.fsync(fd)
        # NFS also says EEXIST when it has repeated our own request: only the contents tell.
        with suppress(FileExistsError):
            os.link(draft, session, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)


def _read(folder: int, session: str) -> bytes | None:
    try:
        fd = os.open(session, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except FileNotFoundError:
        return None
    try:
        # Whoever made the link may have died before making it durable.
        os.fsync(fd)
        os.fsync(folder)
        return os.read(fd, _LONGEST_RECORD)
    finally:
        os.close(fd)
