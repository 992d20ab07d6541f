# SPDX-License-Identifier: GPL-2.0-or-later
"""Automatic failover for one side. It remembers nothing that safety depends on.

QEMU detects a lost link and holds output by itself. All that is left to do here:

    primary, lost                             claim; unprotect if it wins
    primary, unconfirmed                      the same, after the standby's head start
    standby, synced, link lost, on-loss=wait  claim; take over if it wins
    standby, unconfirmed                      never claim: its RAM is gone
    the loser, or deposed                     quit

tests/failover.pml is a model of this.
"""

import logging
import time

from specvm import failover
from specvm.arbiter import Arbiter
from specvm.errors import (
    ArbiterError,
    CommandError,
    DisconnectedError,
    MonitorError,
    SupersededError,
)
from specvm.monitor import Monitor
from specvm.replication import query
from specvm.status import Replication

_log = logging.getLogger("specvm")

_RETRY_INTERVAL = 0.2
_IDLE_INTERVAL = 1.0
# So that a broken arbiter is reported before the day when it is needed.
_CHECK_INTERVAL = 10.0
# A restarted primary has to boot; a standby that is still there would lose nothing.
_HEAD_START = 3.0
# No session has this id, so asking about it tests the arbiter and changes nothing.
_NO_SESSION = "00000000-0000-0000-0000-000000000000"


class Supervisor:
    def __init__(self, monitor: Monitor, arbiter: Arbiter) -> None:
        self._monitor = monitor
        self._arbiter = arbiter
        self._started = time.monotonic()
        self._next_check = self._started
        self._situation = self._trouble = ""

    def run(self) -> None:
        try:
            while True:
                self._await_change(self._try_step())
        except DisconnectedError:
            _log.info("%s: QEMU has exited", self._monitor.name)

    def _try_step(self) -> float:
        """Returns how long to wait before the next."""
        now = None
        try:
            now = query(self._monitor)
            self._step(now)
        except SupersededError:
            failover.stop(self._monitor)
            raise
        except DisconnectedError:
            raise
        except (ArbiterError, CommandError, MonitorError) as error:
            if now is None and isinstance(error, CommandError):
                raise  # This VM does not speculate at all.
            if str(error) != self._trouble:
                _log.warning("%s", error)
            self._trouble = str(error)
            return _RETRY_INTERVAL
        return _IDLE_INTERVAL

    def _step(self, now: Replication) -> None:
        self._describe(now)
        if now.state == "deposed":
            raise failover.superseded(self._monitor, now)
        if now.state == "lost":
            self._go_on_as_primary(now)
        elif now.state == "unconfirmed":
            self._confirm(now)
        elif _is_bereft(now):
            self._win(now)
            self._monitor.execute("speculation-takeover", {"session": now.session})
            _log.info("%s: took over", self._monitor.name)
        elif time.monotonic() >= self._next_check:
            self._check_arbiter(now)

    def _confirm(self, now: Replication) -> None:
        # With -incoming it is about to become a standby, and has no guest to go on with.
        if not now.session or failover.awaits_incoming(self._monitor):
            return
        winner = self._arbiter.winner(now.session)
        self._arbiter_answered()
        if winner not in (None, now.role):
            raise failover.superseded(self._monitor, now)
        if now.role == "primary" and (winner or time.monotonic() > self._started + _HEAD_START):
            self._go_on_as_primary(now)

    def _go_on_as_primary(self, now: Replication) -> None:
        self._win(now)
        self._monitor.execute("speculation-unprotect", {"session": now.session})
        _log.warning("%s: goes on alone, unprotected", self._monitor.name)

    def _win(self, now: Replication) -> None:
        failover.claim(self._monitor, now, self._arbiter)
        self._arbiter_answered()

    def _check_arbiter(self, now: Replication) -> None:
        self._next_check = time.monotonic() + _CHECK_INTERVAL
        session = now.session if now.state == "protected" else None
        winner = self._arbiter.winner(session or _NO_SESSION)
        self._arbiter_answered()
        # An unprotect was cut short after its claim: the standby is of no use any more.
        if winner == "primary":
            self._go_on_as_primary(now)

    def _arbiter_answered(self) -> None:
        if self._trouble:
            _log.info("%s: in working order again", self._monitor.name)
        self._trouble = ""

    def _describe(self, now: Replication) -> None:
        parts = [now.state]
        if now.state != "off" and now.session:
            parts += [f"{now.role} of session {now.session}", f"link {now.link}"]
            if now.state == "standby":
                parts.append("synced" if now.synced else "not synced")
            if now.on_loss == "continue":
                parts.append("no automatic failover with on-loss=continue")
            if now.link == "lost" and now.error:
                parts.append(now.error)
        situation = ", ".join(parts)
        if situation != self._situation:
            _log.info("%s: %s", self._monitor.name, situation)
        self._situation = situation

    def _await_change(self, timeout: float) -> None:
        """Events only wake us: the state itself is always asked for anew."""
        deadline = time.monotonic() + timeout
        while event := self._monitor.next_event(max(deadline - time.monotonic(), 0)):
            if event.name == "SPECULATION_REPLICATION":
                return


def _is_bereft(now: Replication) -> bool:
    """A standby whose primary is dead, or else holds its output until it wins."""
    return now.state == "standby" and now.synced and now.link == "lost" and now.on_loss == "wait"
