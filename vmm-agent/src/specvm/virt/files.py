# SPDX-License-Identifier: GPL-2.0-or-later
"""Files on a libvirt host.

They go through libvirt's storage API, which also works from another machine, and for a
member of the libvirt group who could not write to the folder.
"""

import grp
import posixpath
import pwd
import re
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import libvirt
from lxml.builder import E

from specvm.errors import DomainError
from specvm.virt.connection import explained
from specvm.virt.document import Element, attribute, parse, serialize

_POOL_PREFIX = "specvm-"
_TEMPORARY_POOL = re.compile(rf"{_POOL_PREFIX}[0-9a-f-]{{36}}")
# Seconds to wait for other commands that use the same folder.
_TURN = 10
_RETRY_SECONDS = 0.02
# libvirt's messages have a largest size.
_CHUNK = 256 << 10


@dataclass(frozen=True)
class Owner:
    """Who a domain's QEMU runs as. None leaves it to libvirtd, as in qemu:///session."""

    user: int | None = None
    group: int | None = None


@dataclass(frozen=True)
class FileStatus:
    size: int
    owner: Owner
    # By what the file begins with, which for a raw image is the guest's choice.
    is_old_qcow2: bool = False
    backing: str | None = None
    # Of the file itself, where `size` is that of the disk in it.
    length: int = 0


def qemu_owner(connection: libvirt.virConnect, root: Element) -> Owner:
    """By the domain's own <seclabel>, or else by the host's qemu.conf."""
    label = root.findtext("seclabel[@model='dac'][@type='static']/label")
    if not label:
        host = parse(connection.getCapabilities())
        label = host.findtext("host/secmodel[model='dac']/baselabel")
    if not label:
        return Owner()
    if ids := re.fullmatch(r"\+?(\d+):\+?(\d+)", label):
        return Owner(int(ids[1]), int(ids[2]))
    user, _, group = label.partition(":")
    return _owner_by_names(user, group)


def _owner_by_names(user: str, group: str) -> Owner:
    try:
        return Owner(pwd.getpwnam(user).pw_uid, grp.getgrnam(group).gr_gid)
    except KeyError:
        raise DomainError(
            f"the <seclabel> names '{user}:{group}', which this machine does not know. "
            "Write it with numbers, as in +107:+107."
        ) from None


def is_local(connection: libvirt.virConnect) -> bool:
    """Whether the host's files are this process's too."""
    name = socket.gethostname().partition(".")[0]
    theirs: str = connection.getHostname().partition(".")[0]
    return not urlsplit(connection.getURI()).hostname and theirs == name


def _explained(
    connection: libvirt.virConnect, what: str, path: str, fix: str = ""
) -> AbstractContextManager[None]:
    return explained(f"cannot {what} '{path}' at {connection.getURI()}", fix)


@contextmanager
def open_folder(connection: libvirt.virConnect, folder: str) -> Iterator[libvirt.virStoragePool]:
    """An existing folder as a pool with a fresh list. One that was not active ends with it."""
    fix = "Check that it exists on the host, and that libvirt has its storage driver."
    with _explained(connection, "use the folder", folder, fix):
        pool, borrowed = _await_pool(connection, folder)
    try:
        yield pool
    finally:
        if borrowed:
            with suppress(libvirt.libvirtError):
                pool.destroy()


def _await_pool(connection: libvirt.virConnect, folder: str) -> tuple[libvirt.virStoragePool, bool]:
    """A folder has one pool at most, so its users take turns. True if we are to end it."""
    holder, deadline = "", time.monotonic() + _TURN
    while True:
        pool = _find_pool(connection, folder)
        is_anothers = pool is not None and bool(_TEMPORARY_POOL.fullmatch(pool.name()))
        if pool is not None and is_anothers and pool.name() != holder:
            holder, deadline = pool.name(), time.monotonic() + _TURN
        is_late = time.monotonic() > deadline
        try:
            if pool is None:
                name = f"{_POOL_PREFIX}{uuid.uuid4()}"
                xml = E.pool(E.name(name), E.target(E.path(folder)), type="dir")
                return connection.storagePoolCreateXML(serialize(xml)), True
            # A command that was killed has left its pool.
            if is_late or not is_anothers:
                is_active = pool.isActive()
                pool.refresh() if is_active else pool.create()
                return pool, is_anothers or not is_active
        except libvirt.libvirtError as error:
            is_taken = pool is None and error.get_error_code() == libvirt.VIR_ERR_OPERATION_FAILED
            if is_late or not (is_taken or "asynchronous jobs" in str(error)):
                raise
        time.sleep(_RETRY_SECONDS)


def _find_pool(connection: libvirt.virConnect, folder: str) -> libvirt.virStoragePool | None:
    for pool in connection.listAllStoragePools():
        with suppress(libvirt.libvirtError):  # another command's temporary pool may end
            path = parse(pool.XMLDesc()).findtext("target/path")
            if path and posixpath.normpath(path) == posixpath.normpath(folder):
                return pool
    return None


def _find_volume(pool: libvirt.virStoragePool, path: str) -> libvirt.virStorageVol | None:
    name = posixpath.basename(path)
    return pool.storageVolLookupByName(name) if name in pool.listVolumes() else None


def _volume_xml(path: str, kind: str, owner: Owner, mode: int, size: int = 0) -> str:
    permissions = E.permissions(E.mode(f"{mode:04o}"))
    if owner.user is not None:
        permissions.extend([E.owner(str(owner.user)), E.group(str(owner.group))])
    xml = E.volume(
        E.name(posixpath.basename(path)),
        E.capacity(str(size)),
        E.allocation("0"),
        E.target(E.format(type=kind), permissions),
    )
    return serialize(xml)


def stat_file(connection: libvirt.virConnect, path: str) -> FileStatus | None:
    """Of a file or a folder; None if it does not exist. Its own folder has to."""
    with (
        open_folder(connection, posixpath.dirname(path)) as pool,
        _explained(connection, "look at", path),
    ):
        if (volume := _find_volume(pool, path)) is None:
            return None
        xml = parse(volume.XMLDesc())
    user, group = (int(xml.findtext(f".//permissions/{key}", "0")) for key in ("owner", "group"))
    is_qcow2 = attribute(xml, "target/format", "type") == "qcow2"
    return FileStatus(
        int(xml.findtext("capacity", "0")),
        Owner(user, group),
        is_qcow2 and xml.findtext("target/compat", "0.10") == "0.10",
        xml.findtext("backingStore/path"),
        int(xml.findtext("physical", "0")),
    )


def find_file(connection: libvirt.virConnect, path: str) -> FileStatus | None:
    """The same, but its folder need not exist either."""
    with suppress(DomainError):
        return stat_file(connection, path)
    return None


def create_folder(connection: libvirt.virConnect, path: str, owner: Owner) -> bool:
    """For `owner` alone. Returns False, and changes nothing, if it exists."""
    with (
        open_folder(connection, posixpath.dirname(path)) as pool,
        _explained(connection, "create", path),
    ):
        if _find_volume(pool, path) is not None:
            return False
        pool.createXML(_volume_xml(path, "dir", owner, 0o700))
    return True


def create_file(
    connection: libvirt.virConnect, path: str, owner: Owner, content: bytes = b"", mode: int = 0o600
) -> bool:
    """Returns False, and changes nothing, if the file exists."""
    with (
        open_folder(connection, posixpath.dirname(path)) as pool,
        _explained(connection, "create", path),
    ):
        if _find_volume(pool, path) is not None:
            return False
        volume = pool.createXML(_volume_xml(path, "raw", owner, mode, len(content)))
        try:
            if content:
                _upload(connection, volume, content)
        except BaseException:
            with suppress(libvirt.libvirtError):
                volume.delete()
            raise
    return True


def _upload(connection: libvirt.virConnect, volume: libvirt.virStorageVol, content: bytes) -> None:
    stream, sent = connection.newStream(), 0
    volume.upload(stream, 0, len(content))
    while sent < len(content):
        sent += stream.send(content[sent : sent + _CHUNK])
    stream.finish()


def create_sparse_files(
    connection: libvirt.virConnect, folder: str, sizes: Mapping[str, int], owner: Owner
) -> None:
    with (
        open_folder(connection, folder) as pool,
        _explained(connection, "create a file in", folder),
    ):
        for path, size in sizes.items():
            pool.createXML(_volume_xml(path, "raw", owner, 0o600, size))


def list_folder(connection: libvirt.virConnect, folder: str) -> list[str]:
    with open_folder(connection, folder) as pool, _explained(connection, "list", folder):
        return [posixpath.join(folder, name) for name in pool.listVolumes()]


def remove_tree(connection: libvirt.virConnect, folder: str) -> None:
    """A folder that has only files. It need not exist."""
    if stat_file(connection, folder) is None:
        return
    with open_folder(connection, folder) as pool, _explained(connection, "empty", folder):
        for volume in pool.listAllVolumes():
            volume.delete()
    remove_file(connection, folder)


def read_file(connection: libvirt.virConnect, path: str, limit: int) -> bytes | None:
    """Its first `limit` bytes, or None if it does not exist."""
    with (
        open_folder(connection, posixpath.dirname(path)) as pool,
        _explained(connection, "read", path),
    ):
        if (volume := _find_volume(pool, path)) is None:
            return None
        stream = connection.newStream()
        volume.download(stream, 0, limit)
        content = b"".join(iter(lambda: stream.recv(_CHUNK), b""))
        stream.finish()
    return content


def remove_file(connection: libvirt.virConnect, path: str) -> None:
    """Or an empty folder. It need not exist."""
    with (
        open_folder(connection, posixpath.dirname(path)) as pool,
        _explained(connection, "remove", path),
    ):
        if (volume := _find_volume(pool, path)) is not None:
            volume.delete()


def disk_file(connection: libvirt.virConnect, disk: Element) -> str | None:
    """The path of a <disk>'s image, or None if that is not a file."""
    if disk.get("type") != "volume":
        return attribute(disk, "source", "file") or None
    pool = connection.storagePoolLookupByName(attribute(disk, "source", "pool"))
    volume = pool.storageVolLookupByName(attribute(disk, "source", "volume"))
    return str(volume.path()) if volume.info()[0] == libvirt.VIR_STORAGE_VOL_FILE else None
