# SPDX-License-Identifier: GPL-2.0-or-later
"""Forks that run while their parent stands in a speculation, of which one may become the VM."""

import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from specvm.errors import CommandError, Error, GuestError, MonitorError
from specvm.guest.refresh import set_clock
from specvm.history.points import as_note
from specvm.qemu import jobs
from specvm.qemu.monitor import Monitor

T = TypeVar("T")

# Seconds between two looks at the caller's `cancel`.
_PAUSE = 0.1
# QEMU's, in seconds.
_DEFAULT_DEADLINE = 600


def run_all(
    tasks: Sequence[Callable[[threading.Event], T]],
    wins: Callable[[T], bool],
    cancel: threading.Event | None,
) -> tuple[int | None, list[T | Error]]:
    """Run them at once, until the first wins. Returns its index, and how each has ended.

    A task ends soon after its argument is set.
    """
    is_over = threading.Event()

    def outcome(task: Callable[[threading.Event], T]) -> T | Error:
        try:
            return task(is_over)
        except (GuestError, MonitorError) as error:  # a fork may crash or power off
            return error

    winner = None
    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = [pool.submit(outcome, task) for task in tasks]
        pending = set(futures)
        try:
            while pending and winner is None and not (cancel and cancel.is_set()):
                done, pending = wait(pending, _PAUSE, FIRST_COMPLETED)
                ended = ((futures.index(each), each.result()) for each in done)
                good = (index for index, end in ended if not isinstance(end, Error) and wins(end))
                winner = min(good, default=None)
        finally:
            is_over.set()
    return winner, [each.result() for each in futures]


def check_pick(index: object, endings: Sequence[object]) -> int | None:
    if index is None:
        return None
    if type(index) is not int or not 0 <= index < len(endings):
        raise ValueError(f"pick must return None or the index of a command, not {index!r}")
    if isinstance(endings[index], Error):
        raise ValueError(f"command {index} was cut short, and cannot be picked")
    return index


@contextmanager
def naming_deadline(parent: Monitor, deadline: float | None) -> Iterator[None]:
    """The racers quit at it, which can upset any step."""
    end = time.monotonic() + (deadline or _DEFAULT_DEADLINE)
    try:
        yield
    except Error as error:
        if time.monotonic() < end:
            raise
        raise Error(
            f"{parent.name}: the race's deadline has passed, and no fork has become the VM. "
            "Give a later --deadline."
        ) from error


def adopt(parent: Monitor, speculation: int, winner: Monitor, note: str | None) -> None:
    """With a `note`, the state before is kept for an undo."""
    winner.execute("stop", None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        giving = jobs.start_with(winner, "give", theirs)
        keep = {"keep": False} if note is None else {"note": as_note(note)}
        adopting = jobs.start_with(parent, "adopt", ours, speculation=speculation, **keep)
    try:
        jobs.finish(parent, adopting)
    except CommandError as error:
        # The winner quits with the speculation, but may still know a better cause.
        try:
            with suppress(MonitorError):
                jobs.finish(winner, giving)
        except CommandError as cause:
            error.add_note(str(cause))
        raise
    set_clock(parent)
