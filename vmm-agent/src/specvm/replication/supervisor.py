# SPDX-License-Identifier: GPL-2.0-or-later
"""Automatic failover for one side. It remembers nothing that safety depends on.

QEMU detects a lost link and holds output by itself. All that is left to do here:

    primary, lost                             claim; unprotect if it wins
    primary, unconfirmed                      the same, after the standby's head start
    standby, synced, link lost, on-loss=wait  claim; take over if it wins
    standby, unconfirmed                      never claim: its RAM is gone
    the loser, deposed or dismissed           quit

A side whose storage fails leaves the claim to the other.

tests/system/failover/failover.pml is a model of this.
"""

import logging
import time
from contextlib import suppress

from specvm.arbiter import Arbiter
from specvm.errors import (
    CommandError,
    DisconnectedError,
    Error,
    MonitorError,
    ReplicationError,
    SupersededError,
)
from specvm.qemu.monitor import Monitor
from specvm.replication import failover
from specvm.replication.session import COVERED, query
from specvm.status import Replication, parse_status

_log = logging.getLogger("specvm")

_RETRY_INTERVAL = 0.2
_IDLE_INTERVAL = 1.0
_REPORT_INTERVAL = 1.0
# So that a broken arbiter is reported before the day when it is needed.
_CHECK_INTERVAL = 10.0
# While a pair is whole, an event tells of each change, and this is in case one is lost.
_QUIET_INTERVAL = 5.0
# A restarted primary has to boot; a standby that is still there would lose nothing.
_HEAD_START = 3.0


class Supervisor:
    """Without an arbiter it claims nothing, and only ends a QEMU that is of no more use."""

    def __init__(self, monitor: Monitor, arbiter: Arbiter | None) -> None:
        self._monitor = monitor
        self._arbiter = arbiter
        self._started = time.monotonic()
        self._next_check = self._started
        self._situation = self._trouble = ""
        self._identity: str | None = None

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
            if not now or not self._stay_after_losing(now):
                failover.stop(self._monitor)
                raise
        except DisconnectedError:
            raise
        except Error as error:
            if now is None and isinstance(error, CommandError):
                raise  # This VM does not speculate at all.
            if str(error) != self._trouble:
                _log.warning("%s", error)
            self._trouble = str(error)
            return _RETRY_INTERVAL
        is_whole = now.link == "up" and (now.state in COVERED or now.synced)
        return _QUIET_INTERVAL if is_whole and not self._trouble else _IDLE_INTERVAL

    def _stay_after_losing(self, now: Replication) -> bool:
        """Whether the loser has been made harmless without ending it."""
        return False

    def _notice(self, event: str) -> None:
        """Of an event that says nothing of replication."""

    def _report(self) -> None:
        report = {"arbiter": self._identity, "error": self._trouble}
        # The next step meets the same trouble, and reports it.
        with suppress(MonitorError):
            self._monitor.execute("speculation-supervised", {k: v for k, v in report.items() if v})

    def _use(self, arbiter: Arbiter | None) -> None:
        self._arbiter, self._identity, self._next_check = arbiter, None, time.monotonic()

    def _step(self, now: Replication) -> None:
        self._describe(now)
        if now.state == "deposed":
            raise failover.superseded(self._monitor, now)
        if _is_dismissed(now):
            _log.info("%s: the primary has dismissed this standby", self._monitor.name)
            failover.stop(self._monitor)
        elif self._arbiter:
            self._step_with(self._arbiter, now)
        else:
            self._step_without_arbiter(now)

    def _step_without_arbiter(self, now: Replication) -> None:
        """Here a person decides."""
        self._note_working()

    def _step_with(self, arbiter: Arbiter, now: Replication) -> None:
        if now.state == "lost":
            self._go_on_as_primary(arbiter, now)
        elif now.state == "unconfirmed":
            self._confirm(arbiter, now)
        elif _is_bereft(now):
            self._win(arbiter, now)
            self._monitor.execute("speculation-takeover", {"session": now.session})
            self._note_working()
            _log.info("%s: took over", self._monitor.name)
        elif time.monotonic() >= self._next_check:
            self._check_arbiter(arbiter, now)

    def _confirm(self, arbiter: Arbiter, now: Replication) -> None:
        if not now.session or not self._is_asked_to_run(now):
            return
        winner = arbiter.winner(now.session)
        if winner not in (None, now.role):
            raise failover.superseded(self._monitor, now)
        if now.role == "primary" and (winner or time.monotonic() > self._started + _HEAD_START):
            self._go_on_as_primary(arbiter, now)
        self._note_working()

    def _is_asked_to_run(self, now: Replication) -> bool:
        """One that waits with -incoming, or was started paused, may become a standby next."""
        if now.start_pending:
            return True
        state = self._monitor.execute("query-status", None)["status"]
        return state != "inmigrate" and not (state == "prelaunch" and now.confirm_restart)

    def _go_on_as_primary(self, arbiter: Arbiter, now: Replication) -> None:
        self._win(arbiter, now)
        self._monitor.execute("speculation-unprotect", {"session": now.session})
        self._note_working()
        _log.warning("%s: goes on alone, unprotected", self._monitor.name)

    def _win(self, arbiter: Arbiter, now: Replication) -> None:
        self._check_can_go_on(arbiter, now)
        failover.claim(self._monitor, now, arbiter)

    def _check_can_go_on(self, arbiter: Arbiter, now: Replication) -> None:
        """A claim would end the other side, whose storage may be working."""
        journal = parse_status(self._monitor.execute("query-speculation", None)).journal
        if journal and journal.error and now.session and not arbiter.winner(now.session):
            raise ReplicationError(
                f"{self._monitor.name}: {journal.error}. This side claims once that is mended."
            )

    def _check_arbiter(self, arbiter: Arbiter, now: Replication) -> None:
        self._next_check = time.monotonic() + _CHECK_INTERVAL
        self._identity = arbiter.identity()
        if now.state != "off":
            failover.check_arbiter(self._monitor, now, arbiter)
        left = now.state == "standby" and now.confirm_restart and now.link == "closed"
        asks = now.state == "protected" or left
        winner = arbiter.winner(now.session) if asks and now.session else None
        self._note_working()
        if winner == "primary" and left:
            raise failover.superseded(self._monitor, now)
        # An unprotect was cut short after its claim: the standby is of no use any more.
        if winner == "primary":
            self._go_on_as_primary(arbiter, now)

    def _note_working(self) -> None:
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
            elif self._arbiter and not now.arbiter:
                parts.append("nothing checks that the other side has the same arbiter")
            if now.link == "lost" and now.error:
                parts.append(now.error)
        situation = ", ".join(parts)
        if situation != self._situation:
            _log.info("%s: %s", self._monitor.name, situation)
            self._next_check = time.monotonic()
        self._situation = situation

    def _await_change(self, timeout: float) -> None:
        """Reports meanwhile. Events only wake us: the state itself is always asked for anew."""
        end = time.monotonic() + timeout
        while time.monotonic() < end:
            self._report()
            deadline = min(time.monotonic() + _REPORT_INTERVAL, end)
            while event := self._monitor.next_event(max(deadline - time.monotonic(), 0)):
                if event.name == "SPECULATION_REPLICATION":
                    return
                self._notice(event.name)


def _is_dismissed(now: Replication) -> bool:
    return (
        now.state == "standby" and now.confirm_restart and now.link == "closed" and not now.synced
    )


def _is_bereft(now: Replication) -> bool:
    """A standby whose primary is dead, or else holds its output until it wins."""
    return now.state == "standby" and now.synced and now.link == "lost" and now.on_loss == "wait"
