# SPDX-License-Identifier: GPL-2.0-or-later
"""`protect --renew`: a supervisor protects its domain again whenever that runs alone.

It does what the command does, which overwrites only a side that QEMU has fenced.
"""

import logging
import threading
import time
from contextlib import closing

from specvm.errors import Error, ReplicationError
from specvm.protection.peer import Side
from specvm.protection.protect import protect
from specvm.protection.role_changes import find_record
from specvm.protection.types import ProtectOptions
from specvm.virt.connection import explained
from specvm.virt.monitor import LibvirtMonitor

_log = logging.getLogger("specvm")

# The first also gives `switchover` and `unprotect` the time to take their next step.
_FIRST_DELAY = 5.0
_LONGEST_DELAY = 60.0


class Renewal:
    """Attempts run in a thread, because `protect` needs the supervisor to go on reporting."""

    def __init__(self, domain: LibvirtMonitor) -> None:
        with explained(domain.name):
            self._names = (domain.domain.UUIDString(), domain.connection.getURI(), domain.name)
        self._thread: threading.Thread | None = None
        self._is_alone = False
        self._delay = self._next_attempt = 0.0
        self._trouble = ""

    def step(self, *, wanted: bool) -> None:
        now = time.monotonic()
        if self._thread and self._thread.is_alive():
            return
        if not wanted:
            self._is_alone = False
        elif not self._is_alone:
            self._is_alone, self._delay, self._trouble = True, _FIRST_DELAY, ""
            self._next_attempt = now + self._delay
        elif now >= self._next_attempt:
            self._thread = threading.Thread(target=self._attempt, daemon=True)
            self._thread.start()

    def _attempt(self) -> None:
        try:
            with closing(Side(*self._names)) as primary:
                _check_is_wanted(primary)
                done = protect(primary, ProtectOptions(), lambda _: _check_is_wanted(primary))
            _log.info("%s: protected again by %s", primary.name, done.peer)
            self._is_alone = False
        except Error as error:
            if str(error) != self._trouble:
                _log.warning("%s The supervisor tries again.", error)
            self._trouble = str(error)
        finally:
            self._next_attempt = time.monotonic() + self._delay
            self._delay = min(2 * self._delay, _LONGEST_DELAY)


def _check_is_wanted(primary: LibvirtMonitor) -> None:
    """An `unprotect` may come at any moment, and calls the attempt off."""
    record = find_record(primary, None, None)
    if not record or not record.renew:
        raise ReplicationError(f"{primary.name}: it is not to be protected any more.")
