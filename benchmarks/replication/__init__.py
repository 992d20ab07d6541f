# SPDX-License-Identifier: GPL-2.0-or-later
"""Replication beside the same VM unprotected, with fixed epochs as in Remus, and COLO.

Client, primary and standby share this machine's cores, so the standby's work counts
against the primary. A link's time is that of a round trip.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.replication import colo, far, requests, resync, workloads
from benchmarks.replication.modes import FIXED, OURS, UNPROTECTED, Mode, running_in
from benchmarks.replication.requests import DIFFERING, IDENTICAL, PORT
from benchmarks.result import Figures, Result, alternating, summarize_ms
from lab.hosts.cluster import Cluster, cluster
from lab.machines.machine import Machine
from lab.machines.memory import guest_memory, host_memory
from lab.network.lan import LanNic
from lab.network.lines import Lines

SMALL = Machine(memory_mib=256, devices=[LanNic("lan")])
LINKS_MS = (0, 1, 10)

# Medians of replies that differ by less cannot be told apart.
_RESOLUTION_SECONDS = 0.0001


@dataclass(frozen=True)
class Plan:
    rounds: int
    requests: int  # of each kind, in a round
    takeovers: int
    compiled_files: int
    pgbench_seconds: int
    disk_mib: int


FULL = Plan(rounds=3, requests=50, takeovers=5, compiled_files=4, pgbench_seconds=5, disk_mib=1000)
QUICK = Plan(rounds=1, requests=20, takeovers=1, compiled_files=1, pgbench_seconds=3, disk_mib=500)


class Comparison(Figures):
    """Runs the parts of the benchmark, and collects their figures."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self._medians: dict[tuple[Mode, str], float] = {}

    def latency(self, pair: Cluster, client: Lines, links_ms: Sequence[int] = LINKS_MS) -> None:
        protected = [Mode(scheme, ms) for ms in links_ms for scheme in ("ours", "fixed")]
        replies: dict[tuple[Mode, str], list[float]] = defaultdict(list)
        for mode in alternating([UNPROTECTED, *protected], self.plan.rounds):
            with running_in(mode, pair):
                requests.warm_up(client)
                # Only COLO cares what the reply is, and it is compared on the direct link.
                for request in (
                    (IDENTICAL, DIFFERING) if mode in (UNPROTECTED, OURS) else [IDENTICAL]
                ):
                    replies[mode, request] += requests.at_random(
                        client, request, self.plan.requests
                    )
        medians = self._medians = {key: statistics.median(each) for key, each in replies.items()}
        for (mode, request), each in replies.items():
            added = round((medians[mode, request] - medians[UNPROTECTED, request]) * 1000, 3)
            name = f"reply_{mode}" + ("_differing" if request == DIFFERING else "")
            self.record(name, {**summarize_ms(each), "added_ms": added})
        self.ratios["reply_vs_unprotected"] = (
            medians[UNPROTECTED, IDENTICAL] / medians[OURS, IDENTICAL]
        )
        plain = medians[UNPROTECTED, IDENTICAL]
        self.ratios["latency_vs_fixed_epochs"] = (medians[FIXED, IDENTICAL] - plain) / max(
            medians[OURS, IDENTICAL] - plain, _RESOLUTION_SECONDS
        )
        for ms in links_ms:
            ours, fixed = (medians[Mode(scheme, ms), IDENTICAL] for scheme in ("ours", "fixed"))
            self.ratios[f"reply_at_{ms}ms_vs_fixed_epochs"] = fixed / ours

    def takeover(self, pair: Cluster, client: Lines) -> None:
        ways = {
            "takeover_to_reply": requests.manual_takeover,
            "killed_primary_to_reply": requests.killed_primary,
            "silent_primary_to_reply": requests.silent_primary,
        }
        for name, measure in ways.items():
            self.record(
                name, summarize_ms([measure(pair, client) for _ in range(self.plan.takeovers)])
            )

    def colo(self) -> None:
        trial = colo.Trial()
        for _ in range(self.plan.rounds):
            trial.run(SMALL, self.plan.requests)
        self.record("colo", trial.figures())
        for name, request in colo.REQUESTS.items():
            if replies := trial.replies[name]:
                ratio = statistics.median(replies) / self._medians[OURS, request]
                self.ratios[f"{name}_reply_vs_colo"] = ratio

    def workloads(self, pair: Cluster) -> None:
        # The emulator translates the programs' code in these runs.
        workloads.compile_sources(pair, self.plan.compiled_files)
        workloads.pgbench(pair, self.plan.pgbench_seconds)
        compiles: dict[Mode, list[float]] = defaultdict(list)
        rates: dict[Mode, list[float]] = defaultdict(list)
        traffic: dict[Mode, list[dict[str, float]]] = defaultdict(list)
        memory = []
        for mode in alternating([UNPROTECTED, OURS, FIXED], self.plan.rounds):
            with running_in(mode, pair):
                compiles[mode].append(workloads.compile_sources(pair, self.plan.compiled_files))
                before = _totals(pair)
                rates[mode].append(workloads.pgbench(pair, self.plan.pgbench_seconds))
                if mode != UNPROTECTED:
                    traffic[mode].append({key: n - before[key] for key, n in _totals(pair).items()})
                if mode == OURS:
                    vms = (pair.primary, pair.standby)
                    memory.append((guest_memory(pair.primary), *map(host_memory, vms)))

        seconds = {mode: statistics.median(each) for mode, each in compiles.items()}
        rate = {mode: statistics.median(each) for mode, each in rates.items()}
        self.record("compile_seconds", {str(mode): round(n, 2) for mode, n in seconds.items()})
        self.record("pgbench_per_second", {str(mode): round(n, 1) for mode, n in rate.items()})
        for other, name in ((UNPROTECTED, "unprotected"), (FIXED, "fixed_epochs")):
            self.ratios[f"compile_vs_{name}"] = seconds[other] / seconds[OURS]
            self.ratios[f"pgbench_vs_{name}"] = rate[OURS] / rate[other]
        for mode, runs in traffic.items():
            sums = {key: round(sum(run[key] for run in runs), 3) for key in runs[0]}
            self.record(f"pgbench_traffic_{mode}", sums)
            if mode == OURS:
                self.ratios["dirty_pages_over_wire_bytes"] = sums["ram_bytes"] / sums["wire_bytes"]
        self._memory(pair, *(max(each) for each in zip(*memory, strict=True)))

    def _memory(self, pair: Cluster, guest: int, primary: int, standby: int) -> None:
        """The standby's whole process is set against the guest's RAM alone."""
        sizes = {"guest": guest, "primary_process": primary, "standby_process": standby}
        sizes["unprotected_process"] = host_memory(pair.primary)
        mib = {name: size >> 20 for name, size in sizes.items()}
        self.record("memory_mib", {"guest_ram_size": pair.machine.memory_mib, **mib})
        self.ratios["guest_memory_over_standby"] = guest / standby


def _totals(pair: Cluster) -> dict[str, float]:
    counters = pair.primary.status().replication.counters
    return {"seconds": time.monotonic(), **(asdict(counters) if counters else {})}


@contextmanager
def serving_pair() -> Iterator[tuple[Cluster, Lines]]:
    """The small guest, not protected yet, and a client of its service."""
    with cluster(SMALL) as pair:
        pair.primary.agent.call("serve", PORT)
        yield pair, pair.connect(PORT)


def run(quick: bool) -> Result:
    comparison = Comparison(QUICK if quick else FULL)
    with serving_pair() as (pair, client):
        comparison.latency(pair, client)
        comparison.takeover(pair, client)
    comparison.colo()
    with tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder:
        with workloads.workload_cluster(Path(folder)) as pair:
            comparison.workloads(pair)
        resync.measure(comparison, Path(folder), comparison.plan.disk_mib, comparison.plan.rounds)
        far.measure(comparison, Path(folder), 2 * comparison.plan.pgbench_seconds)
    return Result(comparison.ratios, comparison.details)
