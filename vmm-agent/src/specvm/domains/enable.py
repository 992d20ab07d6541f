# SPDX-License-Identifier: GPL-2.0-or-later
"""Turning a domain into a speculative one, and back. verbs.py has the public functions."""

import os
import posixpath
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import libvirt

from specvm.domains import check, device_acl, drain, drivers, edit, hooks, journal_files, undo
from specvm.domains.access import closed_to_qemu, is_read_only_to_qemu
from specvm.domains.support import problems
from specvm.domains.types import Change, Finding, Options
from specvm.errors import DomainError, Error
from specvm.locations import find_command, find_qemu
from specvm.ownership import only_root_can_change
from specvm.virt.connection import explained
from specvm.virt.document import (
    LEDGER,
    PROTECTION,
    Element,
    attribute,
    child,
    clone,
    definition,
    fork_folder,
    parse,
    serialize,
    write_metadata,
)
from specvm.virt.files import is_local
from specvm.virt.settings import TRUE, Settings, read_settings, runs_speculatively, write_settings


def enable(domain: libvirt.virDomain, options: Options, dry_run: bool) -> Change:
    before = _require_definition(domain)
    after, done = _speculative(domain, before, options)
    _check_journal(domain, before, after, options)
    diff = edit.difference(before, after)
    settings = read_settings(after) or Settings()
    for each in check.unflaggable_images(domain, after) if settings.xsync else ():
        done.append(f"Note: {each.device} {each.reason}. {each.fix}.")
    folder = posixpath.dirname(settings.journal or "")
    if journal_files.is_named(after) and is_read_only_to_qemu(domain.connect(), after, folder):
        done.append(
            f"Note: QEMU's user cannot make files in '{folder}', so there will be no restore "
            "points, undo or forks. Name a journal in a folder of that user's."
        )
    uses_module = settings.uses_module
    if uses_module:
        device_acl.allow_device(domain.connect(), domain.name(), dry_run=True)
    if not dry_run:
        _apply(domain, before, after, bool(diff))
        done += _provide_hooks(domain.connect())
    if uses_module:
        done += device_acl.allow_device(domain.connect(), domain.name(), dry_run)
    needs_restart = bool(diff and domain.hasManagedSaveImage())
    if domain.isActive():
        needs_restart = bool(diff) or read_settings(parse(domain.XMLDesc())) != read_settings(after)
    return Change(domain.name(), bool(diff), tuple(done), diff, needs_restart)


def findings(domain: libvirt.virDomain) -> list[Finding]:
    """Those of check.py, and whatever else `enable` would stop at."""
    found = check.check_domain(domain)
    if any(each.blocking and not each.automatic for each in found) or _runs_as_it_is(domain):
        return found
    try:
        enable(domain, Options(), dry_run=True)
    except Error as error:
        reason, _, fix = str(error).removeprefix(f"{domain.name()}: ").rstrip(".").partition(". ")
        found.append(Finding("enable", f"would fail: {reason}", fix or "Mend that", True, False))
    return found


def _runs_as_it_is(domain: libvirt.virDomain) -> bool:
    """A transient domain has no next start."""
    return not domain.isPersistent() and runs_speculatively(domain)


def disable(domain: libvirt.virDomain, forget: bool, dry_run: bool) -> Change:
    connection, before = domain.connect(), _require_definition(domain)
    is_enabled = read_settings(before) is not None
    after = edit.plain(before, _system_emulator(connection, before)) if is_enabled else before
    if is_enabled and not dry_run:
        if not domain.isActive():
            _refuse(domain, check.missing_journal(domain, before))
        drain.require_unprotected(domain, before)
        way_out = "Save their disks with 'specvm export' if you need them, then give --forget"
        _drain(domain, before, None if forget else way_out)
        _define(domain, after)
        journal_files.remove_markers(connection, before)
        journal_files.remove_journal(connection, before)
    # It would count as exposed for good, since `unprotect` needs specvm's QEMU.
    for namespace in (PROTECTION, LEDGER):
        if not dry_run and before.find(f"metadata/{{{namespace}}}*") is not None:
            write_metadata(domain, "", namespace, None)
    # A QEMU that is saved comes back on its old command line, and looks for the folder.
    runs_on = runs_speculatively(domain)
    if not (dry_run or runs_on or domain.hasManagedSaveImage()):
        journal_files.remove_folder(connection, before)
    return Change(domain.name(), is_enabled, (), edit.difference(before, after), runs_on)


def _require_definition(domain: libvirt.virDomain) -> Element:
    if fork_folder(parse(domain.XMLDesc())):
        raise DomainError(
            f"{domain.name()}: a fork keeps the options that it began with. Change its parent's, "
            "or remove it with 'specvm stop'."
        )
    if not domain.isPersistent():
        raise DomainError(f"{domain.name()}: the domain is transient. Use 'virsh define' first.")
    return definition(domain)


def _speculative(
    domain: libvirt.virDomain, before: Element, options: Options
) -> tuple[Element, list[str]]:
    """The new XML, and in words what differs."""
    root, old = clone(before), read_settings(before)
    settings = _chosen_settings(old or Settings(), options)
    if settings.uses_module and settings.others.get("mem-merge") in TRUE:
        raise DomainError(
            f"{domain.name()}: KSM cannot merge the module's RAM. "
            "Give --ram-backend portable, or --no-mem-merge."
        )
    found = problems(root, settings)
    if refused := [each for each in found if each.mend is None]:
        listed = " ".join(f"{each.device} {each.reason}. {each.fix}." for each in refused)
        raise DomainError(f"{domain.name()}: {listed}")
    done = []
    for problem in found:
        assert problem.mend
        problem.mend()
        done.append(problem.outcome or f"Fixed: {problem.device} {problem.reason}. {problem.fix}.")

    if options.emulator or old is None:
        emulator = options.emulator or str(find_qemu())
        child(child(root, "devices"), "emulator").text = emulator
    _check_emulator(domain, root)

    agent, added = edit.allow_guest_agent(root)
    if added:
        done.append("Added a channel for qemu-guest-agent, which 'specvm try' uses.")
    # A choice against the device must outlast the next call.
    hints = options.hints if options.hints is not None or old is not None else True
    if hints is None and options.predictions:
        hints = True
    if hints is not None and edit.set_hint_device(root, hints):
        done.append(f"{'Added' if hints else 'Removed'} the hint device.")
    if options.predictions is not None and edit.set_predictions(root, options.predictions):
        done.append(f"The guest may {'now' if options.predictions else 'not'} ask for predictions.")
    if edit.has_predictions(root) and not settings.rollback:
        raise DomainError(
            f"{domain.name()}: a wrong prediction needs a rollback. "
            "Give --rollback, or --no-predictions."
        )

    allow = settings.allow if options.allow is None else _channel_ids(root, options.allow)
    settings = replace(settings, allow=tuple(dict.fromkeys([agent, *allow])))
    if not options.journal and (not settings.journal or journal_files.is_inherited(root)):
        settings = replace(settings, journal=journal_files.default_journal(domain.connect(), root))
    if old is None or old.journal != settings.journal:
        done.append(f"The journal is {settings.journal}.")
    write_settings(root, settings)
    return root, done


def _check_journal(
    domain: libvirt.virDomain, before: Element, after: Element, options: Options
) -> None:
    """Only --journal chooses or creates the journal of a disk that cannot have a marker."""
    connection = domain.connect()
    if not options.journal:
        _refuse(domain, check.named_journal_problem(domain, after))
        _refuse(domain, check.missing_journal(domain, before))
    elif other := journal_files.other_user(connection, after):
        raise DomainError(
            f"{domain.name()}: '{options.journal}' is the journal of {other}. Name another."
        )
    elif not journal_files.is_named(after) and journal_files.unmarkable_disk(connection, after):
        raise DomainError(
            f"{domain.name()}: '{options.journal}' is a name that specvm makes up, and removes "
            "at 'disable'. Choose one of your own."
        )


def _refuse(domain: libvirt.virDomain, found: Finding | None) -> None:
    if found:
        raise DomainError(f"{domain.name()}: {found.device} {found.reason}. {found.fix}.")


def _provide_hooks(connection: libvirt.virConnect) -> list[str]:
    """The package and `make install` have done so, unless they have staged the files."""
    if not hooks.are_missing(connection):
        return []
    # From now on, root runs these unasked.
    code = (find_command()[0], sys.executable, __file__)
    if os.geteuid() or not all(only_root_can_change(Path(each)) for each in code):
        return ["A crash is recovered only at its next start. Run 'sudo make install'."]
    hooks.install()
    return [f"Added {hooks.QEMU_HOOK} and {hooks.DAEMON_HOOK}, which recover after a crash."]


def _chosen_settings(old: Settings, options: Options) -> Settings:
    def ports(chosen: Iterable[int] | None, kept: tuple[str, ...]) -> tuple[str, ...]:
        return kept if chosen is None else tuple(map(str, sorted(set(chosen))))

    others = {
        "journal-size": options.journal_size,
        "held-limit": options.held_limit,
        "layer-limit": options.layer_limit,
        "history-limit": options.history_limit,
        "ram-backend": options.ram_backend,
        "mem-merge": {True: "on", False: "off", None: None}[options.mem_merge],
    }
    return Settings(
        journal=posixpath.normpath(options.journal) if options.journal else old.journal,
        xsync=old.xsync if options.xsync is None else options.xsync,
        rollback=old.rollback if options.rollback is None else options.rollback,
        allow=old.allow,
        early_replica=ports(options.early_replica, old.early_replica),
        early_explicit=ports(options.early_explicit, old.early_explicit),
        others={**old.others, **{key: str(value) for key, value in others.items() if value}},
    )


def _channel_ids(root: Element, names: Iterable[str]) -> tuple[str, ...]:
    ids = edit.channel_ids(root)
    for name in names:
        if name not in ids:
            aliases = [each for each, id in ids.items() if each != id or id == "display"]
            raise DomainError(
                f"{root.findtext('name')}: it has no channel '{name}' to allow. "
                f"Choose among {', '.join(aliases)}."
            )
    return tuple(ids[name] for name in names)


def _check_emulator(domain: libvirt.virDomain, root: Element) -> None:
    """libvirt would define the domain, and find out only at its start."""
    emulator = root.findtext("devices/emulator", "")
    arch, machine = (attribute(root, "os/type", key) for key in ("arch", "machine"))
    with explained(
        f"{domain.name()}: libvirt cannot use the emulator '{emulator}'",
        "It must be on the domain's host, where QEMU's user can run it. Install specvm there, "
        "or name another with --emulator.",
    ):
        abilities = domain.connect().getDomainCapabilities(
            emulator, arch, machine, root.get("type")
        )
    models = [each.text for each in parse(abilities).iterfind("cpu/mode[@name='custom']/model")]
    model = root.findtext("cpu[@mode='custom']/model[@fallback='forbid']")
    if model and models and model not in models:
        raise DomainError(
            f"{domain.name()}: '{emulator}' lacks the CPU model '{model}'. Choose one of "
            "'virsh domcapabilities --emulatorbin', or mode='host-model'."
        )
    if is_local(domain.connect()):
        for protocol, names in drivers.missing_libraries(root, Path(emulator)).items():
            raise DomainError(
                f"{domain.name()}: its {protocol} disks need {' and '.join(names)}. Install that "
                "library, which specvm's package recommends."
            )
    if closed := closed_to_qemu(domain.connect(), root, emulator):
        raise DomainError(
            f"{domain.name()}: '{closed}' keeps QEMU's user from running '{emulator}'. Install "
            "specvm with 'sudo make install', or name another emulator with --emulator."
        )


def _system_emulator(connection: libvirt.virConnect, root: Element) -> str | None:
    host = parse(connection.getCapabilities())
    for arch in host.iterfind("guest/arch"):
        if arch.get("name") == attribute(root, "os/type", "arch"):
            return arch.findtext("emulator")
    return None


def _apply(domain: libvirt.virDomain, before: Element, after: Element, changed: bool) -> None:
    connection = domain.connect()
    was_enabled = read_settings(before) is not None
    moved = was_enabled and (
        journal_files.journal_path(connection, before)
        != journal_files.journal_path(connection, after)
    )
    if was_enabled and changed:
        drain.require_unprotected(domain, before)
    if moved and runs_speculatively(domain):
        raise DomainError(f"{domain.name()}: its journal is in use. Shut it down first.")
    # The operator may have moved the file too, and then the next start recovers it.
    if moved and not journal_files.is_missing(connection, before):
        way_out = (
            "Move the journal there first, with the files whose names begin with its name; or "
            "start the domain and run 'specvm forget --all'"
        )
        _drain(domain, before, way_out)
    elif moved:
        _require_no_saved_state(domain)

    created = journal_files.prepare(connection, after)
    if not changed:
        return
    original = edit.plain(before, _system_emulator(connection, before)) if was_enabled else before
    undo.write_record(after, original)
    try:
        _define(domain, after)
    except BaseException:
        journal_files.discard(connection, created)
        raise
    # Only now are the addresses and controllers known that libvirt has added.
    after = definition(domain)
    undo.write_record(after, original)
    _define(domain, after)
    if moved:
        journal_files.remove_journal(connection, before)
        journal_files.remove_folder(connection, before)


def _require_no_saved_state(domain: libvirt.virDomain) -> None:
    if domain.hasManagedSaveImage():
        raise DomainError(
            f"{domain.name()}: it has a managed save image, which needs the journal. "
            "Use 'virsh start' first, or 'virsh managedsave-remove'."
        )


def _drain(domain: libvirt.virDomain, root: Element, way_out: str | None) -> None:
    _require_no_saved_state(domain)
    if runs_speculatively(domain):
        drain.drain_running(domain, root, way_out)
    elif not domain.isActive():
        drain.recover_stopped(domain, root, way_out)


def _define(domain: libvirt.virDomain, root: Element) -> None:
    with explained(f"{domain.name()}: libvirt refuses the new XML", "See it with --dry-run."):
        domain.connect().defineXML(serialize(root))
