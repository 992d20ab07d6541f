# SPDX-License-Identifier: GPL-2.0-or-later
"""Each load on a protected VM, in turns with the same VM unprotected."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from benchmarks.loads import jobs
from benchmarks.loads.cpu import CpuUse
from benchmarks.loads.plan import Plan
from benchmarks.replication import workloads
from benchmarks.replication.modes import OURS, UNPROTECTED, Mode, running_in
from benchmarks.result import Figures, alternating, by_turn, summarize_ms
from lab.hosts.cluster import Cluster

SCRIBBLED_MIB = (64, 128)


def _compare(
    figures: Figures, plan: Plan, pair: Cluster, name: str, job: Callable[[Mode], float]
) -> None:
    rates: dict[Mode, list[float]] = defaultdict(list)
    uses: dict[Mode, CpuUse] = defaultdict(CpuUse)
    for mode in alternating([UNPROTECTED, OURS], plan.rounds):
        with running_in(mode, pair):
            standby = {"standby": pair.standby} if mode == OURS else {}
            with uses[mode].counting(primary=pair.primary, **standby):
                rates[mode].append(job(mode))
    figures.ratios[f"protected_{name}"] = by_turn(rates[OURS], rates[UNPROTECTED])
    figures.record(
        f"protected_{name}",
        {
            str(mode): {"per_second": round(statistics.median(each), 1), **uses[mode].seconds()}
            for mode, each in rates.items()
        },
    )


def _scribble(figures: Figures, plan: Plan, pair: Cluster, mib: int) -> None:
    replies: dict[Mode, list[float]] = defaultdict(list)
    pair.primary.agent.call("hold", mib)
    _compare(
        figures,
        plan,
        pair,
        f"scribble_{mib}",
        lambda mode: jobs.scribble(pair, plan.seconds, replies[mode]),
    )
    figures.record(
        f"reply_beside_scribble_{mib}", {str(mode): summarize_ms(s) for mode, s in replies.items()}
    )


def measure(figures: Figures, plan: Plan) -> None:
    with jobs.loaded_cluster({}) as pair:
        loads: dict[str, Callable[[Mode], float]] = {
            "connections": lambda _: jobs.connections(pair, plan.seconds),
            "tcp_out": lambda _: jobs.tcp_out(pair, plan.seconds),
            "tcp_in": lambda _: jobs.tcp_in(pair, plan.seconds),
            "sequential": lambda _: jobs.sequential(pair, plan.written_mib),
        }
        for name, job in loads.items():
            # The emulator translates the job's code in this run, and the image gets its blocks.
            job(UNPROTECTED)
            _compare(figures, plan, pair, name, job)
    # With an empty disk, which each first sync would copy.
    with jobs.loaded_cluster({}) as pair:
        for mib in SCRIBBLED_MIB:
            _scribble(figures, plan, pair, mib)
    with (
        tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder,
        workloads.workload_cluster(Path(folder)) as pair,
    ):
        seconds = 2 * plan.seconds
        workloads.pgbench(pair, seconds)
        _compare(figures, plan, pair, "pgbench", lambda _: workloads.pgbench(pair, seconds))
