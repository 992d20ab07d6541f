# SPDX-License-Identifier: GPL-2.0-or-later
"""xsync beside honest flushes and cache=unsafe, on storage with a set flush latency.

Images and journal are on the lab's file system in memory, where a sync takes the
given time and nothing else is slow. Peers take turns, and only one runs at a time.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.result import Result, progress, summarize_ms
from benchmarks.xsync import applications, requests
from benchmarks.xsync.peers import SPECULATION, Peer, PeerFigures, in_turns
from benchmarks.xsync.requests import Reply

HEADLINE_MS = 10.0


@dataclass(frozen=True)
class Plan:
    latencies_ms: Sequence[float]
    pgbench_scale: int
    application_seconds: float
    application_rounds: int
    burst_writes: int
    short_rounds: int  # of what takes under a second


FULL = Plan((0.1, 1, HEADLINE_MS, 30), 16, 1.5, 3, 3000, 9)
QUICK = Plan((HEADLINE_MS,), 1, 1, 1, 300, 3)


class Comparison(PeerFigures):
    """Runs the parts of the benchmark, and collects their figures."""

    def __init__(self, plan: Plan, peers: Mapping[str, Peer]) -> None:
        super().__init__(peers)
        self.plan = plan

    def burst(self) -> None:
        latency, writes = HEADLINE_MS / 1000, self.plan.burst_writes
        measure = functools.partial(requests.burst, writes=writes)
        fast = self._choose("unsafe", "xsync", "eager")
        in_turns(fast, 1, latency, measure)
        runs = in_turns(fast, self.plan.short_rounds, latency, measure)
        runs |= in_turns(self._choose("honest"), 1, latency, measure)
        self.record(f"burst_of_{writes}_at_{HEADLINE_MS:g}ms", _summaries(runs))
        seconds = _medians({name: [run.seconds for run in each] for name, each in runs.items()})
        syncs = _medians({name: [run.syncs for run in each] for name, each in runs.items()})
        for other in ("unsafe", "honest", "eager"):
            self.ratios[f"burst_vs_{other}"] = seconds[other] / seconds["xsync"]
        self.ratios["burst_syncs_saved_vs_eager"] = syncs["eager"] / syncs["xsync"]

    def waiting_client(self) -> None:
        ratios = []
        for ms in self.plan.latencies_ms:
            replies = self._converse(["honest", "xsync"], ms, requests.commits)
            self.record(f"waiting_client_at_{ms:g}ms", _summaries(replies))
            means = {
                name: statistics.mean(reply.seconds for reply in each)
                for name, each in replies.items()
            }
            ratios.append(means["honest"] / means["xsync"])
            self.ratios[f"waiting_client_at_{ms:g}ms_vs_honest"] = ratios[-1]
        self.ratios["waiting_client_worst_vs_honest"] = min(ratios)

    def reply_delay(self) -> None:
        """What a reply that needs no disk loses to the gate, alone and beside a busy flusher."""

        def beside_flusher(peer: Peer, seconds: float) -> list[Reply]:
            with requests.flushing(peer):
                return requests.pings(peer, seconds)

        idle = self._converse(["honest", "xsync"], HEADLINE_MS, requests.pings)
        self._record_delay("reply_when_idle", idle, "honest")
        for ms in self.plan.latencies_ms:
            replies = self._converse(["unsafe", "xsync", "eager"], ms, beside_flusher)
            self._record_delay(f"reply_beside_flusher_at_{ms:g}ms", replies, "unsafe")

    def sequential(self) -> None:
        peers = self._choose("honest", "xsync")
        runs = in_turns(peers, self.plan.short_rounds, HEADLINE_MS / 1000, requests.sequential)
        rates = _medians(runs)
        self.record("sequential_mib_per_second", _rounded(rates))
        self.ratios["sequential_vs_stock"] = rates["xsync"] / rates["honest"]

    def applications(self) -> None:
        in_turns(list(self._peers.values()), 1, 0, applications.prepare)
        usual = ["honest", "unsafe", "xsync"]
        self._application("fio", applications.fio, [*usual, "eager"])
        self._application("sqlite", applications.sqlite, [*usual, "eager"])
        self._application("postmark", applications.postmark, usual)
        for clients in (1, 16):
            with ExitStack() as stack:
                self._application(f"pgbench{clients}", applications.Pgbench(stack, clients), usual)

    def _application(
        self, name: str, program: Callable[[Peer, float], float], names: Sequence[str]
    ) -> None:
        def measure(peer: Peer) -> float:
            return program(peer, self.plan.application_seconds)

        peers = self._choose(*names)
        # The emulator translates the program's code in this run.
        in_turns(peers, 1, 0, lambda peer: program(peer, 1))
        for ms in self.plan.latencies_ms:
            rates = _medians(in_turns(peers, self.plan.application_rounds, ms / 1000, measure))
            self.record(f"{name}_at_{ms:g}ms_per_second", _rounded(rates))
            for other in ("honest", "unsafe"):
                self.ratios[f"{name}_at_{ms:g}ms_vs_{other}"] = rates["xsync"] / rates[other]

    def _converse(
        self, names: Sequence[str], ms: float, client: Callable[[Peer, float], list[Reply]]
    ) -> dict[str, list[Reply]]:
        peers = self._choose(*names)
        in_turns(peers, 1, 0, lambda peer: client(peer, 0.1))
        runs = in_turns(peers, self.plan.short_rounds, ms / 1000, lambda peer: client(peer, 0.25))
        return {name: [reply for run in each for reply in run] for name, each in runs.items()}

    def _record_delay(self, name: str, replies: Mapping[str, list[Reply]], base: str) -> None:
        medians = _medians({peer: [r.seconds for r in each] for peer, each in replies.items()})
        added = round((medians["xsync"] - medians[base]) * 1000, 3)
        self.record(name, {**_summaries(replies), "added_ms": added})


def _medians(samples: Mapping[str, Iterable[float]]) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in samples.items()}


def _rounded(rates: Mapping[str, float]) -> dict[str, float]:
    return {name: round(rate, 1) for name, rate in rates.items()}


def _summaries(replies: Mapping[str, Sequence[Reply]]) -> dict[str, object]:
    return {
        name: {
            **summarize_ms([reply.seconds for reply in each]),
            "mean_syncs": round(statistics.mean(reply.syncs for reply in each), 2),
            "max_syncs": max(reply.syncs for reply in each),
        }
        for name, each in replies.items()
    }


def run(quick: bool) -> Result:
    plan = QUICK if quick else FULL
    with tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder, ExitStack() as stack:
        peers = {}
        for name in SPECULATION:
            progress(f"booting the peer '{name}'")
            peers[name] = Peer(stack, name, Path(folder), plan.pgbench_scale)
        comparison = Comparison(plan, peers)
        comparison.burst()
        comparison.waiting_client()
        comparison.reply_delay()
        comparison.sequential()
        comparison.applications()
    return Result(comparison.ratios, {"pgbench_scale": plan.pgbench_scale, **comparison.details})
