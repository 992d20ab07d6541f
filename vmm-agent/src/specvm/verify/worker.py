# SPDX-License-Identifier: GPL-2.0-or-later
"""A process in which verifiers run, from the outside and the inside."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.connection import Connection

from specvm.errors import VerifierError
from specvm.verify.verifier import Finding, Hold, State, Verifier
from specvm.verify.view import Epoch

_MAX_FINDINGS = 16
_START_TIMEOUT = 300


@dataclass(frozen=True)
class Job:
    """To check an interval; or to follow it from the state after the interval `previous`.

    A rollback can only lead back to the states after the intervals in `kept`.
    """

    verifier: int
    interval: int
    follows: bool = False
    previous: int = 0
    kept: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    holds: set[Hold] = field(default_factory=set)


class Worker:
    """Does one job at a time. Any trouble raises `VerifierError`."""

    def __init__(self, verifiers: Sequence[Verifier], timeout: float) -> None:
        self.job: Job | None = None
        self.deadline = 0.0
        self._names = [verifier.name for verifier in verifiers]
        self._timeout = timeout
        # A forked child would keep the link open after the controller's death.
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, verifiers), daemon=True)
        with theirs:
            self._process.start()

    def fileno(self) -> int:
        """Readable when there is a verdict, or the process has died."""
        return self._connection.fileno()

    def await_start(self) -> None:
        if not self._connection.poll(_START_TIMEOUT):
            raise self._error(f"did not start within {_START_TIMEOUT} s")
        self._receive()

    def give(self, job: Job, view: int) -> None:
        self.job, self.deadline = job, time.monotonic() + self._timeout
        try:
            self._connection.send(job)
            reduction.send_handle(self._connection, view, self._process.pid)
        except OSError:
            raise self._died() from None

    def take(self) -> tuple[Job, Verdict]:
        verdict = self._receive()
        job, self.job = self.job, None
        assert job
        return job, verdict

    def check_deadline(self) -> None:
        if self.job and time.monotonic() >= self.deadline and not self._connection.poll():
            raise self._error(f"has not answered within {self._timeout:g} s")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _receive(self) -> Verdict:
        try:
            answer: Verdict | str = self._connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if isinstance(answer, str):
            raise self._error(answer)
        return answer

    def _died(self) -> VerifierError:
        self._process.join(1)
        code = self._process.exitcode or 0
        return self._error(f"died of signal {-code}" if code < 0 else f"exited with {code}")

    def _error(self, what: str) -> VerifierError:
        who = f"verifier {self._names[self.job.verifier]}" if self.job else "a worker"
        return VerifierError(f"{who} {what}")


def _serve(connection: Connection, verifiers: Sequence[Verifier]) -> None:
    # A terminal sends it to all, and the controller still needs the last verdicts.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    states: dict[int, State] = {}
    try:
        for verifier in verifiers:
            verifier.start()
        connection.send(Verdict())
        while True:
            job = connection.recv()
            view = reduction.recv_handle(connection)
            interval = Epoch(job.interval, view)
            os.close(view)
            verdict = _run(verifiers[job.verifier], job, interval, states)
            del interval  # or an idle worker would keep its memory
            connection.send(verdict)
    except Exception as error:  # noqa: BLE001
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raised = f"raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        try:
            connection.send(str(error) if isinstance(error, VerifierError) else raised)
        except OSError:
            return


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(verifier: Verifier, job: Job, interval: Epoch, states: dict[int, State]) -> Verdict:
    state = dict(states.get(job.previous, {}))
    verdict = Verdict()
    for result in verifier.follow(interval, state) if job.follows else verifier.check(interval):
        if isinstance(result, Finding):
            verdict.findings.append(result)
        elif isinstance(result, Hold) and job.follows:
            verdict.holds.add(result)
        else:
            raise TypeError(f"its result has a {type(result).__name__}, which is no Finding")
        if len(verdict.findings) == _MAX_FINDINGS:
            break
    if job.follows:
        for id in states.keys() - job.kept:
            del states[id]
        states[job.interval] = state
    return verdict
