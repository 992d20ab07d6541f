# SPDX-License-Identifier: GPL-2.0-or-later
"""Running programs on the host, and waiting for things to happen."""

import os
import shlex
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

REPOSITORY = Path(__file__).resolve().parent.parent

# Seconds after which something that should happen is taken not to, even on a busy host.
PATIENCE = float(os.environ.get("SPECVM_PATIENCE", "120"))

T = TypeVar("T")


class LabError(Exception):
    """A guest or a tool did not do what was asked."""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Return what a program prints, or raise with what it complained of."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise LabError(f"{words[0]} is not installed. Run 'make'.") from None
    if done.returncode:
        raise LabError(f"{shlex.join(words)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def wait_for(
    condition: Callable[[], T | None],
    what: str,
    timeout: float = PATIENCE,
    longest_pause: float = 0.2,
) -> T:
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)
    return result
