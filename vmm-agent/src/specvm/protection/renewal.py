# SPDX-License-Identifier: GPL-2.0-or-later
"""`protect --renew`: a supervisor protects its domain again whenever that runs alone.

It does what the command does, which overwrites only a side that QEMU has fenced. Without the
option it does so once, for a host that `evacuate --shutdown` has emptied.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from specvm.errors import Error, ReplicationError
from specvm.protection.lock import LockedError
from specvm.protection.peer import Peer, Side, open_peer
from specvm.protection.protect import protect
from specvm.protection.record import Record, read_record
from specvm.protection.role_changes import find_record
from specvm.protection.types import ProtectOptions
from specvm.virt.connection import explained
from specvm.virt.monitor import LibvirtMonitor

_log = logging.getLogger("specvm")

# The first also gives `switchover` and `unprotect` the time to take their next step.
_FIRST_DELAY = 5.0
_LONGEST_DELAY = 60.0
# A host that comes back would otherwise start and sync all its standbys at once.
_TURNS = threading.Semaphore(3)
# A sync that waits for a speculation must not keep the others out.
_LONGEST_QUEUE = 60.0


class Renewal:
    """Attempts run in a thread, because `protect` needs the supervisor to go on reporting."""

    def __init__(self, domain: LibvirtMonitor) -> None:
        with explained(domain.name):
            self._names = (domain.domain.UUIDString(), domain.connection.getURI(), domain.name)
        self._thread: threading.Thread | None = None
        self._is_alone = False
        self._delay = self._next_attempt = 0.0
        self.trouble = ""

    def step(self, *, wanted: bool) -> None:
        now = time.monotonic()
        if self._thread and self._thread.is_alive():
            return
        if not wanted:
            self._is_alone, self.trouble = False, ""
        elif not self._is_alone:
            self._is_alone, self._delay = True, _FIRST_DELAY
            self._next_attempt = now + self._delay
        elif now >= self._next_attempt:
            self._thread = threading.Thread(target=self._attempt, daemon=True)
            self._thread.start()

    def _attempt(self) -> None:
        # Asking a host that is away costs little, so that is repeated without a longer delay.
        delay = _FIRST_DELAY
        try:
            with closing(Side(*self._names)) as primary:
                _check_peer_is_back(primary)
                with _turn():
                    delay, self._delay = self._delay, min(2 * self._delay, _LONGEST_DELAY)
                    _renew(primary)
            self._is_alone, self.trouble = False, ""
        except LockedError as error:
            _log.info("%s", error)
        except Error as error:
            if str(error) != self.trouble:
                _log.warning("%s The supervisor tries again.", error)
            self.trouble = str(error)
        finally:
            self._next_attempt = time.monotonic() + delay


@contextmanager
def _turn() -> Iterator[None]:
    has_turn = _TURNS.acquire(timeout=_LONGEST_QUEUE)
    try:
        yield
    finally:
        if has_turn:
            _TURNS.release()


def _check_peer_is_back(primary: LibvirtMonitor) -> None:
    record = find_record(primary, None, None) or Record()
    with open_peer(primary, record.peer) as peer:
        check_is_staying(peer)


def check_is_staying(peer: Peer) -> None:
    theirs = None if peer.domain is None else read_record(peer.domain)
    if theirs and theirs.away:
        raise ReplicationError(
            f"{peer.name}: that host is shutting down. If it is not, run 'specvm evacuate --back' "
            "there."
        )


def _renew(primary: LibvirtMonitor) -> None:
    first = find_record(primary, None, None)

    def check_is_wanted(_: object) -> None:
        """An `unprotect` may come at any moment, and calls the attempt off."""
        now = find_record(primary, None, None)
        if not first or not first.renews or not now or now.ended or now.renew < first.renew:
            raise ReplicationError(f"{primary.name}: it is not to be protected any more.")

    check_is_wanted(None)
    done = protect(primary, ProtectOptions(), check_is_wanted)
    _log.info("%s: protected again by %s", primary.name, done.peer)
