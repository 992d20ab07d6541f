# SPDX-License-Identifier: GPL-2.0-or-later
"""The tables of `specvm top`, and the screen that shows them."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from specvm.status import Coverage, Status
from specvm.units import format_duration, format_size
from specvm.watch.watcher import Sample

_VM_COLUMNS = ("DOMAIN", "OPEN", "HELD", "JOURNAL", "REPLICA", "EPOCH AGE", "VM WAITS")
_EXPOSED_COLUMNS = ("DOMAIN", "EXPOSED FOR", "REASON", "LAST ERROR")
_HELD_COLUMNS = ("DOMAIN", "CHANNEL", "ITEMS", "HELD", "FOR", "WAITS FOR")


def format_samples(samples: Sequence[Sample]) -> str:
    """A row for each VM, each exposed one, and each channel that holds output, oldest first."""
    known = [(each.name, each.status) for each in samples if each.status]
    held = [(name, c) for name, status in known for c in status.channels if c.held_items]
    held.sort(key=lambda pair: -pair[1].held_for)
    held_rows = [
        (
            name,
            channel.name,
            str(channel.held_items),
            format_size(channel.held_bytes),
            format_duration(channel.held_for),
            ", ".join(channel.waits_for) or "its receiver",
        )
        for name, channel in held
    ]
    exposed = [(s.name, s.coverage) for s in samples if s.coverage and s.coverage.reason]
    exposed.sort(key=lambda pair: -(pair[1].age or 0))
    parts = [
        _table(_VM_COLUMNS, [_vm_row(name, status) for name, status in known]),
        _table(_EXPOSED_COLUMNS, [_exposed_row(name, coverage) for name, coverage in exposed]),
        _table(_HELD_COLUMNS, held_rows),
        "\n".join(each.error for each in samples if each.error),
    ]
    return "\n\n".join(filter(None, parts)) or "No speculative domain is running."


def _vm_row(name: str, status: Status) -> tuple[str, ...]:
    opened, journal, replication = status.open, status.journal, status.replication
    return (
        name,
        f"{len(opened)}, {format_duration(opened[0].age)}" if opened else "-",
        format_size(status.held_bytes) if status.held_bytes else "-",
        f"{journal.used / journal.size:.0%}" if journal and journal.size else "-",
        "EXPOSED" if status.protection and status.protection.reason else replication.state,
        "-"
        if replication.epoch_age is None or replication.state == "off"
        else format_duration(replication.epoch_age),
        ", ".join(status.waiting) or "-",
    )


def _exposed_row(name: str, coverage: Coverage) -> tuple[str, ...]:
    age = "-" if coverage.age is None else format_duration(coverage.age)
    return name, age, coverage.reason or "-", coverage.error or "-"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    # No cell is wrapped or cut: scripts read this too.
    console = Console(width=sys.maxsize, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


class Screen:
    def __init__(self, live: Live, keys: int | None) -> None:
        self._live = live
        self._keys = keys

    def show(self, text: str) -> None:
        lines = [f"specvm top, {time.strftime('%X')}. Press q to quit.", "", *text.splitlines()]
        height = self._live.console.height
        if len(lines) > height:
            lines[height - 1 :] = [f"and {len(lines) - height + 1} more lines"]
        self._live.update(Text("\n".join(lines), no_wrap=True, overflow="crop"), refresh=True)

    def wait(self, seconds: float) -> bool:
        """Whether to go on. Any key but q only ends the wait."""
        keys = [] if self._keys is None else [self._keys]
        ready, _, _ = select.select(keys, [], [], seconds)
        return not ready or os.read(ready[0], 1) not in (b"q", b"Q", b"\x04", b"")


@contextmanager
def full_screen() -> Iterator[Screen]:
    with ExitStack() as stack:
        keys = sys.stdin.fileno() if sys.stdin.isatty() else None
        if keys is not None:
            stack.callback(termios.tcsetattr, keys, termios.TCSAFLUSH, termios.tcgetattr(keys))
            tty.setcbreak(keys)
        yield Screen(stack.enter_context(Live(screen=True, auto_refresh=False)), keys)
