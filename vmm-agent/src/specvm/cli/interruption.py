# SPDX-License-Identifier: GPL-2.0-or-later
"""Signals that end a verb only once it has tidied up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import click

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Interruption(threading.Event):
    """A signal only sets this, so that it never cuts off a request: the rollback must follow."""

    signal = 0
    at_prompt = False

    def handle(self, number: int, _: object) -> None:
        self.signal = number
        self.set()
        if self.at_prompt:
            raise click.Abort

    @property
    def reason(self) -> str:
        return "its output was closed" if self.signal == signal.SIGPIPE else "it was interrupted"


@contextmanager
def deferred_signals() -> Iterator[Interruption]:
    interruption = Interruption()
    before = {number: signal.getsignal(number) for number in _ENDING_SIGNALS}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interruption.handle)
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def aborting_signals() -> Iterator[None]:
    """Each of them unwinds the verb as Ctrl-C does."""
    with deferred_signals() as interruption:
        interruption.at_prompt = True
        yield
