# SPDX-License-Identifier: GPL-2.0-or-later
"""What a copy has done."""

from collections.abc import Callable
from dataclasses import dataclass

# Called with the bytes so far.
Progress = Callable[[int], object]

# Not setuid and setgid: the file gets another owner.
KEPT_MODE = 0o1777
SPECIAL = "it is neither a file, a folder nor a link"

_MOST_SKIPPED = 1000


@dataclass(frozen=True)
class Copied:
    """`files` counts links too. `skipped` has the first 1,000 paths left out, with the reason."""

    files: int
    bytes: int
    skipped: dict[str, str]


class Tally:
    def __init__(self, progress: Progress | None) -> None:
        self.files = self._bytes = 0
        self._skipped: dict[str, str] = {}
        self._progress = progress

    def add(self, size: int) -> None:
        self._bytes += size
        if self._progress:
            self._progress(self._bytes)

    def skip(self, path: str, why: str) -> None:
        if len(self._skipped) < _MOST_SKIPPED:
            self._skipped[path] = why

    def result(self) -> Copied:
        return Copied(self.files, self._bytes, self._skipped)
