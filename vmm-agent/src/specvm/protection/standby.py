# SPDX-License-Identifier: GPL-2.0-or-later
"""The standby's domain: the primary's XML, with disks and a journal of its own.

It is started paused, made a standby, and only then defined. So nothing can start it
before QEMU has left the file that keeps it from running.
"""

import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import libvirt

from specvm.domains import journal_files
from specvm.errors import DomainError, Error
from specvm.locations import TPM_SUFFIX, TPM_SUFFIXES
from specvm.protection import passphrases, read_only, volumes
from specvm.protection.lock import drop_lock
from specvm.protection.peer import Peer, pair_file_path
from specvm.protection.record import Record, put_record, read_record
from specvm.virt.connection import explained, find_domain
from specvm.virt.document import Element, definition, parse, remove, serialize, writable_disks
from specvm.virt.files import disk_file, find_file, qemu_owner
from specvm.virt.monitor import LibvirtMonitor
from specvm.virt.settings import read_settings, write_settings

_AS_RUNNING = libvirt.VIR_DOMAIN_XML_SECURE | libvirt.VIR_DOMAIN_XML_MIGRATABLE


class Standby:
    """Under construction. `undo` takes back whatever has been done."""

    def __init__(self, primary: LibvirtMonitor, peer: Peer) -> None:
        self._primary = primary
        self._peer = peer
        self._running = parse(primary.domain.XMLDesc(_AS_RUNNING))
        drop_lock(self._running)
        self._defined = self._next_start()
        self._check_place()
        for root in (self._running, self._defined):
            _drop_foreign_labels(peer.connection, root)
        self._before = None if peer.domain is None else definition(peer.domain)
        self._autostart = peer.domain is not None and peer.domain.autostart()
        self.former = None if peer.domain is None else read_record(peer.domain)
        self.created: list[str] = []
        self.notes: list[str] = []
        self._secrets: list[str] = []
        self._started = self._redefined = False

    def start(self, record: Record, pool: str | None) -> None:
        self._peer.destroy()
        self._provide_disks(pool)
        self._provide_journal()
        for reference in passphrases.tpm_secrets(self._running):
            self._provide_passphrase(reference, "the TPM")
        self._provide_read_only(pool)
        own = self.former or Record(own_domain=True)
        files = tuple(dict.fromkeys([*own.own_files, *self.created]))
        for root in (self._running, self._defined):
            put_record(root, replace(record, own_domain=own.own_domain, own_files=files))
        fix = "That host needs the domain's networks and firmware. Run 'specvm doctor' there."
        with explained(f"{self._peer.name}: cannot start the standby", fix):
            self._peer.domain = self._peer.connection.createXML(
                serialize(self._running), libvirt.VIR_DOMAIN_START_PAUSED
            )
        self._started = True

    def define(self) -> None:
        domain = self._peer.connection.defineXML(serialize(self._defined))
        self._redefined = True
        ours = self._primary.domain
        domain.setAutostart(ours.isPersistent() and ours.autostart())

    def undo(self) -> None:
        connection = self._peer.connection
        if self._started:
            self._peer.destroy()
        if self._redefined and self._before is not None:
            connection.defineXML(serialize(self._before)).setAutostart(self._autostart)
        elif self._redefined and self._peer.domain is not None:
            self._peer.domain.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM)
        _remove_files(connection, self.created)
        passphrases.drop_copies(connection, self._secrets)

    def _next_start(self) -> Element:
        """Changes that wait for the primary's next start come along, unless they are to disks."""
        defined = definition(self._primary.domain)

        def images(root: Element) -> Mapping[str, object]:
            return {
                volumes.target_of(disk): {k: v for k, v in source.items() if k != "index"}
                for disk in writable_disks(root)
                for source in disk.findall("source")
            }

        if read_settings(defined) and images(defined) == images(self._running):
            return defined
        return parse(serialize(self._running))

    def _check_place(self) -> None:
        peer, name = self._peer, self._primary.domain.name()
        if peer.domain is None:
            namesake = find_domain(peer.connection, name)
            if namesake is not None and namesake.name() == name:
                raise DomainError(f"{peer.name} is another domain. Rename one of the two.")
        elif peer.is_running() and (read_record(peer.domain) is None or peer.is_free()):
            raise DomainError(
                f"{peer.name} is running. Name another host, or find out which of the two is "
                "the real one."
            )
        elif read_record(peer.domain) is None or peer.is_free():
            raise DomainError(
                f"{peer.name} is no former side of this pair, and its disks may be newer. "
                "If they are of no use, undefine it there."
            )
        elif (theirs := peer.replication()) and theirs.link == "up":
            raise DomainError(f"{peer.name} is the standby of another primary. Unprotect that.")

    def _provide_disks(self, pool_name: str | None) -> None:
        ours, connection = self._primary.domain, self._peer.connection
        for disk in writable_disks(self._running):
            target = volumes.target_of(disk)
            size = ours.blockInfo(target)[0]
            secret = self._provide_secret(disk)
            model = self._former_disk(disk, size)
            if model is None:
                image = disk_file(self._primary.connection, disk)
                name = posixpath.basename(image) if image else f"{ours.name()}-{target}"
                owner = qemu_owner(connection, self._running)
                with volumes.choose_pool(connection, pool_name, image) as pool:
                    path, model = volumes.create_volume(pool, name, disk, size, owner, secret)
                    self.created.append(path)
            for each in [disk, *writable_disks(self._defined)]:
                if volumes.target_of(each) == target:
                    volumes.move_disk(each, model)

    def _provide_secret(self, disk: Element) -> str | None:
        if (reference := passphrases.secret_of(disk)) is None:
            return None
        return self._provide_passphrase(reference, f"disk {volumes.target_of(disk)}")

    def _provide_passphrase(self, reference: Element, what: str) -> str:
        name = f"{self._primary.name}: {what}"
        secret = passphrases.provide(
            self._primary.connection, self._peer.connection, reference, name
        )
        self._secrets.append(secret)
        return secret

    def _former_disk(self, ours: Element, size: int) -> Element | None:
        if self._before is None or self._peer.domain is None:
            return None
        for disk in writable_disks(self._before):
            if volumes.target_of(disk) != volumes.target_of(ours):
                continue
            is_safe = passphrases.secret_of(ours) is None or passphrases.encrypts_writes(disk)
            # Its image may be gone.
            with suppress(libvirt.libvirtError, DomainError):
                if is_safe and volumes.can_hold(self._peer.domain, disk, ours, size):
                    return disk
            self.notes.append(
                f"At {self._peer.uri}, the former image of {volumes.target_of(disk)} does not fit, "
                f"and is no longer used: {volumes.place_of(disk)}."
            )
        return None

    def _provide_journal(self) -> None:
        connection = self._peer.connection
        former = None if self._before is None else read_settings(self._before)
        journal = former.journal if former else None
        if not journal:
            # The hosts may share the folder, and the primary's journal is not for us.
            names = volumes.numbered(journal_files.default_journal(connection, self._running))
            journal = next(each for each in names if not find_file(connection, each))
        for root in (self._running, self._defined):
            if settings := read_settings(root):
                write_settings(root, replace(settings, journal=journal))
        self.created += journal_files.prepare(connection, self._running)
        if not former:
            # QEMU and libvirt are about to make these.
            others = (pair_file_path(self._running), self._running.findtext("os/nvram"))
            self.created += [each for each in others if each and not find_file(connection, each)]
            if journal + TPM_SUFFIX in self.created:
                self.created += [journal + each for each in TPM_SUFFIXES if each != TPM_SUFFIX]

    def _provide_read_only(self, pool: str | None) -> None:
        ours, theirs = self._primary.connection, self._peer.connection
        owner = qemu_owner(theirs, self._running)
        before = () if self._before is None else read_only.references(theirs, self._before)
        former = [each.path for each in before]
        places: dict[str, str] = {}
        for root in (self._running, self._defined):
            for each in list(read_only.references(ours, root)):
                if each.path not in places:
                    try:
                        places[each.path], is_new = read_only.provide(
                            ours, theirs, each.path, former, owner, pool
                        )
                    except DomainError as error:
                        if root is self._running:
                            raise DomainError(f"{self._primary.name}: {error}") from error
                        continue  # only a later start needs it
                    self.created += [places[each.path]] * is_new
                each.point_to(places[each.path])


def remove_standby(peer: Peer) -> bool:
    """End the standby, and delete it if `protect` has made it. Returns whether it is gone."""
    if peer.domain is None:
        return True
    if peer.is_free():
        return False
    peer.destroy()
    record, pair_file = read_record(peer.domain), peer.pair_file()
    if not record or not record.own_domain or not pair_file or pair_file.role != "standby":
        return False
    # A disk that has since been detached may serve another domain.
    in_use = _files_of(peer.connection, definition(peer.domain))
    # With automatic firmware, only the running domain names its variables.
    variables = f"/{peer.domain.name()}_VARS.fd"
    paths = [path for path in record.own_files if path in in_use or path.endswith(variables)]
    secrets = passphrases.used_by(peer.connection, definition(peer.domain))
    peer.domain.undefineFlags(
        libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM
        | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
        | libvirt.VIR_DOMAIN_UNDEFINE_CHECKPOINTS_METADATA
    )
    _remove_files(peer.connection, paths)
    passphrases.drop_copies(peer.connection, secrets)
    return True


def _files_of(connection: libvirt.virConnect, root: Element) -> set[str | None]:
    journal = journal_files.journal_path(connection, root) or ""
    return {
        *(volumes.path_of(connection, disk) for disk in writable_disks(root)),
        *(each.path for each in read_only.references(connection, root)),
        *journal_files.markers(connection, root),
        journal,
        *(journal + suffix for suffix in TPM_SUFFIXES),
        journal_files.own_folder(journal),
        pair_file_path(root),
        root.findtext("os/nvram"),
    }


def _drop_foreign_labels(connection: libvirt.virConnect, root: Element) -> None:
    """libvirt refuses the label of a security driver that the host lacks, as AppArmor's on RHEL.

    The host then confines the domain in its own way. A static label stays: the operator chose it.
    """
    models = parse(connection.getCapabilities()).findall("host/secmodel/model")
    known = {None, *(each.text for each in models)}
    for path in ("seclabel[@type='dynamic']", "devices//seclabel[@labelskip]"):
        for label in root.findall(path):
            if label.get("model") not in known:
                remove(label)


def _remove_files(connection: libvirt.virConnect, paths: list[str]) -> None:
    """Each before its folder, and as many as possible. One that a domain reads stays."""
    failures = []
    for path in sorted(set(paths) - read_only.used_on(connection), reverse=True):
        try:
            volumes.remove_volume(connection, path)
        except Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
