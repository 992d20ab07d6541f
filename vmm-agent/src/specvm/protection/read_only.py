# SPDX-License-Identifier: GPL-2.0-or-later
"""The files that a domain only reads, such as a cloud-init seed, on the standby's host.

A small one is copied, unless that host has the same bytes under its name. A large one must be
there already. Other domains may come to use a copy too, so it outlasts its own domain then.
"""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import libvirt

from specvm.errors import DomainError
from specvm.protection import volumes
from specvm.virt import files
from specvm.virt.document import Element, child, definition, parse, writable_disks

LARGEST_COPY = 64 << 20

# Elements whose text is such a path. Firmware is not among them: a package brings it.
_TEXTS = ("os/kernel", "os/initrd", "os/acpi/table")


@dataclass(frozen=True)
class Reference:
    """The element of a domain's XML that names the file `path`."""

    element: Element
    path: str

    def point_to(self, path: str) -> None:
        if self.element.tag == "disk":
            self.element.set("type", "file")
            source = child(self.element, "source")
            for key in {"pool", "volume", "mode"} & set(source.attrib):
                del source.attrib[key]
            source.set("file", path)
        elif "file" in self.element.attrib:
            self.element.set("file", path)
        else:
            self.element.text = path


def references(connection: libvirt.virConnect, root: Element) -> Iterator[Reference]:
    writable = writable_disks(root)
    for disk in root.iterfind("devices/disk[source]"):
        with suppress(libvirt.libvirtError):  # its volume has gone
            if disk not in writable and (path := files.disk_file(connection, disk)):
                yield Reference(disk, path)
    for element in chain.from_iterable(map(root.iterfind, _TEXTS)):
        yield Reference(element, (element.text or "").strip())
    for element in root.iterfind("sysinfo/entry[@file]"):
        yield Reference(element, element.get("file", ""))


def provide(
    ours: libvirt.virConnect,
    theirs: libvirt.virConnect,
    path: str,
    former: Sequence[str],
    owner: files.Owner,
    pool: str | None,
) -> tuple[str, bool]:
    """Where the other host has the file, and whether it had to be made.

    `former` are the files that the domain has read there before.
    """
    folder, name = posixpath.split(path)
    status = files.find_file(ours, path)
    if status is None and not volumes.has_folder(ours, folder):
        return path, False  # we cannot tell, but the standby's start will
    is_small = status is not None and status.length <= LARGEST_COPY and not status.backing
    content = files.read_file(ours, path, LARGEST_COPY) if is_small else None
    if content is None:
        _require_there(theirs, path, status)
        return path, False
    for each in former:
        if _holds(theirs, each, content):
            return each, False
    if not volumes.has_folder(theirs, folder):
        with volumes.choose_pool(theirs, pool, None) as chosen:
            folder = volumes.folder_of(chosen, path)
    for copy in volumes.numbered(posixpath.join(folder, name)):
        is_new = files.create_file(theirs, copy, owner, content)
        if is_new or _holds(theirs, copy, content):
            break
    return copy, is_new


def _holds(connection: libvirt.virConnect, path: str, content: bytes) -> bool:
    found = files.find_file(connection, path)
    is_alike = found is not None and found.length == len(content)
    return is_alike and files.read_file(connection, path, LARGEST_COPY) == content


def _require_there(theirs: libvirt.virConnect, path: str, ours: files.FileStatus | None) -> None:
    found, host = files.find_file(theirs, path), theirs.getURI()
    if ours is None and found is None:
        raise DomainError(
            f"'{path}' has gone since the domain started, and {host} lacks it too. Put it back, "
            "eject it with 'virsh change-media', or restart the domain without it."
        )
    if ours is not None and (found is None or found.length != ours.length):
        raise DomainError(
            f"{host} {'has another' if found else 'lacks'} '{path}'. Copy it there: protect copies "
            f"only read-only files of up to {LARGEST_COPY >> 20} MiB, without a backing file."
        )


def used_on(connection: libvirt.virConnect) -> set[str]:
    """By any domain of that host, now or at its next start."""
    used: set[str] = set()
    for domain in connection.listAllDomains():
        with suppress(libvirt.libvirtError):  # it has gone
            for root in (definition(domain), parse(domain.XMLDesc())):
                used |= {each.path for each in references(connection, root)}
    return used
