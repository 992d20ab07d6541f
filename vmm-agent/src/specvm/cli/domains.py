# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands that change a libvirt domain's definition."""

import sys
from typing import Any

import click

from specvm.cli.common import SIZE, domain_argument, libvirt_uri, report, say
from specvm.domains import verbs
from specvm.domains.types import RAM_BACKENDS

_NONE = "none"
_PORT: Any = click.IntRange(1, 65535)

_dry_run = click.option(
    "-n", "--dry-run", is_flag=True, help="Print the change to the XML, and change nothing."
)


def _names(_context: object, _option: object, given: tuple[str, ...]) -> list[str] | None:
    """A repeatable option replaces the domain's list, if it is given at all."""
    names = [name.strip() for text in given for name in text.split(",")]
    return [name for name in names if name and name.lower() != _NONE] if given else None


def _ports(context: click.Context, option: click.Option, given: tuple[str, ...]) -> object:
    names = _names(context, option, given)
    return names and [_PORT(each, option, context) for each in names]


@click.command()
@domain_argument
@click.option(
    "--xsync/--no-xsync",
    default=None,
    help="Complete disk flushes at once, and hold output until they are durable.",
)
@click.option(
    "--rollback/--no-rollback",
    default=None,
    help="Without it there are no explicit speculations, and RAM may be a file, or locked.",
)
@click.option("--hints/--no-hints", default=None, help="Add the device for the guest tools.")
@click.option(
    "--predictions/--no-predictions",
    default=None,
    help="Let the guest ask for predictions, and so roll itself back.",
)
@click.option(
    "--allow",
    multiple=True,
    callback=_names,
    metavar="ALIAS",
    help="A channel that explicit speculations do not hold, such as serial0; or 'none'.",
)
@click.option(
    "--early-replica",
    multiple=True,
    callback=_ports,
    metavar="PORT",
    help="A guest TCP port whose hinted output need not wait for the standby; or 'none'.",
)
@click.option(
    "--early-explicit",
    multiple=True,
    callback=_ports,
    metavar="PORT",
    help="A guest TCP port whose hinted output need not wait for a commit; or 'none'.",
)
@click.option(
    "--journal",
    metavar="PATH",
    help="Required for xsync on a block device or network disk.  "
    "[default: in a folder beside the first image]",
)
@click.option(
    "--journal-size", type=SIZE, metavar="SIZE", help="[default: 1G, and it grows as needed]"
)
@click.option("--held-limit", type=SIZE, metavar="SIZE", help="Of held output.  [default: 64M]")
@click.option(
    "--layer-limit", type=SIZE, metavar="SIZE", help="Of nested checkpoints.  [default: RAM's size]"
)
@click.option(
    "--history-limit",
    type=SIZE,
    metavar="SIZE",
    help="Of the restore points.  [default: the disks' size, and twice RAM's]",
)
@click.option(
    "--mem-merge/--no-mem-merge", default=None, help="Let KSM merge its RAM with other VMs'."
)
@click.option(
    "--ram-backend",
    type=click.Choice(RAM_BACKENDS, case_sensitive=False),
    help="'module' needs specvm-cow on the host.  [default: portable]",
)
@click.option("--emulator", metavar="PATH", help="specvm-qemu on the host.  [default: as here]")
@_dry_run
def enable(domain: str, dry_run: bool, **options: Any) -> None:
    """Make a libvirt domain speculative from its next start.

    Makes the harmless fixes that 'specvm check' names. Run it again to change options;
    those that you leave out stay as they are.
    """
    change = verbs.enable(domain, uri=libvirt_uri(), dry_run=dry_run, **options)
    lines = [f"{change.domain}: {note}" for note in change.notes]
    if not change.changed:
        lines.append(f"{change.domain} is already enabled.")
    elif dry_run:
        lines = [change.diff]
    else:
        lines.append(f"{change.domain} is enabled.")
    if change.needs_restart and not dry_run:
        lines.append("That takes effect after 'virsh shutdown' and 'virsh start'.")
    report(change, "\n".join(lines))


@click.command()
@domain_argument
@click.option("--forget", is_flag=True, help="Also if that removes named restore points.")
@_dry_run
def disable(domain: str, forget: bool, dry_run: bool) -> None:
    """Give a domain its former XML.

    First drains the journal, or recovers it after a crash. A domain that runs goes on
    without speculating. Its restore points are removed.
    """
    change = verbs.disable(domain, uri=libvirt_uri(), forget=forget, dry_run=dry_run)
    if not change.changed:
        text = f"{change.domain} is not enabled."
    elif dry_run:
        text = change.diff
    else:
        text = f"{change.domain} is disabled, and its images are whole."
        if change.needs_restart:
            text += "\nIt runs on in specvm-qemu, without speculating, until it is shut down."
    report(change, text)


@click.command()
@domain_argument
def check(domain: str) -> None:
    """Name each unsupported device, with its fix.

    DOMAIN may also be the path of an XML file. Exits with 1 if it cannot speculate as it is.
    """
    findings = verbs.check(domain, uri=libvirt_uri())
    supported = not any(each.blocking for each in findings)
    lines = [
        f"{domain}: {'' if each.blocking else 'note: '}{each.device} {each.reason}. {each.fix}"
        + (", or run 'specvm enable'." if each.automatic else ".")
        for each in findings
    ]
    if supported:
        lines.append(f"{domain} can speculate.")
    report({"supported": supported, "findings": findings}, "\n".join(lines))
    if not supported:
        click.get_current_context().exit(1)


@click.command("libvirt-hook", hidden=True)
@click.argument(
    "action", type=click.Choice(["add", "remove", "label", "stopped", "released", "boot"])
)
def libvirt_hook(action: str) -> None:
    """Add or remove the hooks that recover journals, or do their work."""
    from specvm.domains import hooks, recovery, selinux
    from specvm.virt.document import parse

    if action == "add":
        hooks.install()
    elif action == "remove":
        hooks.uninstall()
    elif action == "label":
        selinux.label_files(parse(sys.stdin.buffer.read()))
    elif action == "released":
        recovery.release_fork(sys.stdin.buffer.read())
    elif failures := (
        recovery.recover_all()
        if action == "boot"
        else recovery.recover_stopped(sys.stdin.buffer.read())
    ):
        say(" ".join(failures))
        click.get_current_context().exit(1)


COMMANDS = (enable, disable, check, libvirt_hook)
