# SPDX-License-Identifier: GPL-2.0-or-later
"""Shares the intervals out among the workers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from specvm.verify.verifier import Verifier
from specvm.verify.worker import Job, Worker


@dataclass
class _Line:
    """Jobs, each with its view's descriptor, that any of these workers may do."""

    verifiers: list[int]
    follows: bool
    workers: list[Worker] = field(default_factory=list)
    jobs: deque[tuple[Job, int]] = field(default_factory=deque)


def _overrides(verifier: Verifier, method: str) -> bool:
    return getattr(type(verifier), method) is not getattr(Verifier, method)


class Pool:
    """`size` workers for all checks, and one for each verifier that follows the intervals."""

    def __init__(self, verifiers: Sequence[Verifier], size: int, timeout: float) -> None:
        checking = [n for n, each in enumerate(verifiers) if _overrides(each, "check")]
        following = [n for n, each in enumerate(verifiers) if _overrides(each, "follow")]
        for n, verifier in enumerate(verifiers):
            if n not in checking + following:
                raise ValueError(f"verifier {verifier.name} has neither check() nor follow()")
        self._lines = [_Line([n], follows=True) for n in following]
        if checking:
            self._lines.append(_Line(checking, follows=False))
        self.workers: list[Worker] = []
        try:
            for line in self._lines:
                for _ in range(1 if line.follows else size):
                    line.workers.append(Worker(verifiers, timeout))
                    self.workers.append(line.workers[-1])
            for worker in self.workers:
                worker.await_start()
        except BaseException:
            self.close()
            raise

    def add(self, interval: int, view: int, previous: int, kept: frozenset[int]) -> int:
        """Returns how many verdicts will come. `view` must stay open until then."""
        for line in self._lines:
            for n in line.verifiers:
                job = Job(n, interval, True, previous, kept) if line.follows else Job(n, interval)
                line.jobs.append((job, view))
        return sum(len(line.verifiers) for line in self._lines)

    def cancel_from(self, interval: int) -> None:
        """Jobs that are under way still give their verdicts."""
        for line in self._lines:
            while line.jobs and line.jobs[-1][0].interval >= interval:
                line.jobs.pop()

    def dispatch(self) -> None:
        for line in self._lines:
            for worker in line.workers:
                if line.jobs and not worker.job:
                    worker.give(*line.jobs.popleft())

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()
