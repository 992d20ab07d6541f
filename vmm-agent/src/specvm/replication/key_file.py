# SPDX-License-Identifier: GPL-2.0-or-later
"""The key of a link, in a file: on a command line, every user could read it."""

import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specvm.errors import CommandError, ReplicationError

_KEY_BYTES = 32
_KEY = re.compile(r"(?:[0-9A-Fa-f]{2}){16,64}")
_LONGEST_FILE = 1024


def new_key() -> str:
    return secrets.token_hex(_KEY_BYTES)


def read_key(path: str | os.PathLike[str], *, create: bool = False) -> str:
    """The path "-" is standard input. With `create`, a missing file gets a new key."""
    try:
        if create and path != "-":
            _create(path)
        content = sys.stdin.buffer.read(_LONGEST_FILE) if path == "-" else _read_private(path)
    except OSError as error:
        fix = "Name a file of your own." if create else "Copy the standby's key file here."
        raise ReplicationError(f"key file {os.fspath(path)!r}: {error.strerror}. {fix}") from None
    key = content.decode("utf-8-sig", errors="replace").strip()
    if not _KEY.fullmatch(key):
        raise ReplicationError(
            f"key file {os.fspath(path)!r} does not hold 16 to 64 bytes in hexadecimal. "
            "'specvm standby' makes a key if its file does not exist."
        )
    return key


@contextmanager
def standby_key(path: str | os.PathLike[str] | None) -> Iterator[str | None]:
    """A missing file gets a new key, and goes again if QEMU refuses to listen."""
    if path is None:
        yield None
        return
    is_new = path != "-" and not os.path.lexists(path)
    try:
        yield read_key(path, create=True)
    except CommandError:
        if is_new:
            Path(path).unlink(missing_ok=True)
        raise


def _create(path: str | os.PathLike[str]) -> None:
    with suppress(FileExistsError):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(fd, "w") as file:
            print(new_key(), file=file)


def _read_private(path: str | os.PathLike[str]) -> bytes:
    with Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_mode & (stat.S_IROTH | stat.S_IWOTH):
            raise ReplicationError(
                f"key file {os.fspath(path)!r} is open to every user. Use 'chmod 600' on it."
            )
        return file.read(_LONGEST_FILE)
