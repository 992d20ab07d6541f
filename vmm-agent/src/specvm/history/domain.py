# SPDX-License-Identifier: GPL-2.0-or-later
"""A fork of a libvirt domain is a transient domain, with its parent's devices.

Its disks are empty files, which QEMU replaces. They are in a folder of its own, beside the
parent's journal, where QEMU also makes the files that have no names. libvirt's hook removes
that folder however the fork ends, and `remove_domain` does where no hook has run.
"""

import os
import posixpath
import re
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import libvirt
from lxml import etree
from lxml.builder import E

from specvm.domains import journal_files
from specvm.errors import Error
from specvm.history.blank import Network, Shell
from specvm.history.command_line import fork_properties
from specvm.locations import FORK_FOLDER_SUFFIX
from specvm.qemu.options import format_option
from specvm.virt import files
from specvm.virt.connection import (
    explained,
    find_domain,
    is_session,
    open_host_of,
)
from specvm.virt.document import (
    QEMU,
    Element,
    attribute,
    child,
    clone,
    fork_folder,
    parse,
    remove,
    serialize,
    writable_disks,
)
from specvm.virt.monitor import LibvirtMonitor
from specvm.virt.settings import find_option, set_option

_TIMEOUT = 120
_SYSTEM_LOGS = "/var/log/libvirt/qemu"
_FORK_NAME = re.compile(r"-fork-([0-9a-f]{8})$")
# What the guest sees of each kind of device, or what else a fork may have too.
_OF_DISKS = {"driver", "target", "alias", "address", "boot", "serial", "wwn", "vendor", "product"}
_OF_DISKS |= {"geometry", "blockio", "iotune"}
_OF_NICS = {"mac", "model", "driver", "alias", "address", "boot", "rom", "mtu", "link", "acpi"}
_OF_NETWORKED_NICS = {"filterref", "bandwidth"}
_OF_PORTS = {"target", "alias", "address"}
_PORTS = ("serial", "console", "channel", "parallel")
_WITHOUT_DIRECT_IO = {"none": "writeback", "directsync": "writethrough"}


def _keep_only(element: Element, tags: set[str]) -> None:
    for each in list(element):
        if each.tag not in tags:
            element.remove(each)


def _set_identity(root: Element, id: uuid.UUID) -> None:
    parent = _FORK_NAME.sub("", root.findtext("name", ""))
    child(root, "name").text = f"{parent[:200]}-fork-{id.hex[:8]}"
    child(root, "uuid").text = str(id)
    root.attrib.pop("id", "")
    for genid in root.iterfind("genid"):
        genid.text = None
    # It uses files that its parent hands over, which sVirt keeps from other categories.
    for label in root.iterfind("seclabel[@model='selinux'][@type='dynamic']"):
        label.set("type", "static")
        _keep_only(label, {"label"})
    paths = ["metadata", "title", "seclabel[@type='dynamic']", "sysinfo//entry[@name='uuid']"]
    paths += ["devices/lease"]
    for each in [found for path in paths for found in root.findall(path)]:
        remove(each)


def _drop_huge_pages(root: Element) -> None:
    """A fork maps its parent's RAM, and would only keep them from other domains."""
    backing = (f"memoryBacking/{tag}" for tag in ("hugepages", "source", "access", "allocation"))
    for path in (*backing, "devices/memory/source/pagesize"):
        for each in root.findall(path):
            remove(each)
    for path, key in (("cpu/numa/cell", "memAccess"), ("devices/memory", "access")):
        for each in root.iterfind(path):
            each.attrib.pop(key, "")


def _set_disk(disk: Element, path: str, size: int) -> None:
    _keep_only(disk, _OF_DISKS)
    disk.set("type", "file")
    driver = child(disk, "driver")
    _keep_only(driver, {"iothreads"})
    driver.set("type", "raw")
    for name in ("io", "copy_on_read", "discard_no_unref"):
        driver.attrib.pop(name, "")
    if cache := _WITHOUT_DIRECT_IO.get(driver.get("cache", "")):
        driver.set("cache", cache)
    # With a slice, every libvirt puts a raw node above the file.
    whole = E.slice(type="storage", offset="0", size=str(size))
    disk.append(E.source(E.slices(whole), file=path))


def _set_nic(nic: Element, network: Network) -> None:
    is_user = nic.get("type") == "user"
    if network is True and not is_user:
        raise Error(
            "on its parent's network, a fork would have the parent's addresses. Name another of "
            "libvirt's networks for it"
        )
    if nic.get("type") in ("mcast", "server", "client", "udp") or is_user:
        kind = "user"
    else:
        kind = "ethernet"
    if isinstance(network, str):
        _keep_only(nic, _OF_NICS | _OF_NETWORKED_NICS)
        nic.set("type", "network")
        nic.append(E.source(network=network))
    else:
        _keep_only(nic, _OF_NICS | ({"ip"} if is_user else set()))
        nic.set("type", kind)


def _check_network(connection: libvirt.virConnect, parent: Element, name: str) -> None:
    """The guest goes on with its addresses, so no other copy of it may be on that network."""
    addresses = {mac.get("address") for mac in parent.iterfind("devices/interface/mac")}
    if not addresses:
        raise Error(f"it has no NIC with which to join '{name}'")
    with explained(f"cannot join '{name}'", "See 'virsh net-list'"):
        bridge = attribute(parse(connection.networkLookupByName(name).XMLDesc()), "bridge", "name")
        domains = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
    for domain in domains:
        with suppress(libvirt.libvirtError):  # it has ended meanwhile
            for nic in parse(domain.XMLDesc()).iterfind("devices/interface"):
                is_there = attribute(nic, "source", "network") == name or (
                    bridge and attribute(nic, "source", "bridge") == bridge
                )
                if is_there and attribute(nic, "mac", "address") in addresses:
                    raise Error(
                        f"{domain.name()} has the same addresses on '{name}'. Name another network"
                    )


def _set_ports(root: Element) -> None:
    for port in root.iterfind("devices/*"):
        if port.tag in _PORTS and port.get("type") not in ("spicevmc", "spiceport"):
            _keep_only(port, _OF_PORTS)
            port.attrib.pop("tty", "")
            is_socket = port.get("type") == "unix" and attribute(port, "target", "type") == "virtio"
            port.set("type", "unix" if is_socket else "pty")
    for graphics in root.iterfind("devices/graphics"):
        if graphics.get("type") not in ("vnc", "spice"):
            continue
        for name in ("port", "tlsPort", "autoport", "listen", "socket", "websocket"):
            graphics.attrib.pop(name, "")
        for listen in graphics.findall("listen"):
            remove(listen)
        graphics.append(E.listen(type="none"))


def _set_tpm(backend: Element) -> None:
    """libvirt makes a state for the fork's UUID, and removes it with the fork."""
    if backend.get("type") != "emulator":
        raise Error(
            "its TPM's swtpm is not libvirt's, and a fork needs one of its own. "
            "Use <backend type='emulator'/>"
        )
    backend.attrib.pop("persistent_state", "")
    _keep_only(backend, {"encryption"})


def _disk_size(sizes: Mapping[str, int], alias: str) -> int:
    for device, size in sizes.items():
        if alias in device.split("/"):
            return size
    raise Error(f"QEMU does not have its disk {alias}. Try again")


def _fork_xml(
    parent: Element, sizes: Mapping[str, int], id: uuid.UUID, folder: str, network: Network
) -> tuple[Element, dict[str, int]]:
    """Also returns the sizes of the files that it needs."""
    root, needed = clone(parent), {}
    _set_identity(root, id)
    _drop_huge_pages(root)
    for index, disk in enumerate(writable_disks(root)):
        path = f"{folder}/disk{index}"
        needed[path] = _disk_size(sizes, attribute(disk, "alias", "name"))
        _set_disk(disk, path, needed[path])
    for nvram in root.iterfind("os/nvram"):
        nvram.clear()
        nvram.text = f"{folder}/nvram"
        needed[nvram.text] = _disk_size(sizes, "system.flash1")
    for nic in root.iterfind("devices/interface"):
        _set_nic(nic, network)
    for backend in root.iterfind("devices/tpm/backend"):
        _set_tpm(backend)
    _set_ports(root)
    pairs = fork_properties(find_option(root, "-object", "speculation") or (), isolate=not network)
    set_option(root, "-object", "speculation", format_option("speculation", pairs))
    command_line = child(root, f"{{{QEMU}}}commandline")
    for old in command_line.findall(f"{{{QEMU}}}env[@name='TMPDIR']"):
        remove(old)
    etree.SubElement(command_line, f"{{{QEMU}}}env", name="TMPDIR", value=folder)
    return root, needed


class _Domain:
    def __init__(self, connection: libvirt.virConnect, name: str, folder: str) -> None:
        self.name = name
        self._connection = connection
        self._folder = folder

    def connect(self) -> LibvirtMonitor:
        return LibvirtMonitor(self.name, self._connection.getURI(), _TIMEOUT)

    def end(self) -> None:
        with suppress(libvirt.libvirtError):
            self._connection.lookupByName(self.name).destroy()
        with suppress(Error):
            _remove_files(self._connection, self.name, self._folder)


def _remove_files(connection: libvirt.virConnect, name: str, folder: str | None) -> bool:
    """False if there were none."""
    if folder:
        files.remove_tree(connection, folder)
    # libvirt would keep the log of every fork that there ever was.
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    logs = f"{cache}/libvirt/qemu/log" if is_session(connection) else _SYSTEM_LOGS
    with suppress(Error):
        if files.stat_file(connection, log := f"{logs}/{name}.log"):
            files.remove_file(connection, log)
            return True
    return bool(folder)


def _place(connection: libvirt.virConnect, parent: Element) -> str:
    """Where the folders of its forks are."""
    journal = journal_files.journal_path(connection, parent)
    journal = journal or journal_files.default_journal(connection, parent)
    return posixpath.dirname(fork_folder(parent) or journal_files.own_folder(journal) or journal)


def domain_starter(monitor: LibvirtMonitor, network: Network) -> Callable[[], Shell]:
    connection = monitor.connection
    start = monitor.execute("query-speculation-start", None)
    sizes = {disk["device"]: disk["size"] for disk in start["disks"]}
    with explained("libvirt does not describe it"):
        parent = parse(monitor.domain.XMLDesc(libvirt.VIR_DOMAIN_XML_SECURE))
        owner = files.qemu_owner(connection, parent)
        place = _place(connection, parent)
    if isinstance(network, str):
        _check_network(connection, parent, network)
    only_one = threading.Lock()

    def start_one() -> Shell:
        if isinstance(network, str) and not only_one.acquire(blocking=False):
            raise Error(f"forks have the same addresses, so only one can join '{network}'")
        id = uuid.uuid4()
        folder = posixpath.join(place, f"libvirt-{id}{FORK_FOLDER_SUFFIX}")
        root, needed = _fork_xml(parent, sizes, id, folder, network)
        domain = _Domain(connection, root.findtext("name", ""), folder)
        try:
            files.create_folder(connection, folder, owner)
            files.create_sparse_files(connection, folder, needed, owner)
            with explained("libvirt does not start the fork"):
                connection.createXML(serialize(root), libvirt.VIR_DOMAIN_START_PAUSED)
        except BaseException:
            domain.end()
            raise
        return domain

    return start_one


def _left_folder(connection: libvirt.virConnect, id: str) -> str | None:
    """Of a fork that has ended with no hook to see it, as in a crash of the host."""
    places = {journal_files.usual_folder(connection)}
    for domain in connection.listAllDomains():
        with suppress(libvirt.libvirtError, Error):
            places.add(_place(connection, parse(domain.XMLDesc())))
    pattern = re.compile(rf"libvirt-{id}[0-9a-f-]{{28}}{re.escape(FORK_FOLDER_SUFFIX)}")
    for place in places:
        with suppress(Error):
            for path in files.list_folder(connection, place):
                if pattern.fullmatch(posixpath.basename(path)):
                    return path
    return None


def remove_domain(name: str, uri: str | None) -> bool:
    """End the fork, or clear up after it. False if it is none."""
    with open_host_of(name, uri) as connection:
        return _remove(connection, name)


def _remove(connection: libvirt.virConnect, name: str) -> bool:
    if domain := find_domain(connection, name):
        if not (folder := fork_folder(parse(domain.XMLDesc()))):
            return False
        name = domain.name()
        if domain.isPersistent():
            domain.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM)
        try:
            domain.destroy()
        except libvirt.libvirtError:
            if find_domain(connection, name):
                raise
    elif found := _FORK_NAME.search(name):
        folder = _left_folder(connection, found[1])
    else:
        return False
    if not _remove_files(connection, name, folder):
        raise Error(f"{name}: there is no such fork. It may have been removed already.")
    return True
