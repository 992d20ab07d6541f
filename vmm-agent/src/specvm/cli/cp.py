# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm cp`: copy files and folders into a guest, or out of it."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import click

from specvm.cli.common import open_vm, report, say
from specvm.cli.interruption import deferred_signals
from specvm.errors import GuestError
from specvm.guest.tally import Copied, Progress
from specvm.units import format_size

_FORM = "Write DOMAIN:PATH, or SOCKET:PATH with a slash in the path of a QMP socket that exists"
# Seconds between two updates of the progress line.
_INTERVAL = 0.5


class _Place(NamedTuple):
    domain: str | None
    path: str


def _parse(text: str) -> _Place:
    """As for scp, a slash before the first colon makes a local path, unless it is a socket's."""
    for index in (index for index, each in enumerate(text) if each == ":" and index):
        before = text[:index]
        with suppress(OSError):
            if "/" not in before or Path(before).is_socket():
                return _Place(before, text[index + 1 :])
    if not text:
        raise click.UsageError("a path is empty. Write . for this folder")
    return _Place(None, text)


def _domain(sources: list[_Place], destination: _Place) -> str:
    domains = {each.domain for each in sources}
    if destination.domain and domains == {None}:
        return destination.domain
    if not destination.domain and len(domains) == 1 and sources[0].domain:
        return sources[0].domain
    if not destination.domain and domains == {None}:
        raise click.UsageError(f"neither side is in a guest. {_FORM}")
    raise click.UsageError(
        "copy from one guest to here, or from here to one. Put ./ before a local name with a colon"
    )


@contextmanager
def _progress(name: str) -> Iterator[Progress | None]:
    began = shown = time.monotonic()

    def show(size: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) > shown + _INTERVAL:
            shown, rate = now, format_size(int(size / (now - began)))
            click.echo(f"\r{name!r}: {format_size(size)}, {rate}/s\x1b[K", nl=False, err=True)

    try:
        yield show if sys.stderr.isatty() else None
    finally:
        if shown != began:
            click.echo("\r\x1b[K", nl=False, err=True)


@click.command("cp")
@click.argument(
    "sources", nargs=-1, required=True, metavar="SOURCE...", type=click.Path(readable=False)
)
@click.argument("destination", type=click.Path(readable=False))
@click.option(
    "-r", "-p", "-a", is_flag=True, hidden=True, expose_value=False
)  # as one types for scp
def cp(sources: tuple[str, ...], destination: str) -> None:
    """Copy files and folders into a guest, or out of it.

    Write the guest's side as DOMAIN:PATH. Modes are kept, and a file is replaced whole or not
    at all. It works through qemu-guest-agent, also inside a speculation.
    """
    origins, goal = [_parse(each) for each in sources], _parse(destination)
    domain = _domain(origins, goal)
    # So that it must be a folder.
    target = f"{goal.path}/." if origins[1:] else goal.path
    copies = []
    with open_vm(domain) as vm, deferred_signals() as stop:
        copy = vm.files.put if goal.domain else vm.files.get
        try:
            for origin in origins:
                with _progress(origin.path) as show:
                    copies.append(copy(origin.path, target, cancel=stop, progress=show))
                for path, why in copies[-1].skipped.items():
                    say(f"{vm.name}: left out {path}: {why}")
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        except GuestError:
            if not stop.is_set():
                raise
            say("interrupted")
            click.get_current_context().exit(128 + stop.signal)
    skipped = {path: why for each in copies for path, why in each.skipped.items()}
    report(Copied(sum(each.files for each in copies), sum(each.bytes for each in copies), skipped))


COMMANDS = (cp,)
