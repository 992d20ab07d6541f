# SPDX-License-Identifier: GPL-2.0-or-later
"""The headline ratios in one run, on the guests and jobs of the other benchmarks."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import checkpoint, replication
from benchmarks.replication import workloads
from benchmarks.replication.modes import OURS, UNPROTECTED, running_in
from benchmarks.result import Figures, Result, alternating, by_turn, progress, summarize_ms
from benchmarks.summary import idle
from lab import host
from lab.guests.initramfs import static_program

_IDLE_SECONDS = 0.005


@dataclass(frozen=True)
class Plan:
    checkpoints: checkpoint.Plan
    idle: idle.Plan
    replies: replication.Plan
    compile_rounds: int


FULL = Plan(checkpoint.FULL, idle.FULL, replication.FULL, compile_rounds=9)
QUICK = Plan(checkpoint.QUICK, idle.QUICK, replication.QUICK, compile_rounds=1)


class Summary(Figures):
    """Runs the parts of the benchmark, and collects their figures."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan

    def checkpoints(self) -> None:
        plan = self.plan.checkpoints
        point, rounds = plan.headline, plan.rounds[plan.headline]
        with checkpoint.filled_guest(point.ram_mib, speculation=True) as vm:
            # The first speculation makes RAM copy-on-write, and copies nothing.
            vm.begin().commit()
            ours = checkpoint.measure_rounds(vm, point, rounds)
            for _ in range(rounds):
                ours.seconds["idle_pause"].append(checkpoint.idle_pause(vm, _IDLE_SECONDS))
                with ours.timing("empty_command"):
                    vm.qmp("query-status")
        peer = checkpoint.measure_snapshots(plan, [point])[point]
        peer.seconds["memcpy"] = _plain_copies(point, rounds)
        self.record("checkpoint", checkpoint.describe(point, ours, peer))
        self.ratios["pause_vs_copy"] = peer.median("memcpy") / ours.median("pause")
        self.ratios |= checkpoint.against_snapshots(ours, peer)

    def idle(self) -> None:
        turns = idle.measure(self.plan.idle)
        for job, seconds in turns.items():
            self.record(f"idle_{job}", {peer: summarize_ms(s) for peer, s in seconds.items()})
            self.ratios[f"idle_{job}_vs_stock"] = by_turn(seconds["stock"], seconds["ours"])
        self.ratios["idle_throughput"] = min(
            self.ratios[f"idle_{job}_vs_stock"] for job in idle.THROUGHPUTS
        )

    def replies(self) -> None:
        comparison = replication.Comparison(self.plan.replies)
        with replication.serving_pair() as (pair, client):
            comparison.latency(pair, client, links_ms=[0])
        self.details |= comparison.details
        self.ratios["latency_vs_fixed_epochs"] = comparison.ratios["latency_vs_fixed_epochs"]

    def compile(self) -> None:
        seconds: dict[str, list[float]] = {str(UNPROTECTED): [], str(OURS): []}
        with (
            tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder,
            workloads.workload_cluster(Path(folder)) as pair,
        ):
            files = self.plan.replies.compiled_files
            job = functools.partial(workloads.compile_sources, pair, files)
            # The emulator translates the compiler's code in this run.
            job()
            for mode in alternating([UNPROTECTED, OURS], self.plan.compile_rounds):
                with running_in(mode, pair):
                    seconds[str(mode)].append(job())
        self.record("compile", {mode: summarize_ms(each) for mode, each in seconds.items()})
        self.ratios["protected_throughput"] = by_turn(*seconds.values())


def _plain_copies(point: checkpoint.Point, rounds: int) -> list[float]:
    program = static_program("memcpy", Path(__file__).parent / "memcpy")
    sizes = (point.held_mib * checkpoint.PAGES_PER_MIB, point.dirty_pages, rounds)
    return [int(ns) / 1e9 for ns in host.run(program, *map(str, sizes)).split()]


def run(quick: bool) -> Result:
    progress("getting the unpatched QEMU")
    idle.stock_qemu()
    summary = Summary(QUICK if quick else FULL)
    summary.checkpoints()
    summary.idle()
    summary.replies()
    summary.compile()
    return Result(summary.ratios, summary.details)
