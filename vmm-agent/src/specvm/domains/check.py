# SPDX-License-Identifier: GPL-2.0-or-later
"""What stands between a domain and speculation."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import libvirt

from specvm.domains import drain, journal_files
from specvm.domains.support import problems, unjudged_devices
from specvm.domains.types import Finding
from specvm.errors import DomainError
from specvm.virt import files
from specvm.virt.document import Element, attribute, definition, parse
from specvm.virt.settings import Settings, read_settings

_LARGEST_XML = 10 << 20  # as libvirt's


def check_domain(domain: libvirt.virDomain) -> list[Finding]:
    root = definition(domain)
    return [*_check_xml(root), *_check_files(domain, root), *unflaggable_images(domain, root)]


def check_file(path: Path) -> list[Finding]:
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_XML + 1)
    except OSError as error:
        raise DomainError(f"{path}: {error.strerror}. Name a domain, or its XML file.") from None
    if len(text) > _LARGEST_XML:
        raise DomainError(f"{path} is larger than 10 MiB. Name a domain, or its XML file.")
    root = parse(text, str(path))
    if root.tag != "domain":
        raise DomainError(f"{path} holds no <domain>. Use what 'virsh dumpxml' prints.")
    return _check_xml(root)


def _check_xml(root: Element) -> list[Finding]:
    settings = read_settings(root) or Settings()
    found = [
        Finding(each.device, each.reason, each.fix, not each.minor, each.mend is not None)
        for each in problems(root, settings)
    ]
    for kind in unjudged_devices(root):
        reason = "is in <qemu:commandline>, where only QEMU can judge it"
        found.append(Finding(f"device '{kind}'", reason, "Try a start", False, False))
    return found


def named_journal_problem(domain: libvirt.virDomain, root: Element) -> Finding | None:
    """For a disk that would not notice another journal, or a new one."""
    disk = journal_files.unmarkable_disk(domain.connect(), root)
    if disk is None:
        return None
    if not journal_files.is_named(root):
        return unnamed_journal(disk)
    return missing_journal(domain, root)


def unnamed_journal(disk: str) -> Finding:
    reason = "is a block device or on the network, and with xsync is not whole without the journal"
    fix = "Name one with 'specvm enable --journal PATH', where every host of the domain finds it"
    return Finding(f"disk {disk}", reason, fix, True, False)


def missing_journal(domain: libvirt.virDomain, root: Element) -> Finding | None:
    connection = domain.connect()
    disk = journal_files.unmarkable_disk(connection, root)
    if disk is None or not journal_files.is_missing(connection, root):
        return None
    journal = journal_files.journal_path(connection, root)
    reason = f"is missing, and may hold writes that disk {disk} lacks"
    fix = "Mount or restore it; or give them up with 'specvm enable --journal PATH'"
    return Finding(f"journal '{journal}'", reason, fix, True, False)


def unflaggable_images(domain: libvirt.virDomain, root: Element) -> list[Finding]:
    connection, found = domain.connect(), []
    reason = (
        "is qcow2 of compat=0.10, which stock tools cannot be made to refuse while it lacks writes"
    )
    # A domain may be enabled before its storage is there.
    with suppress(DomainError, libvirt.libvirtError):
        for disk, path in journal_files.qcow2_files(connection, root):
            if (status := files.stat_file(connection, path)) and status.is_old_qcow2:
                name = f"disk {attribute(disk, 'target', 'dev')}"
                fix = f"With the domain off, run 'qemu-img amend -o compat=1.1' on '{path}'"
                found.append(Finding(name, reason, fix, False, False))
    return found


def _check_files(domain: libvirt.virDomain, root: Element) -> Iterator[Finding]:
    connection = domain.connect()
    if found := named_journal_problem(domain, root):
        yield found
        return
    journal = journal_files.journal_path(connection, root)
    if journal is None:
        return
    name = f"journal '{journal}'"
    if journal_files.is_inherited(root):
        yield Finding(name, "is another domain's", "Give this one its own", True, True)
        return
    other = journal_files.other_user(connection, root) if journal_files.is_named(root) else None
    if other:
        fix = "Give the copy its own with 'specvm enable --journal PATH'"
        yield Finding(name, f"is also that of {other}", fix, False, False)
    folder = journal_files.own_folder(journal)
    if folder and files.stat_file(connection, folder) is None:
        yield Finding(name, "has lost its folder", "Create that", True, True)
    if not domain.isActive() and (
        drain.is_marked(connection, root) or (not other and drain.is_undrained(connection, root))
    ):
        reason = "is undrained after a crash, so the images are not whole"
        fix = "Start the domain, paused if you like"
        yield Finding(name, reason, fix, False, False)
    for marker in journal_files.markers(connection, root):
        if files.stat_file(connection, marker) is None:
            reason = "is missing, and QEMU may not be able to create it"
            yield Finding(f"marker '{marker}'", reason, "Create it, empty", False, True)
