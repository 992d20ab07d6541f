# SPDX-License-Identifier: GPL-2.0-or-later
"""Making a domain's images whole, so that they can do without its journal."""

from contextlib import closing, suppress
from dataclasses import replace

import libvirt

from specvm.domains import hooks, journal_files
from specvm.errors import CommandError, DomainError
from specvm.journal import state as journal_state
from specvm.locations import HISTORY_SUFFIXES, REPLICA_SUFFIX
from specvm.qemu import jobs
from specvm.virt import files
from specvm.virt.connection import explained, find_domain
from specvm.virt.document import Element, child, clone, definition, remove, serialize
from specvm.virt.monitor import LibvirtMonitor
from specvm.virt.settings import read_settings, runs_speculatively, set_option, write_settings

# Writing back a full journal can take a while on slow storage.
_TIMEOUT = 3600
_MOST_NAMES = 5

_NEEDED_DEVICES = ("emulator", "disk", "controller", "lease", "tpm")


def drain_running(domain: libvirt.virDomain, root: Element, way_out: str | None) -> None:
    """Its QEMU does without the journal and the restore points from now on.

    With a `way_out` for the error to name, it refuses if a point was kept by name.
    """
    has_points = _has_points(domain.connect(), root)
    with closing(LibvirtMonitor(domain.name(), domain.connect().getURI(), _TIMEOUT)) as monitor:
        if has_points and way_out:
            _require_no_named_points(monitor, way_out)
        monitor.execute("speculation-disable", None)
        if has_points:
            jobs.run(monitor, "forget", {"all": True})


def _has_points(connection: libvirt.virConnect, root: Element) -> bool:
    journal = journal_files.journal_path(connection, root)
    if not journal or journal_files.is_inherited(root):
        return False
    return journal_files.stat_beside(connection, journal, HISTORY_SUFFIXES[0]) is not None


def _require_no_named_points(monitor: LibvirtMonitor, way_out: str) -> None:
    try:
        points = monitor.execute("query-speculation-history", None)["points"]
    except CommandError as error:
        raise DomainError(f"{str(error).rstrip('.')}. Or: {way_out}.") from error
    names = [repr(p["name"]) for p in points if p["kind"] == "keep" and "problem" not in p]
    if names:
        listed = ", ".join(names[:_MOST_NAMES]) + (" and more" if names[_MOST_NAMES:] else "")
        raise DomainError(
            f"{monitor.name}: that would remove its restore points: {listed}. {way_out}."
        )


def recover_stopped(domain: libvirt.virDomain, root: Element, way_out: str | None) -> None:
    """Replay what a crash may have left in the journal.

    The domain's own QEMU does that as it starts, on its host and with its secrets and
    labels. It is started paused and with its disks and TPM alone, so the guest never runs.
    """
    connection = domain.connect()
    # A clone's disks would spoil the restore points beside its original's journal.
    is_needed = is_undrained if journal_files.is_inherited(root) else _was_used
    if not is_marked(connection, root) and not is_needed(connection, root):
        return
    flags = libvirt.VIR_DOMAIN_START_PAUSED | libvirt.VIR_DOMAIN_START_AUTODESTROY
    with explained(f"{domain.name()}: cannot recover the journal", "Nothing was changed."):
        helper = connection.createXML(serialize(_with_disks_alone(root)), flags)
    try:
        drain_running(helper, root, way_out)
    finally:
        with suppress(libvirt.libvirtError):
            helper.destroy()


def require_unprotected(domain: libvirt.virDomain, root: Element) -> None:
    """The record beside the journal is what keeps a replaced primary from starting."""
    connection = domain.connect()
    journal = journal_files.journal_path(connection, root)
    if not journal or journal_files.is_inherited(root):
        return
    record = journal_files.stat_beside(connection, journal, REPLICA_SUFFIX)
    if record is not None and record.size:
        raise DomainError(
            f"{domain.name()}: it is or was one side of a replicated pair, as "
            f"'{journal}.replica' says. Run 'specvm unprotect' first."
        )


def is_marked(connection: libvirt.virConnect, root: Element) -> bool:
    """Whether an image says that it is not whole without a journal."""
    found = (files.stat_file(connection, path) for path in journal_files.markers(connection, root))
    return any(status is not None and status.size for status in found)


def is_undrained(connection: libvirt.virConnect, root: Element) -> bool:
    """Whether the journal says so itself. Not every disk has a marker."""
    journal = journal_files.journal_path(connection, root)
    if not journal or not _was_used(connection, root):
        return False
    start = files.read_file(connection, journal, journal_state.HEADERS_END)
    return journal_state.begins_undrained(start or b"")


def _was_used(connection: libvirt.virConnect, root: Element) -> bool:
    """Not every disk has a marker, so only QEMU can tell that such a journal is drained."""
    journal = journal_files.journal_path(connection, root)
    if not journal or _is_anothers(connection, root):
        return False
    status = journal_files.stat_beside(connection, journal)
    return status is not None and status.size > 0


def _is_anothers(connection: libvirt.virConnect, root: Element) -> bool:
    """A clone may have run on its original's journal, unless the original has that in use."""
    uuid = journal_files.inherited_from(root)
    original = find_domain(connection, uuid) if uuid else None
    if original is None:
        return False
    return runs_speculatively(original) or is_marked(connection, definition(original))


def _with_disks_alone(root: Element) -> Element:
    bare = clone(root)
    child(bare, "title").text = hooks.HELPER_TITLE
    for device in bare.findall("devices/*"):
        if device.tag not in _NEEDED_DEVICES:
            remove(device)
    for path in ("os/kernel", "os/initrd", "os/cmdline", "memoryBacking"):
        for element in bare.findall(path):
            remove(element)
    set_option(bare, "-device", "specvm-pci", None)
    if settings := read_settings(bare):
        write_settings(bare, replace(settings, allow=(), early_replica=(), early_explicit=()))
    return bare
