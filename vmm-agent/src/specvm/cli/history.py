# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands for restore points and forks."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

from specvm.cli.common import domain_argument, open_vm, report, say
from specvm.cli.interruption import aborting_signals, deferred_signals
from specvm.history.types import History, Point, Rewound
from specvm.units import format_duration, format_size, parse_duration


@contextmanager
def _usage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error), click.get_current_context()) from None


def _interval(text: str) -> float:
    return 0 if text.strip().lower() in ("off", "never") else parse_duration(text)


def _retention(text: str) -> int | float:
    return int(text) if text.strip().isdecimal() else parse_duration(text)


@click.command()
@domain_argument
@click.argument("name", required=False)
@click.option("--note", default="", metavar="TEXT", help="What 'specvm history' says of it.")
@click.option(
    "--every",
    type=_interval,
    metavar="DURATION|off",
    help="Keep one now and at this interval, also after a restart.",
)
@click.option(
    "--retain",
    type=_retention,
    metavar="COUNT|DURATION",
    help="How many of those stay, or for how long.  [default: 60]",
)
def keep(
    domain: str, name: str | None, note: str, every: float | None, retain: int | float | None
) -> None:
    """Keep a restore point of RAM, devices and disks, and print its name."""
    with _usage():
        if every is not None and (name or note):
            raise ValueError("--every names its points by itself, and takes no note")
        if retain is not None and not every:
            raise ValueError("--retain needs --every")
        with open_vm(domain) as vm:
            if every is None:
                name = vm.keep(name, note=note)
                report({"point": name}, name)
            elif isinstance(retain, int):
                vm.keep_every(every, count=retain)
            else:
                vm.keep_every(every or None, age=retain)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _row(point: Point) -> tuple[str, ...]:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(point.time))
    note = f"LOST: {point.problem}" if point.problem else point.note
    return _printable(point.name), when, format_size(point.size), _printable(note)


def _history_lines(found: History) -> Iterator[str]:
    if not found.points:
        yield "No restore points. 'specvm keep' and 'specvm try' make them."
    else:
        rows = [("NAME", "KEPT", "SIZE", "NOTE"), *map(_row, found.points)]
        width = max(len(row[0]) for row in rows)
        for name, when, size, note in rows:
            yield f"{name:{width}}  {when:19}  {size:>10}  {note}".rstrip()
        place = f"in {found.path}" if found.path else "until QEMU ends"
        encrypted = ", encrypted," if found.encrypted else ""
        yield f"\n{format_size(found.size)} of {format_size(found.limit)}{encrypted} {place}"
    if found.undo:
        yield f"'specvm undo' goes to {found.undo}"
    if plan := found.schedule:
        age = f" for {format_duration(plan.age)}" if plan.age else ""
        yield f"One every {format_duration(plan.interval)}; up to {plan.count} stay{age}"
        if plan.error:
            yield f"The last of those failed: {plan.error}"


@click.command()
@domain_argument
def history(domain: str) -> None:
    """List the restore points, and the space that they take."""
    with open_vm(domain) as vm:
        found = vm.history()
    report(found, "\n".join(_history_lines(found)))


@click.command()
@domain_argument
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="All, with their files and schedule.")
def forget(domain: str, names: tuple[str, ...], everything: bool) -> None:
    """Remove restore points."""
    with _usage():
        if everything == bool(names):
            raise ValueError("give either names, or --all")
        with open_vm(domain) as vm:
            if everything:
                vm.forget_all()
            for name in dict.fromkeys(names):
                vm.forget(name)


def _report_rewound(domain: str, done: Rewound) -> None:
    text = f"{domain} is at '{done.point}'. The state that it left is kept as '{done.kept}'."
    remark = (
        "\nThe guest may repeat random numbers: it has no vmgenid device, and no agent answered."
    )
    report(done, _printable(text) + ("" if done.reseeded else remark))


@click.command()
@domain_argument
@click.argument("name")
def rewind(domain: str, name: str) -> None:
    """Put the VM back to a restore point, after keeping the present as one."""
    # QEMU would go on with it, and a second attempt could take it back.
    with _usage(), open_vm(domain) as vm, deferred_signals():
        _report_rewound(domain, vm.rewind(name))


@click.command()
@domain_argument
def undo(domain: str) -> None:
    """Rewind to before the last try or rewind. A second undo takes the first back."""
    with open_vm(domain) as vm, deferred_signals():
        _report_rewound(domain, vm.undo())


@click.command()
@domain_argument
@click.option("--from", "point", metavar="NAME", help="A restore point, in place of the present.")
@click.option("--count", type=int, default=1, show_default=True, help="How many.")
@click.option(
    "--network",
    metavar="user|NAME",
    help="A user network of its own, or one of libvirt's.  [default: none]",
)
def fork(domain: str, point: str | None, count: int, network: str | None) -> None:
    """Start copies of the VM, and print their names. 'specvm stop' removes one."""
    chosen = network == "user" or (network not in (None, "", "none") and str(network))
    with _usage(), open_vm(domain) as vm, aborting_signals():
        forks = vm.forks(count, point, network=chosen)
        names = [each.name for each in forks]
        for each in forks:
            each.close()
    report({"forks": names}, "\n".join(names))


@click.command()
@domain_argument
@click.argument("name")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--disk", metavar="NAME", help="Which disk, if there are several.")
@click.option("--nbd", is_flag=True, help="Serve all disks at the socket FILE until interrupted.")
@click.option(
    "--passphrase-file", type=click.File("rb"), help="Encrypt the copy with this file's line."
)
@click.option("--plain-text", is_flag=True, help="Copy an encrypted disk without encryption.")
def export(
    domain: str,
    name: str,
    file: Path,
    disk: str | None,
    nbd: bool,
    passphrase_file: BinaryIO | None,
    plain_text: bool,
) -> None:
    """Write a disk of the restore point NAME to FILE, a new qcow2 image."""
    with _usage():
        passphrase = passphrase_file.read().rstrip(b"\r\n") if passphrase_file else None
        if passphrase == b"":
            raise ValueError("the passphrase is empty")
        if nbd and (disk or passphrase):
            raise ValueError("--nbd goes with neither --disk nor --passphrase-file")
        with open_vm(domain) as vm, aborting_signals():
            if not nbd:
                vm.export(name, file, disk=disk, passphrase=passphrase, plain_text=plain_text)
                return
            with deferred_signals() as stop, vm.serve(name, file) as uris:
                vm.close()  # a QMP socket has one client at a time
                report(uris, "\n".join(uris.values()))
                sys.stdout.flush()
                say(f"{domain}: serving '{name}' until Ctrl-C")
                stop.wait()


COMMANDS = (keep, history, forget, rewind, undo, fork, export)
