# SPDX-License-Identifier: GPL-2.0-or-later
"""Turns the workers' verdicts into QEMU's. `verify/verify.c` lists the messages."""

import math
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Literal, Self

from specvm.errors import DisconnectedError, Error, VerifierError
from specvm.qemu.link import Link, Message
from specvm.qemu.monitor import Monitor
from specvm.verify import evidence
from specvm.verify.evidence import Incident
from specvm.verify.pool import Pool
from specvm.verify.verifier import Finding, Hold, Verifier
from specvm.verify.worker import Job, Verdict

MAX_AHEAD = 64
MAX_WORKERS = 64
RECURS_WITHIN = 60

_INTERVAL, _UNDONE, _ENDED, _CHECKED, _PASS, _FOUND, _FINISH, _CUT = range(1, 9)
_LONGEST_POLL = 3600

Ending = Literal["finished", "unverified", "exited"]


@dataclass(frozen=True)
class Settings:
    """docs/verify.md describes them. Times are in seconds."""

    interval: float = 0.1
    epoch_size: int = 16 << 20
    ahead: int = 4
    workers: int = max(1, min(len(os.sched_getaffinity(0)) - 1, 4))
    timeout: float = 60
    hold: float = 1
    exempt: Sequence[str] = ()
    evidence: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for holds, rule in (
            (0.001 <= self.interval <= 60, "the interval must be from 1 ms to 1 min"),
            (64 << 10 <= self.epoch_size < 1 << 63, "the epoch size must be at least 64K"),
            (0 <= self.ahead <= MAX_AHEAD, f"ahead must be from 0 to {MAX_AHEAD}"),
            (0 < self.workers <= MAX_WORKERS, f"workers must be from 1 to {MAX_WORKERS}"),
            (self.timeout > 0, "the timeout must be more than 0"),
            (self.hold >= 0, "the time to hold must not be negative"),
        ):
            if not holds:
                raise ValueError(rule)


@dataclass
class _Pending:
    """An interval that has not passed."""

    id: int
    view: int
    verdicts_due: int
    arrived: float
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    holds: set[tuple[str, Hold]] = field(default_factory=set)
    is_checked: bool = False
    incident: Incident | None = None  # once the rollback has been asked for

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.findings) or not self.is_checked


class Controller:
    """From `VM.verify`. The VM runs in intervals, and none passes but through `run`.

    A `with` block does `run` in a thread, and `finish` at its end. If the block raises, or
    the controller is closed unfinished, the VM waits for another one.
    """

    def __init__(
        self,
        monitor: Monitor,
        verifiers: Sequence[Verifier],
        settings: Settings,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        if not verifiers:
            raise ValueError("give at least one verifier")
        self._name = monitor.name
        self._names = [verifier.name for verifier in verifiers]
        self._hold = settings.hold
        self._on_incident = on_incident
        self._folder = evidence.prepare_folder(settings.evidence)
        self._pending: dict[int, _Pending] = {}  # in order
        self._holds: set[tuple[str, Hold]] = set()  # as of the last interval that was checked
        self._seen_until = 0.0  # when that interval arrived
        self._cut_time = math.inf  # when a hold runs out, and needs one more interval to end
        self._has_asked_cut = False
        self._last_found: dict[tuple[str, str], float] = {}
        self._has_progressed = True  # since the last finding
        self._wants_finish = self._is_finishing = False
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        with ExitStack() as stack:
            self._attach(stack, monitor, verifiers, settings)
            self._resources = stack.pop_all()

    def _attach(
        self, stack: ExitStack, monitor: Monitor, verifiers: Sequence[Verifier], settings: Settings
    ) -> None:
        wake, waker = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._wake = stack.enter_context(os.fdopen(wake, "rb", 0))
        self._waker = stack.enter_context(os.fdopen(waker, "wb", 0))
        try:
            self._pool = Pool(verifiers, settings.workers, settings.timeout)
        except VerifierError as error:
            raise VerifierError(f"{self._name}: {error}. Nothing has changed.") from None
        stack.callback(self._pool.close)
        stack.callback(self._forget_from, 0)
        arguments = {
            "verifiers": self._names,
            "exempt": list(settings.exempt),
            "interval-ms": round(settings.interval * 1000),
            "epoch-size": settings.epoch_size,
            "ahead": settings.ahead,
            "workers": settings.workers,
        }
        self._link = stack.enter_context(Link.open(monitor, "speculation-verify", arguments))

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._run_in_thread, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        assert self._thread
        if kind is None:
            self.finish()
        else:
            self._link.shut_down()
        self._thread.join()
        if self._failure and kind is None:
            raise self._failure

    def run(self) -> Ending:
        """Verify until `finish`, `VM.unverify` or QEMU's exit; then close.

        After a `VerifierError`, or any other, the VM waits and nothing unchecked has left.
        """
        try:
            while not (ending := self._step()):
                pass
        except DisconnectedError:
            return self._last_word()
        except VerifierError as error:
            raise VerifierError(
                f"{self._name}: {error}. Nothing unchecked has left, and the VM waits for "
                "'specvm verify' or 'specvm unverify'."
            ) from None
        finally:
            self.close()
        return ending

    def finish(self) -> None:
        """Have `run` check what is left, and end verification. For any thread or signal."""
        self._wants_finish = True
        with suppress(ValueError, OSError):  # it has ended already
            self._waker.write(b"!")

    def close(self) -> None:
        self._resources.close()

    def _run_in_thread(self) -> None:
        try:
            self.run()
        except Exception as error:  # noqa: BLE001
            self._failure = error

    def _step(self) -> Ending | None:
        ready = self._wait()
        if self._wake.fileno() in ready:
            self._wake.read()
        if self._wants_finish and not self._is_finishing:
            self._is_finishing = True
            self._send(_FINISH)
        while self._link.fileno() in ready and (message := self._link.receive(0)):
            if message.type == _ENDED:
                return self._ended()
            self._take_message(message)
        for worker in self._pool.workers:
            if worker.fileno() in ready:
                self._take_verdict(*worker.take())
            worker.check_deadline()
        self._pool.dispatch()
        self._judge()
        return None

    def _ended(self) -> Ending:
        return "finished" if self._is_finishing else "unverified"

    def _last_word(self) -> Ending:
        """A verdict may have crossed the message that verification has ended."""
        with suppress(DisconnectedError):
            while message := self._link.receive(0):
                if message.type == _ENDED:
                    return self._ended()
                self._take_message(message)
        return "exited"

    def _wait(self) -> set[int]:
        times = [worker.deadline for worker in self._pool.workers if worker.job]
        timeout = min(min([self._cut_time, *times]) - time.monotonic(), _LONGEST_POLL)
        poll = select.poll()
        poll.register(self._wake, select.POLLIN)
        poll.register(self._link, select.POLLIN)
        for worker in self._pool.workers:
            poll.register(worker, select.POLLIN)
        return {fd for fd, _ in poll.poll(max(timeout, 0) * 1000)}

    def _send(self, type: int, *numbers: int) -> None:
        self._link.send(type, struct.pack(f"<{len(numbers)}Q", *numbers))

    def _take_message(self, message: Message) -> None:
        numbers = [number for (number,) in struct.iter_unpack("<Q", message.payload)]
        self._has_asked_cut = False
        if message.type == _INTERVAL:
            (id, previous, *kept), (view,) = numbers, message.fds
            due = self._pool.add(id, view, previous, frozenset(kept))
            self._pending[id] = _Pending(id, view, due, time.monotonic())
        elif message.type == _UNDONE:
            self._take_rollback(numbers[0])
        else:
            raise Error(f"{self._name}: QEMU is newer than this specvm. Install the same release.")

    def _take_rollback(self, first: int) -> None:
        """Only now is an incident over: input that came earlier has been dropped."""
        incidents = [each.incident for each in self._pending.values() if each.id >= first]
        self._forget_from(first)
        for incident in incidents:
            if incident and self._on_incident:
                self._on_incident(incident)

    def _forget_from(self, first: int) -> None:
        self._pool.cancel_from(first)
        for id in [id for id in self._pending if id >= first]:
            os.close(self._pending.pop(id).view)
        checked = [interval for interval in self._pending.values() if interval.is_checked]
        self._holds = checked[-1].holds if checked else set()

    def _take_verdict(self, job: Job, verdict: Verdict) -> None:
        if interval := self._pending.get(job.interval):
            interval.verdicts_due -= 1
            name = self._names[job.verifier]
            interval.findings += [(name, each) for each in verdict.findings]
            interval.holds |= {(name, each) for each in verdict.holds}

    def _judge(self) -> None:
        newly_checked = self._note_checked()
        passed = 0
        for interval in list(self._pending.values()):
            if not self._may_pass(interval):
                break
            passed = interval.id
            os.close(self._pending.pop(passed).view)
        if passed:
            self._has_progressed = True
            self._send(_PASS, passed)
        if newly_checked > passed:
            self._send(_CHECKED, newly_checked)
        # Only now, or the rollback would take clean intervals with it.
        first = next((each for each in self._pending.values() if each.is_in_doubt), None)
        if first and first.findings and not any(each.incident for each in self._pending.values()):
            self._reject(first)
        self._pursue_hold()

    def _note_checked(self) -> int:
        """Goes on in order, up to a finding. Returns the newest clean interval, or 0."""
        newest = 0
        for interval in self._pending.values():
            if interval.findings or interval.verdicts_due:
                break
            if not interval.is_checked:
                interval.is_checked, newest = True, interval.id
                self._holds, self._seen_until = interval.holds, interval.arrived
        return newest

    def _may_pass(self, interval: _Pending) -> bool:
        """A hold lasts until all that the VM did in its time has been checked."""
        if interval.is_in_doubt:
            return False
        holds = [(name, hold) for name, hold in self._holds if hold.epoch == interval.id]
        if holds and self._seen_until < interval.arrived + self._hold:
            return False
        interval.findings += [(name, hold.otherwise) for name, hold in holds if hold.otherwise]
        return not interval.findings

    def _pursue_hold(self) -> None:
        """Sees to it that an interval closes when the oldest one has been held long enough."""
        self._cut_time = math.inf
        intervals = list(self._pending.values())
        if self._has_asked_cut or not intervals or intervals[0].is_in_doubt:
            return
        end = intervals[0].arrived + self._hold
        if time.monotonic() < end:
            self._cut_time = end
        elif intervals[-1].arrived < end:
            self._has_asked_cut = True
            self._send(_CUT)

    def _reject(self, interval: _Pending) -> None:
        now = time.monotonic()
        rules = {(name, finding.rule): now for name, finding in interval.findings}
        recent = {rule: at for rule, at in self._last_found.items() if now - at < RECURS_WITHIN}
        recurs = not self._has_progressed or bool(rules.keys() & recent.keys())
        self._last_found, self._has_progressed = recent | rules, False
        # After the end, nothing would stop a second attempt.
        pause = recurs or self._is_finishing
        self._send(_FOUND, interval.id, pause)
        incident = Incident(interval.id, tuple(dict.fromkeys(interval.findings)), pause)
        interval.incident = evidence.save(incident, self._name, interval.view, self._folder)
