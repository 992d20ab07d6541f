# SPDX-License-Identifier: GPL-2.0-or-later
"""Loads within speculations, in turns with the same machine without the object."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.loads import jobs
from benchmarks.loads.plan import Plan
from benchmarks.result import Figures, alternating, by_turn, seconds_for, summarize_ms
from lab.host import PATIENCE, LabError
from lab.hosts.cluster import Cluster
from lab.machines.vm import LabVM, held_items

COMMIT_SECONDS = 0.01


@contextmanager
def _committing_often(vm: LabVM) -> Iterator[None]:
    """One speculation is always open, since each begins before the last one commits."""
    done = threading.Event()

    def renew() -> None:
        older = vm.begin()
        while not done.wait(COMMIT_SECONDS):
            newer = vm.begin()
            older.commit()
            older = newer
        older.commit()

    with ThreadPoolExecutor(1) as pool:
        renewing = pool.submit(renew)
        try:
            yield
        finally:
            done.set()
        renewing.result()


def _sequential(pair: Cluster, mib: int) -> float:
    with pair.primary.speculate():
        rate = jobs.sequential(pair, mib)
    # Leaves the peer's turn no write-back to compete with.
    pair.primary.qmp("stop")
    pair.primary.qmp("cont")
    return rate


def _tcp_in(pair: Cluster, seconds: float) -> float:
    with _committing_often(pair.primary):
        return jobs.tcp_in(pair, seconds)


def _longest_silence(vm: LabVM, packets: int) -> float:
    """Of the monitor, from the commit of so many small packets until all have left."""

    attempt = vm.begin()
    vm.agent.call("say", "lan", "small", packets, timeout=10 * PATIENCE)
    if (left := held_items(vm, "lan")) < packets * 0.99:
        raise LabError(f"only {left} of {packets} packets are held")
    silences = [seconds_for(attempt.commit)]
    while left:
        asked = time.perf_counter()
        left = held_items(vm, "lan")
        silences.append(time.perf_counter() - asked)
    return max(silences)


def _compare(
    figures: Figures, plan: Plan, name: str, ours: Callable[[], float], stock: Callable[[], float]
) -> None:
    peers = {"ours": ours, "stock": stock}
    rates = defaultdict(list)
    # The emulator translates the job's code in this run, and the image gets its blocks.
    for job in peers.values():
        job()
    for peer in alternating(list(peers), plan.rounds):
        rates[peer].append(peers[peer]())
    figures.ratios[name] = by_turn(rates["ours"], rates["stock"])
    figures.record(name, {peer: round(statistics.median(each), 1) for peer, each in rates.items()})


def measure(figures: Figures, plan: Plan) -> None:
    with jobs.loaded_cluster({}) as ours, jobs.loaded_cluster(None) as stock:
        _compare(
            figures,
            plan,
            "speculative_sequential",
            lambda: _sequential(ours, plan.written_mib),
            lambda: jobs.sequential(stock, plan.written_mib),
        )
        _compare(
            figures,
            plan,
            "speculative_tcp_in",
            lambda: _tcp_in(ours, plan.seconds),
            lambda: jobs.tcp_in(stock, plan.seconds),
        )
        ours.primary.agent.call("serve", "lan")
        silence = _longest_silence(ours.primary, plan.packets)
        figures.record("silence_after_commit", {"packets": plan.packets, **summarize_ms([silence])})
