# SPDX-License-Identifier: GPL-2.0-or-later
"""Threads that work until the soak ends. The first one that fails ends it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lab.host import PATIENCE
from tests.soak.checker import Violation

# After a long silence, TCP itself takes up to two minutes to try again.
RECOVERY_TIME = 3 * PATIENCE

_POLL_INTERVAL = 0.5


class Dismissed(Exception):
    """The soak is over."""


class Crew:
    def __init__(self) -> None:
        self._over = threading.Event()
        self._failures: list[Exception] = []
        self._threads: list[threading.Thread] = []

    def start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                with suppress(Dismissed):
                    work()
            except Exception as error:  # noqa: BLE001  `sleep` raises it in the main thread.
                self._failures.append(error)
                self._over.set()

        self._threads.append(threading.Thread(target=guarded, daemon=True))
        self._threads[-1].start()

    def sleep(self, seconds: float) -> None:
        """The way for every thread to wait."""
        if self._over.wait(seconds):
            is_member = threading.current_thread() in self._threads
            raise self._failures[0] if self._failures and not is_member else Dismissed

    def expect(self, condition: Callable[[], object], what: str) -> None:
        """Liveness: this has to happen."""
        deadline = time.monotonic() + RECOVERY_TIME
        while not condition():
            if time.monotonic() > deadline:
                raise Violation(f"waited {RECOVERY_TIME:g} s for {what}")
            self.sleep(_POLL_INTERVAL)

    def close(self) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join(PATIENCE)
