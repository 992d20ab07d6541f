# SPDX-License-Identifier: GPL-2.0-or-later
"""An eye on the VM while we wait for its guest."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from specvm.errors import GuestError, GuestTimeoutError
from specvm.guest.obstacles import Obstacle, Progress, find_finding, find_obstacle, way_to_run
from specvm.qemu.monitor import Monitor
from specvm.status import Status, parse_status

# Seconds between two looks at the VM.
LONGEST_PAUSE = 0.25

RUNNING = " while the command ran"


class CancelledError(GuestError):
    """The caller has set `cancel`."""


def run_state(monitor: Monitor) -> str:
    return str(monitor.execute("query-status", None)["status"])


def query_status(monitor: Monitor) -> Status:
    return parse_status(monitor.execute("query-speculation", None))


class Lookout:
    """Ends a wait early if the VM cannot answer."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.channel = ""  # on which the answer comes
        self.when = ""  # follows the cause in an error
        self._progress = Progress()

    def error(self, cause: str, fix: str, kind: type[GuestError] = GuestError) -> GuestError:
        return kind(f"{self.monitor.name}: {cause}{self.when}. {fix}.")

    def look(self) -> Status:
        return query_status(self.monitor)

    def watch(self) -> Obstacle | None:
        now = self.look()
        obstacle = find_obstacle(self.monitor, now, self.channel)
        if self._progress.has_stopped(now, obstacle) and obstacle:
            raise self.error(obstacle.cause, obstacle.fix)
        return obstacle

    def explain_silence(self) -> None:
        """Raise if it is not the guest's fault."""
        if obstacle := self.watch():
            raise self.error(obstacle.cause, obstacle.fix) from None
        if (state := run_state(self.monitor)) != "running":
            raise self.error(f"the VM stopped in state '{state}'", way_to_run(state)) from None


class Guard(Lookout):
    """Also ends a call at any rollback. `inside` names the speculations that must be open for it.

    The guest may take `patience` seconds to come back from a reboot or a restart of its agent.
    """

    def __init__(
        self,
        monitor: Monitor,
        inside: Collection[int],
        timeout: float | None,
        cancel: threading.Event | None,
        patience: float,
    ) -> None:
        super().__init__(monitor)
        self.inside = inside
        self.patience = patience
        self.when = ", so the command was not started"
        self.limit(timeout, cancel)
        self.before = self.latest = query_status(monitor)
        if ended := set(inside) - {each.id for each in self.before.open}:
            raise self.error(f"speculation {min(ended)} has ended", "Give it a later deadline")

    def limit(self, timeout: float | None, cancel: threading.Event | None = None) -> None:
        """From now on."""
        self._timeout, self._cancel, self._began = timeout, cancel, time.monotonic()

    def look(self) -> Status:
        """Raise unless all that the guest has said so far is still true."""
        self.latest = now = super().look()
        if now.rollback.count != self.before.rollback.count:
            if finding := find_finding(run_state(self.monitor), self.before, now):
                raise self.error(finding.cause, finding.fix)
            raise self.error("the VM rolled back", "If a deadline passed, give a later one")
        if "power-event" in now.waiting:
            raise self.error("the guest powered off or panicked", "See its console")
        return now

    def watch(self) -> Obstacle | None:
        obstacle = super().watch()
        if self._cancel and self._cancel.is_set():
            fix = "Fail the speculation to end it"
            raise self.error("the call was cancelled", fix, CancelledError)
        if self._timeout is not None and time.monotonic() - self._began > self._timeout:
            raise self.error(f"{self._timeout:g} s passed", "Give it more time", GuestTimeoutError)
        return obstacle

    def require_patience(self, since: float, what: str) -> None:
        if time.monotonic() - since > self.patience:
            self.explain_silence()
            raise self.error(
                f"{what} did not come back in {self.patience:g} s",
                "If it only needs longer, give more --patience",
            )


# Makes the guard of one call, from its timeout and its cancel.
Guarded = Callable[[float | None, threading.Event | None], AbstractContextManager[Guard]]
