# SPDX-License-Identifier: GPL-2.0-or-later
"""What the guest tools gain and cost: a bystander's latency, xsync mounts, and the tracker.

Every peer runs the Debian in which the package is installed, and only one runs at a time.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.hints import jobs
from benchmarks.result import Result, alternating, by_turn, progress, summarize_ms
from benchmarks.xsync.applications import Pgbench
from benchmarks.xsync.peers import Peer, PeerFigures, in_turns
from lab.guests import guest_tools
from lab.network.bystander import committing, page_latencies

BYSTANDER_FLUSH_SECONDS = 0.03
MOUNT_FLUSH_SECONDS = 0.01
PGBENCH_CLIENTS = 4

# "honest" and "unsafe" are stock QEMU. "untracked" has driver and agent, but no tracker.
SPECULATION: Mapping[str, Mapping[str, object] | None] = {
    "hints": {"xsync": True},
    "untracked": {"xsync": True},
    "honest": None,
    "unsafe": None,
}
# The peer and the type of each mount that is compared.
MOUNTS = {
    "xsync": ("hints", "xsync"),
    "async": ("hints", "ext4"),
    "xsync_untracked": ("untracked", "xsync"),
    "stock": ("honest", "ext4"),
}


@dataclass(frozen=True)
class Plan:
    pgbench_scale: int
    short_rounds: int  # of a second each
    postmark_transactions: int
    postmark_rounds: int
    compile_files: int
    side_rounds: int  # of data=journal and the compile job


FULL = Plan(16, 7, 6000, 8, 6, 2)
QUICK = Plan(1, 2, 1000, 1, 1, 1)
# A few seconds on a synchronous mount.
SYNC_TRANSACTIONS = 60


class Comparison(PeerFigures):
    """Runs the parts of the benchmark, and collects their figures."""

    def __init__(self, plan: Plan, peers: Mapping[str, Peer]) -> None:
        super().__init__(peers)
        self.plan = plan

    def tracker(self) -> None:
        """On a disk without delay, where hints have nothing to gain."""
        peers = self._choose("hints", "untracked")
        with ExitStack() as stack:
            measure = functools.partial(Pgbench(stack, PGBENCH_CLIENTS), seconds=1)
            in_turns(peers, self.plan.short_rounds, 0, measure)
            runs = in_turns(peers, 3 * self.plan.short_rounds, 0, measure)
        self._record_rates("pgbench", runs)
        self.ratios["tracker_throughput"] = by_turn(runs["hints"], runs["untracked"])

    def bystander(self) -> None:
        peers = self._choose("hints", "untracked", "unsafe")
        with ExitStack() as stack:
            orders = {}
            for peer in peers:
                with peer.running():
                    orders[peer.name] = stack.enter_context(committing(peer.vm))
            for name, keep_alive in (("bystander", True), ("bystander_new_connection", False)):
                self._bystander(name, peers, orders, keep_alive)

    def _bystander(
        self,
        name: str,
        peers: Sequence[Peer],
        orders: Mapping[str, Callable[[], int]],
        keep_alive: bool,
    ) -> None:
        measure = functools.partial(jobs.browse, orders=orders, keep_alive=keep_alive)
        in_turns(peers, 1, 0, measure)
        runs = in_turns(peers, self.plan.short_rounds, BYSTANDER_FLUSH_SECONDS, measure)
        latencies = {
            peer: [s for run in each for s in run.latencies] for peer, each in runs.items()
        }
        figures = {
            peer: {
                **summarize_ms(latencies[peer]),
                "commits_per_second": round(statistics.mean(run.commit_rate for run in each)),
            }
            for peer, each in runs.items()
        }
        self.record(name, figures)
        medians = {peer: statistics.median(each) for peer, each in latencies.items()}
        self.ratios[f"{name}_speedup"] = medians["untracked"] / medians["hints"]
        self.ratios[f"{name}_vs_unsafe"] = medians["unsafe"] / medians["hints"]

    def postmark(self, name: str, options: str, rounds: int) -> None:
        job = functools.partial(jobs.postmark, count=self.plan.postmark_transactions)
        short = functools.partial(jobs.postmark, count=SYNC_TRANSACTIONS)
        self._on_mounts(name, options, rounds, job, short, sync_job=short)

    def compile(self) -> None:
        job = functools.partial(jobs.compile_sources, count=self.plan.compile_files)
        short = functools.partial(jobs.compile_sources, count=1)
        self._on_mounts("xsync_mount_compile", "defaults", self.plan.side_rounds, job, short, job)

    def idle_reply(self) -> None:
        """Output without a hint asks the agent for a sync, even if nothing was written."""
        figures = {}
        for name, (peer, type) in MOUNTS.items():
            with jobs.mounted(self._peers[peer], type, "defaults", MOUNT_FLUSH_SECONDS):
                figures[name] = summarize_ms(page_latencies(self._peers[peer].vm, 1))
        self.record("page_beside_idle_mount", figures)

    def _on_mounts(
        self,
        name: str,
        options: str,
        rounds: int,
        job: jobs.Job,
        warm_up: jobs.Job,
        sync_job: jobs.Job,
    ) -> None:
        def measure(mount: str, work: jobs.Job, more: str = "") -> float:
            peer, type = self._peers[MOUNTS[mount][0]], MOUNTS[mount][1]
            with jobs.mounted(peer, type, options + more, MOUNT_FLUSH_SECONDS):
                return work(peer)

        runs: dict[str, list[float]] = {mount: [] for mount in MOUNTS}
        for mount in ("xsync", "xsync_untracked", "stock"):
            measure(mount, warm_up)
        for mount in alternating(list(MOUNTS), rounds):
            runs[mount].append(measure(mount, job))
        runs["sync"] = [measure("stock", sync_job, ",sync")]
        self._record_rates(name, runs)
        for other in ("async", "stock"):
            self.ratios[f"{name}_vs_{other}"] = by_turn(runs["xsync"], runs[other])
        self.ratios[f"{name}_vs_sync"] = statistics.median(runs["xsync"]) / runs["sync"][0]
        self.ratios[f"{name}_untracked_vs_stock"] = by_turn(runs["xsync_untracked"], runs["stock"])

    def _record_rates(self, name: str, runs: Mapping[str, Sequence[float]]) -> None:
        self.record(f"{name}_per_second", {p: [round(r, 2) for r in rs] for p, rs in runs.items()})


def run(quick: bool) -> Result:
    plan = QUICK if quick else FULL
    progress("getting Debian with the guest tools")
    guest_tools.image()
    with tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder, ExitStack() as stack:
        peers = {}
        for name, speculation in SPECULATION.items():
            progress(f"booting the peer '{name}'")
            boot = functools.partial(guest_tools.boot_installed, speculation)
            peers[name] = Peer(stack, name, Path(folder), plan.pgbench_scale, boot)
            with peers[name].running():
                jobs.prepare(peers[name], tracked=name == "hints")
        comparison = Comparison(plan, peers)
        comparison.bystander()
        comparison.tracker()
        in_turns(list(peers.values()), 1, 0, lambda peer: peer.guest.postgres("stop -m immediate"))
        comparison.postmark("xsync_mount", "defaults", plan.postmark_rounds)
        comparison.postmark("xsync_mount_data_journal", "data=journal", plan.side_rounds)
        comparison.compile()
        comparison.idle_reply()
    return Result(comparison.ratios, {"pgbench_scale": plan.pgbench_scale, **comparison.details})
