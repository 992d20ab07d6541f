# SPDX-License-Identifier: GPL-2.0-or-later
"""Reads from a replicated service: predicts with the first reply, and answers with a quorum's."""

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Self

from specvm.predict.origin import DEFAULT_TIMEOUT, Origin, read_url
from specvm.predict.resolver import (
    Guess,
    Options,
    RefusedError,
    ResolveError,
    Resolver,
    check_options,
)
from specvm.units import parse_duration

_MAX_BACKLOG = 1024


class _Replica:
    """Has threads of its own, so that one that hangs holds up no other."""

    def __init__(self, origin: Origin, concurrency: int) -> None:
        self._origin = origin
        self._workers = ThreadPoolExecutor(concurrency, "replica")
        self._room = threading.Semaphore(_MAX_BACKLOG)

    def read(self, path: str, is_over: threading.Event) -> Future[bytes]:
        if self._room.acquire(blocking=False):
            return self._workers.submit(self._read, path, is_over)
        refused: Future[bytes] = Future()
        refused.set_exception(ResolveError(f"{self._origin.url}: it is too far behind"))
        return refused

    def close(self) -> None:
        self._workers.shutdown(wait=False)
        self._origin.close()

    def _read(self, path: str, is_over: threading.Event) -> bytes:
        self._room.release()
        if is_over.is_set():
            raise ResolveError(f"{self._origin.url}: the others have decided")
        reply = self._origin.get(self._origin.path + path, {"Cache-Control": "no-cache"})
        return self._origin.body(reply)


class Quorum(Resolver):
    """The question is a path to GET below each of `replicas`. `quorum` defaults to a majority."""

    only_reads = True

    def __init__(
        self,
        replicas: Sequence[str],
        *,
        quorum: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if not replicas or isinstance(replicas, str):
            raise ValueError("name each of the service's replicas: replica=URL")
        origins = [Origin(url, timeout) for url in replicas]
        if len({each.identity for each in origins}) < len(origins):
            raise ValueError("a replica is named twice, and would vote twice")
        self._quorum = len(origins) // 2 + 1 if quorum is None else quorum
        if not 1 <= self._quorum <= len(origins):
            raise ValueError(f"a quorum of {len(origins)} replicas is from 1 to {len(origins)}")
        self._replicas = [_Replica(each, self.concurrency) for each in origins]

    @classmethod
    def from_options(cls, options: Options) -> Self:
        check_options(options, "replica", "quorum", "timeout")
        quorum = options.get("quorum", [None])[-1]
        if quorum is not None and not quorum.isdecimal():
            raise ValueError(f"quorum={quorum} is no number of replicas")
        return cls(
            options.get("replica", ()),
            quorum=None if quorum is None else int(quorum),
            timeout=parse_duration(options.get("timeout", [str(DEFAULT_TIMEOUT)])[-1]),
        )

    def resolve(self, question: bytes, guess: Guess) -> bytes:
        path = read_url(question)
        if not path.startswith("/"):
            raise RefusedError("it takes a path, which begins with '/'")
        is_over = threading.Event()
        reads = [replica.read(path, is_over) for replica in self._replicas]
        votes: Counter[bytes] = Counter()
        failures = []
        try:
            for done, read in enumerate(as_completed(reads), start=1):
                try:
                    reply = read.result()
                except ResolveError as error:
                    failures.append(str(error))
                else:
                    votes[reply] += 1
                    if votes[reply] == self._quorum:
                        return reply
                    guess(reply)
                if max(votes.values(), default=0) + len(reads) - done < self._quorum:
                    break
        finally:
            is_over.set()
        raise ResolveError("; ".join([f"no {self._quorum} replicas agree", *failures]))

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()
