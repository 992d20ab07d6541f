# SPDX-License-Identifier: GPL-2.0-or-later
"""pgbench with xsync beside honest flushes. Its clients wait for each, so xsync can only lose."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import xsync
from benchmarks.loads.plan import Plan
from benchmarks.result import Figures, by_turn
from benchmarks.xsync.applications import Pgbench
from benchmarks.xsync.peers import Peer, in_turns

_TURN_SECONDS = 1


def _compare(peers: list[Peer], clients: int, plan: Plan) -> dict[str, float]:
    def turn(peer: Peer) -> float:
        return pgbench(peer, _TURN_SECONDS)

    with ExitStack() as stack:
        pgbench = Pgbench(stack, clients)
        # The emulator translates PostgreSQL's code in these turns.
        in_turns(peers, plan.rounds, 0, turn)
        rates = {
            ms: in_turns(peers, 3 * plan.rounds, ms / 1000, turn) for ms in xsync.FULL.latencies_ms
        }
    return {f"{ms:g}": by_turn(each["xsync"], each["honest"]) for ms, each in rates.items()}


def measure(figures: Figures, plan: Plan) -> None:
    with tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder, ExitStack() as stack:
        scale = xsync.FULL.pgbench_scale
        peers = [Peer(stack, name, Path(folder), scale) for name in ("honest", "xsync")]
        in_turns(peers, 1, 0, lambda peer: peer.guest.postgres("start"))
        ratios = {str(clients): _compare(peers, clients, plan) for clients in (1, 16)}
    figures.record("xsync_pgbench", ratios)
    figures.ratios["xsync_pgbench_worst"] = min(min(each.values()) for each in ratios.values())
