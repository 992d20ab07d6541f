# SPDX-License-Identifier: GPL-2.0-or-later
"""Shows a first sync on standard error: as a bar on a terminal, and else as lines for a log."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import click

from specvm.cli.status_text import format_progress
from specvm.replication.session import Progress
from specvm.status import SyncProgress

_LOG_INTERVAL = 10.0


def sync_progress() -> AbstractContextManager[Progress]:
    """From now on a SIGTERM unwinds as Ctrl-C does, so that there is time to tidy up."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return _bar() if sys.stderr.isatty() else _log()


def _describe(sync: SyncProgress) -> str:
    reason = f", waits for {sync.waits_for}" if sync.waits_for else ""
    return f"Syncing: {format_progress(sync)}{reason}"


@contextmanager
def _log() -> Iterator[Progress]:
    logged = time.monotonic()

    def show(sync: SyncProgress) -> None:
        nonlocal logged
        if time.monotonic() > logged + _LOG_INTERVAL:
            logged = time.monotonic()
            click.echo(_describe(sync), err=True)

    yield show


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("")

    def show(sync: SyncProgress) -> None:
        done = sync.total - sync.remaining
        bar.update(task, description=_describe(sync), total=sync.total, completed=done)
        # Not before the sync: until then, ssh may ask for a password on this terminal.
        bar.start()
        bar.refresh()

    try:
        yield show
    finally:
        bar.live.stop()
