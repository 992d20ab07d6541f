# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM with nothing open under KVM, in turns with one that has no object, and one without vhost."""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from benchmarks.loads import jobs
from benchmarks.loads.plan import Plan
from benchmarks.result import alternating, by_turn, progress
from benchmarks.summary.idle import THROUGHPUTS
from lab.host import wait_for
from lab.hosts.cluster import Cluster
from lab.machines.vm import uses_vhost

_JOBS: Mapping[str, Callable[[Cluster, float], float]] = {
    "cpu": lambda pair, _: 1 / THROUGHPUTS["cpu"](pair.primary),
    "connections": jobs.connections,
    "tcp_out": jobs.tcp_out,
    "tcp_in": jobs.tcp_in,
}


def measure(plan: Plan) -> dict[str, dict[str, float]]:
    if not os.access("/dev/vhost-net", os.W_OK):
        progress("leaving out vhost: this user cannot open /dev/vhost-net")
        return {}
    figures = {}
    with ExitStack() as stack:
        peers = {
            "plain": stack.enter_context(jobs.loaded_cluster(None, "vhost=on")),
            "ours": stack.enter_context(jobs.loaded_cluster({}, "vhost=on")),
            "userspace": stack.enter_context(jobs.loaded_cluster({})),
        }
        # What a speculation leaves behind would count too.
        peers["ours"].primary.begin().commit()
        for peer in ("plain", "ours"):
            wait_for(partial(uses_vhost, peers[peer].primary, "lan"), "vhost to start")
        for name, job in _JOBS.items():
            rates = defaultdict(list)
            # The first turn faults the job's memory in.
            for pair in peers.values():
                job(pair, 1)
            for peer in alternating(list(peers), 2 * plan.rounds - 1):
                rates[peer].append(job(peers[peer], 1))
            figures[name] = {
                "plain": statistics.median(rates["plain"]),
                "ours_vs_plain": by_turn(rates["ours"], rates["plain"]),
                "userspace_vs_plain": by_turn(rates["userspace"], rates["plain"]),
            }
    return figures
