# SPDX-License-Identifier: GPL-2.0-or-later
"""A standby's CD drives follow its primary's.

The standby's QEMU may open only what its own libvirt gives it, so this is not in the stream.
Until it is done, a takeover leaves the drive empty.
"""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import closing

import libvirt

from specvm.errors import Error
from specvm.protection import read_only, volumes
from specvm.protection.peer import Peer, Side, open_peer
from specvm.protection.record import Record, read_record, update_record
from specvm.replication.session import LINKED, query
from specvm.virt.connection import explained
from specvm.virt.document import Element, attribute, clone, parse, remove, serialize
from specvm.virt.files import qemu_owner
from specvm.virt.monitor import LibvirtMonitor

_log = logging.getLogger("specvm")

# libvirt changes its XML only after the tray has closed.
_SETTLING_TIME = 0.2
_RETRY_INTERVAL = 10.0


def _drives(root: Element) -> dict[str, Element]:
    return {volumes.target_of(each): each for each in root.findall("devices/disk[@device='cdrom']")}


def _source(drive: Element) -> Mapping[object, object]:
    return {k: v for each in drive.findall("source") for k, v in each.items() if k != "index"}


def follow_media(primary: LibvirtMonitor, peer: Peer) -> None:
    """`peer` is its running standby."""
    if peer.domain is None:
        return
    ours, theirs = parse(primary.domain.XMLDesc()), parse(peer.domain.XMLDesc())
    files = {each.element: each for each in read_only.references(primary.connection, ours)}
    there = [each.path for each in read_only.references(peer.connection, theirs)]
    for target, drive in _drives(ours).items():
        if (other := _drives(theirs).get(target)) is None:
            continue
        if file := files.get(drive):
            file.point_to(_provide(primary, peer, theirs, file.path, there))
        if _source(drive) != _source(other):
            with explained(f"{peer.name}: cannot change the medium in {target}"):
                _insert(peer.domain, drive)


def note_ejected(domain: LibvirtMonitor) -> None:
    """Tell libvirt of the media that a takeover has ejected."""
    drives = _drives(parse(domain.domain.XMLDesc())).values()
    if full := [drive for drive in drives if _source(drive)]:
        blocks = domain.execute("query-block", None)
        empty = {each.get("qdev") for each in blocks if "inserted" not in each}
        for drive in full:
            if attribute(drive, "alias", "name") in empty:
                for source in drive.findall("source"):
                    remove(source)
                _insert(domain.domain, drive)


def _provide(primary: LibvirtMonitor, peer: Peer, root: Element, path: str, had: list[str]) -> str:
    owner = qemu_owner(peer.connection, root)
    copy, is_new = read_only.provide(primary.connection, peer.connection, path, had, owner, None)
    if is_new and peer.domain is not None and (record := read_record(peer.domain)):
        update_record(peer.domain, own_files=(*record.own_files, copy))
    return copy


def _insert(domain: libvirt.virDomain, model: Element) -> None:
    drive = clone(model)
    for each in [*drive.findall("backingStore"), *drive.findall("source/seclabel")]:
        remove(each)
    for source in drive.findall("source"):
        source.attrib.pop("index", "")
    flags = libvirt.VIR_DOMAIN_AFFECT_LIVE | libvirt.VIR_DOMAIN_DEVICE_MODIFY_FORCE
    domain.updateDeviceFlags(serialize(drive), flags)


class MediaFollower:
    """For a supervisor, which must not wait for the other host."""

    def __init__(self, domain: LibvirtMonitor) -> None:
        with explained(domain.name):
            self._names = (domain.domain.UUIDString(), domain.connection.getURI(), domain.name)
        self._thread: threading.Thread | None = None
        self._is_due = threading.Event()
        self._lock = threading.Lock()

    def note_change(self) -> None:
        with self._lock:
            self._is_due.set()
            if not self._thread:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        said = ""
        while self._has_work():
            time.sleep(_SETTLING_TIME)
            try:
                self._follow()
            except Error as error:
                if str(error) != said:
                    _log.warning("%s Until then, a takeover leaves its CD drive empty.", error)
                said = str(error)
                self._is_due.wait(_RETRY_INTERVAL)
                self._is_due.set()

    def _has_work(self) -> bool:
        with self._lock:
            if not self._is_due.is_set():
                self._thread = None
            self._is_due.clear()
            return self._thread is not None

    def _follow(self) -> None:
        try:
            side = Side(*self._names)
        except Error:
            return  # the next protect copies the XML
        with closing(side) as primary, explained(primary.name):
            now = query(primary)
            if now.state not in LINKED or not _drives(parse(primary.domain.XMLDesc())):
                return
            with open_peer(primary, (read_record(primary.domain) or Record()).peer) as peer:
                theirs = peer.replication()
                if theirs and (theirs.state, theirs.session) == ("standby", now.session):
                    follow_media(primary, peer)
