# SPDX-License-Identifier: GPL-2.0-or-later
"""The part of `specvm doctor` that asks libvirt."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import libvirt

from specvm.doctor.finding import Finding
from specvm.domains import hooks
from specvm.domains.access import closed_to_qemu
from specvm.errors import Error
from specvm.protection.survey import coverage_of
from specvm.virt.connection import disconnect, open_connection, reason
from specvm.virt.document import Element, parse
from specvm.virt.settings import read_settings

_OLDEST = 9_000_000


def examine_libvirt(uri: str | None, emulator: Path | None) -> Iterator[Finding]:
    try:
        connection = open_connection(uri)
    except Error as error:
        problem = str(error).rpartition(". ")[0]
        fix = "Start libvirtd, or check the URI. VMs on a bare QMP socket need neither."
        yield Finding("libvirt", "error" if uri else "warning", problem, fix)
        return
    try:
        yield _version(connection)
        # Another machine has its own emulator, which its domains name.
        if emulator and not urlsplit(connection.getURI()).hostname:
            yield _probe(connection, "sandbox", parse("<domain/>"), str(emulator))
        if connection.getType() == "QEMU" and hooks.are_missing(connection):
            problem = "libvirt lacks specvm's hooks, so a crash is recovered only at the next start"
            yield Finding("recovery", "warning", problem, "Run 'specvm enable' as root.")
        yield from _domains(connection)
        yield from _protection(connection)
    except libvirt.libvirtError as error:
        yield Finding("libvirt", "error", reason(error), "See libvirtd's log.")
    finally:
        disconnect(connection)


def _version(connection: libvirt.virConnect) -> Finding:
    number = connection.getLibVersion()
    found = f"{number // 1_000_000}.{number // 1000 % 1000} at {connection.getURI()}"
    if connection.getType() != "QEMU":
        return Finding("libvirt", "error", f"{found} does not run QEMU", "Use -c qemu:///system.")
    if number < _OLDEST:
        return Finding("libvirt", "warning", f"{found} is untested", "Upgrade to 9.0 or later.")
    return Finding("libvirt", "ok", found)


def _probe(connection: libvirt.virConnect, check: str, root: Element, emulator: str) -> Finding:
    try:
        connection.getDomainCapabilities(emulator, "x86_64", None, "qemu")
        closed = closed_to_qemu(connection, root, emulator)
    except libvirt.libvirtError as error:
        cause = reason(error)
    except Error as error:
        cause = str(error).partition(". ")[0]
    else:
        if closed is None:
            return Finding(check, "ok", f"libvirt can run {emulator}")
        cause = f"{closed} is closed to QEMU's user"
    fix = "Install specvm on that host, with its package or 'sudo make install'."
    return Finding(check, "error", f"libvirt cannot run {emulator}: {cause}", fix)


def _domains(connection: libvirt.virConnect) -> Iterator[Finding]:
    count = 0
    for domain in sorted(connection.listAllDomains(), key=lambda each: str(each.name())):
        name = domain.name()
        try:
            root = parse(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE))
            if read_settings(root) is None:
                continue
        except Error as error:
            problem, _, fix = str(error).rpartition(". ")
            yield Finding("domains", "error", f"{name}: {problem}", fix)
            continue
        count += 1
        probed = _probe(connection, "domains", root, root.findtext("devices/emulator") or "")
        if probed.level != "ok":
            yield Finding("domains", "error", f"{name}: {probed.message}", probed.fix)
        with suppress(Error):
            if domain.isActive() and read_settings(parse(domain.XMLDesc())) is None:
                problem = f"{name} is enabled, but still runs in the system's QEMU"
                yield Finding("domains", "warning", problem, "Shut it down and start it.")
    yield Finding("domains", "ok", f"{count} speculative")


def _protection(connection: libvirt.virConnect) -> Iterator[Finding]:
    states: Counter[str] = Counter()
    for domain in sorted(connection.listAllDomains(), key=lambda each: str(each.name())):
        try:
            found = coverage_of(domain)
        except Error as error:
            yield Finding("protection", "error", str(error).rstrip("."), "See libvirtd's log.")
            continue
        if found and found.state == "exposed":
            # A sync ends by itself, and a domain may have been shut down on purpose.
            is_mild = found.reason in ("syncing", "shut-off")
            problem = f"{domain.name()} is {found}"
            yield Finding("protection", "warning" if is_mild else "error", problem, found.advice)
        elif found:
            states[found.state] += 1
    if states:
        yield Finding("protection", "ok", ", ".join(f"{n} {state}" for state, n in states.items()))
