# SPDX-License-Identifier: GPL-2.0-or-later
"""With whose rights root follows the paths that a file names.

A journal names its images, and an image its backing files. Whoever could write the file chose
those, so they are opened as its owner.
"""

import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from specvm.errors import Error

_NO_GROUP = 65534


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: tuple[int, ...]


@dataclass(frozen=True)
class OwnedFile:
    """`path` has no links. `user` is None if this process's own rights are the ones to use."""

    path: Path
    status: os.stat_result
    user: User | None


def owned_file(path: Path) -> OwnedFile:
    """Refuses a path that somebody could turn against the file's owner."""
    try:
        *way, (real, status) = _way(path.absolute())
    except OSError as error:
        raise Error(f"'{path}' cannot be opened: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise Error(f"'{path}' is a loop of symbolic links. Check the path.") from None

    if os.geteuid():
        if status.st_uid not in (0, os.geteuid()):
            raise Error(f"'{path}' belongs to user {status.st_uid}. Run this as that user or root.")
    elif status.st_uid:
        for step, found in way:
            if stat.S_ISLNK(found.st_mode) and found.st_uid not in (*_admins(), status.st_uid):
                raise Error(
                    f"'{step}' is a link of user {found.st_uid} that leads to a file of user "
                    f"{status.st_uid}. If you mean that file, name it as '{real}'."
                )
        return OwnedFile(real, status, user_by_id(status.st_uid))
    elif open_step := _first_open([*way, (real, status)]):
        raise Error(
            f"'{path}' is root's, but others can change it by way of '{open_step}'. Give the "
            "file to its VM's user with chown, or move it where only root can write."
        )
    return OwnedFile(real, status, None)


def only_root_can_replace(path: Path) -> bool:
    """Whether the path leads to a file, and nobody else can make it lead to another."""
    try:
        *way, _ = _way(path.absolute())
    except (OSError, RecursionError):
        return False
    return _first_open(way) is None


def only_root_can_change(path: Path) -> bool:
    """The same for what it holds. Not even one who has used sudo may, as root will not ask."""
    try:
        way = list(_way(path.absolute()))
    except (OSError, RecursionError):
        return False
    return not any(found.st_uid or _is_shared(step, found, (0,)) for step, found in way)


@contextmanager
def lent(paths: Iterable[Path], user: User | None) -> Iterator[None]:
    """Give images that root has named to `user` for a while, as libvirt does for a QEMU."""
    with ExitStack() as stack:
        for path in filter(only_root_can_replace, paths):
            found = path.stat()
            is_image = stat.S_ISREG(found.st_mode) or stat.S_ISBLK(found.st_mode)
            if user and is_image and found.st_uid != user.uid:
                os.chown(path, user.uid, -1)
                stack.callback(os.chown, path, found.st_uid, -1)
        yield


def _way(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Each folder and link that the kernel passes, and last the file."""
    at = Path("/")
    yield at, at.lstat()
    for name in path.parts[1:]:
        step = at.parent if name == ".." else at / name
        found = step.lstat()
        yield step, found
        if stat.S_ISLNK(found.st_mode):
            target = list(_way(at / step.readlink()))
            yield from target
            step = target[-1][0]
        at = step


def _admins() -> tuple[int, ...]:
    """One who has used sudo gains nothing by a trick, and often runs VMs in a home folder."""
    return 0, int(os.environ.get("SUDO_UID", "0"))


def _first_open(way: Iterable[tuple[Path, os.stat_result]]) -> Path | None:
    for step, found in way:
        if found.st_uid not in _admins() or _is_shared(step, found, _admin_groups()):
            return step
    return None


def _is_shared(path: Path, found: os.stat_result, admin_groups: tuple[int, ...]) -> bool:
    """Whether others can write to this file, or replace what is in this folder."""
    mode = found.st_mode
    if not (stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and not mode & stat.S_ISVTX)):
        return False
    if mode & stat.S_IWGRP and (found.st_gid not in admin_groups or _has_acl(path)):
        return True
    return bool(mode & stat.S_IWOTH)


def _has_acl(path: Path) -> bool:
    with suppress(OSError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _admin_groups() -> tuple[int, ...]:
    return 0, int(os.environ.get("SUDO_GID", "0"))


def user_by_id(uid: int) -> User:
    """Not the file's group, which it may have from its folder."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return User(uid, _NO_GROUP, ())
    return User(uid, entry.pw_gid, tuple(os.getgrouplist(entry.pw_name, entry.pw_gid)))
