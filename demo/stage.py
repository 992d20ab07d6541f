# SPDX-License-Identifier: GPL-2.0-or-later
"""How an act talks to its audience: steps, what was said, checks and progress."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INDENT = " " * 4
_BOLD, _RED, _GREEN = 1, 31, 32


class CheckFailed(Exception):
    """What the demo claimed was not so."""


class Stage:
    """One act's output. `folder` is for its files, and is removed after it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._steps = 0

    def title(self, text: str) -> None:
        print(_styled(f"\n{text}\n{'=' * len(text)}", _BOLD), flush=True)

    def step(self, text: str) -> None:
        self._steps += 1
        print(_styled(f"\n{self._steps:2}. {text}", _BOLD), flush=True)

    def say(self, text: str) -> None:
        for line in text.splitlines():
            print(f"{_INDENT}{line}", flush=True)

    def check(self, holds: bool, claim: str) -> None:
        self.say(f"{_styled('ok', _GREEN) if holds else _styled('FAILED', _RED)}: {claim}")
        if not holds:
            raise CheckFailed(f"it is not true that {claim}")

    @contextmanager
    def progress(self, text: str) -> Iterator[None]:
        """Print a dot every two seconds while the block runs, then the time it took."""
        done = threading.Event()

        def tick() -> None:
            while not done.wait(2):
                print(".", end="", flush=True)

        print(f"{_INDENT}{text} ...", end="", flush=True)
        started = time.monotonic()
        ticker = threading.Thread(target=tick)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
            print(f" {time.monotonic() - started:.1f} s", flush=True)


def _styled(text: str, code: int) -> str:
    return f"\033[{code}m{text}\033[0m" if sys.stdout.isatty() else text
