# SPDX-License-Identifier: GPL-2.0-or-later
"""Protection takes longer than an action may, so the agent runs again in the background for it.

That process holds a lock on the file with its id.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from specvm.pacemaker.request import STATE, Request

ACTION = "protect"

_RETRY_INTERVAL = 30
_UNDO_TIME = 30
_POLL_INTERVAL = 0.1


class Job:
    def __init__(self, request: Request) -> None:
        self._path = STATE / f"{request.resource}.job"
        self._failure = STATE / f"{request.resource}.failed"

    def start(self) -> None:
        """Unless it runs."""
        STATE.mkdir(exist_ok=True)
        with self._path.open("a") as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            process = subprocess.Popen(
                [sys.argv[0], ACTION],
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            file.write(str(process.pid))

    def is_running(self) -> bool:
        try:
            with self._path.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def cancel(self) -> None:
        """It undoes what it has begun."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.is_running():
                with suppress(ProcessLookupError, ValueError):
                    os.kill(int(self._path.read_text()), number)
            deadline = time.monotonic() + _UNDO_TIME
            while self.is_running() and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL)

    def note_failure(self) -> None:
        self._failure.touch()

    def has_just_failed(self) -> bool:
        with suppress(FileNotFoundError):
            return 0 <= time.time() - self._failure.stat().st_mtime < _RETRY_INTERVAL
        return False
