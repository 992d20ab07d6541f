# SPDX-License-Identifier: GPL-2.0-or-later
"""The standby's disks. No existing file is ever taken for one, unless the pair had it before."""

import itertools
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

import libvirt
from lxml.builder import E

from specvm.errors import DomainError
from specvm.protection.passphrases import secret_of
from specvm.virt.connection import explained
from specvm.virt.document import Element, attribute, child, clone, parse, remove, serialize
from specvm.virt.files import Owner, open_folder, remove_file

# Pools of files, which can hold qcow2.
_FILE_POOLS = ("dir", "fs", "netfs", "vstorage")
# The parts of a <disk> that belong to one host.
_PLACE = ("source", "backingStore", "mirror", "auth", "encryption")
_NAMES = ("file", "dev", "pool", "volume", "name")
_LUKS_ATTEMPTS = 20


def target_of(disk: Element) -> str:
    return attribute(disk, "target", "dev")


def path_of(connection: libvirt.virConnect, disk: Element) -> str:
    """As `create_volume` has returned it."""
    if disk.get("type") != "volume":
        return attribute(disk, "source", "file")
    pool = connection.storagePoolLookupByName(attribute(disk, "source", "pool"))
    return str(pool.storageVolLookupByName(attribute(disk, "source", "volume")).path())


def place_of(disk: Element) -> str:
    """For a person."""
    return "/".join(filter(None, (attribute(disk, "source", key) for key in _NAMES)))


def numbered(name: str) -> Iterator[str]:
    """web.qcow2, web.2.qcow2, web.3.qcow2..."""
    stem, suffix = posixpath.splitext(name)
    yield name
    yield from (f"{stem}.{number}{suffix}" for number in itertools.count(2))


def move_disk(disk: Element, model: Element) -> None:
    """Give `disk` the image of `model`."""
    for tag in _PLACE:
        for each in disk.findall(tag):
            remove(each)
        disk.extend(clone(each) for each in model.findall(tag))
    disk.set("type", model.get("type", "file"))
    child(disk, "driver").set("type", attribute(model, "driver", "type", "raw"))


def choose_pool(
    connection: libvirt.virConnect, name: str | None, image: str | None
) -> AbstractContextManager[libvirt.virStoragePool]:
    """The pool that is named, else the primary's folder, else the pool "default"."""
    if name is None and image and has_folder(connection, posixpath.dirname(image)):
        return open_folder(connection, posixpath.dirname(image))
    fix = "Name one of 'virsh pool-list' with --pool."
    with explained(f"{connection.getURI()} has no place for a disk", fix):
        pool = connection.storagePoolLookupByName(name or "default")
        pool.refresh() if pool.isActive() else pool.create()
    return nullcontext(pool)


def has_folder(connection: libvirt.virConnect, folder: str) -> bool:
    with suppress(DomainError), open_folder(connection, folder):
        return True
    return False


def folder_of(pool: libvirt.virStoragePool, file: str) -> str:
    """Where the pool would keep a copy of that file."""
    xml = parse(pool.XMLDesc())
    if xml.get("type") not in _FILE_POOLS:
        raise DomainError(
            f"{pool.connect().getURI()} has no place for '{file}', as the pool '{pool.name()}' "
            f"holds no files. Create '{posixpath.dirname(file)}' there."
        )
    return xml.findtext("target/path", "")


def create_volume(
    pool: libvirt.virStoragePool,
    name: str,
    like: Element,
    size: int,
    owner: Owner,
    secret: str | None,
) -> tuple[str, Element]:
    """A blank volume for the disk `like`. Returns its path, and a <disk> that has it.

    It is encrypted if `secret` is the UUID of a passphrase.
    """
    in_files = parse(pool.XMLDesc()).get("type") in _FILE_POOLS
    # libvirt rounds a qcow2 image up to whole KiB.
    is_raw = attribute(like, "driver", "type", "raw") == "raw" or size % 1024 or not in_files
    kind = "raw" if is_raw else "qcow2"
    taken = set(pool.listVolumes())
    name = next(each for each in numbered(name) if each not in taken)

    xml = E.volume(E.name(name), E.capacity(str(size)))
    if in_files:
        target = E.target(E.format(type=kind), *([] if is_raw else [E.compat("1.1")]))
        if owner.user is not None:
            target.append(E.permissions(E.owner(str(owner.user)), E.group(str(owner.group))))
        xml.extend([E.allocation("0"), target])
    if secret:
        child(xml, "target").append(_encryption(secret))
    with explained(f"cannot create the volume '{name}' at {pool.connect().getURI()}"):
        volume = _create(pool, serialize(xml))
    path = str(volume.path())
    source = E.source(file=path) if in_files else E.source(pool=pool.name(), volume=name)
    if secret:
        source.append(_encryption(secret))
    return path, E.disk(E.driver(type=kind), source, type="file" if in_files else "volume")


def _create(pool: libvirt.virStoragePool, xml: str) -> libvirt.virStorageVol:
    """Older qemu-img fails if its trial of LUKS's key derivation ends within one clock tick."""
    for _ in range(_LUKS_ATTEMPTS - 1):
        try:
            return pool.createXML(xml)
        except libvirt.libvirtError as error:
            if "Unable to get accurate CPU usage" not in str(error):
                raise
    return pool.createXML(xml)


def _encryption(secret: str) -> Element:
    element: Element = E.encryption(E.secret(type="passphrase", uuid=secret), format="luks")
    return element


def can_hold(domain: libvirt.virDomain, disk: Element, ours: Element, size: int) -> bool:
    """Whether that domain's `disk` will do for the copy of `ours`. A file grows if it must."""
    if disk.get("type") != "network":
        if disk.get("type") == "file" and capacity(domain, disk) < size:
            folder, name = posixpath.split(path_of(domain.connect(), disk))
            with open_folder(domain.connect(), folder) as pool:
                pool.storageVolLookupByName(name).resize(size)
        return capacity(domain, disk) == size
    # libvirt cannot tell its size while no QEMU has it open. The standby compares that.
    return _network_place(disk) != _network_place(ours)


def _network_place(disk: Element) -> list[str]:
    """The hosts of a Ceph cluster may be listed in many ways, so they tell nothing."""
    place = [attribute(disk, "source", key) for key in ("protocol", "name")]
    if place[0] != "rbd":
        place += [attribute(disk, "source/host", key) for key in ("name", "socket")]
    return place


def capacity(domain: libvirt.virDomain, disk: Element) -> int:
    """What the guest would see. The domain need not run."""
    connection = domain.connect()
    is_raw = attribute(disk, "driver", "type", "raw") == "raw"
    if not is_raw or secret_of(disk) is None or not (path := path_of(connection, disk)):
        return int(domain.blockInfo(target_of(disk))[0])
    # Only the storage driver leaves out the header of a LUKS image.
    if disk.get("type") == "volume":
        return int(connection.storageVolLookupByPath(path).info()[1])
    with open_folder(connection, posixpath.dirname(path)) as pool:
        return int(pool.storageVolLookupByName(posixpath.basename(path)).info()[1])


def remove_volume(connection: libvirt.virConnect, path: str) -> None:
    """A volume of any pool, a file or an empty folder. It need not exist."""
    try:
        connection.storageVolLookupByPath(path).delete()
    except libvirt.libvirtError:
        remove_file(connection, path)
