# SPDX-License-Identifier: GPL-2.0-or-later
"""A far standby of a guest that writes all the time, on a link that goes away for a while."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.replication import mirror, requests
from benchmarks.replication.resync import MIB, filled_cluster, load_rate
from benchmarks.result import Figures, seconds_for
from lab.host import wait_for
from lab.hosts.cluster import Cluster, replication, wait_state
from lab.network.link import FarLink

ROUND_TRIP = 0.05
RATE = 100e6 / 8
TARGET_LAG = 3.0
OUTAGE = 5.0

_DISK_MIB = 64
# Between two of the guest's writes of 4 KiB.
_PAUSE_US = 2000


@contextmanager
def _far_link(pair: Cluster, address: mirror.Address) -> Iterator[FarLink]:
    with closing(FarLink(address, pair.host_of(pair.primary))) as link:
        link.round_trip, link.rate = ROUND_TRIP, RATE
        yield link


def _address(uri: str) -> mirror.Address:
    host, port = uri.removeprefix("tcp:").split(":")
    return host, int(port)


def _lag(pair: Cluster) -> float:
    return float(replication(pair.primary)["lag-ms"]) / 1000


def _serve(pair: Cluster, seconds: float, lags: list[float] | None = None) -> dict[str, float]:
    """A client's wait, and the guest's own work."""
    replies: list[float] = []

    def ask() -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            replies.extend(requests.at_random(client, requests.IDENTICAL, 1))
            if lags is not None:
                lags.append(_lag(pair))

    with closing(pair.network.client.connect(requests.PORT)) as client:
        rate = load_rate(pair, ask)
    return {
        "reply_ms": round(statistics.median(replies) * 1000, 3),
        "longest_reply_ms": round(max(replies) * 1000, 1),
        "writes_per_second": round(rate, 1),
    }


def _trail(pair: Cluster, seconds: float) -> dict[str, dict[str, float]]:
    standby = pair.start_standby()
    with _far_link(pair, _address(pair.listen())) as link:
        pair.primary.qmp(
            "speculation-replicate", {"uri": link.uri, "plain-text": True, "async": True}
        )
        wait_state(pair.primary, "trailing")
        wait_for(lambda: _lag(pair) < TARGET_LAG, "the standby to catch up")
        lags: list[float] = []
        linked = _serve(pair, seconds, lags) | {"lag_seconds": max(lags)}
        link.cut()
        cut = _serve(pair, OUTAGE)
        link.drop()
        link.mend()
        cut["catch_up_seconds"] = round(
            seconds_for(lambda: wait_for(lambda: _lag(pair) < TARGET_LAG, "its return")), 3
        )
        pair.primary.unprotect()
    pair.discard(standby)
    return {"trailing": linked, "cut": cut}


def _mirror(pair: Cluster, seconds: float) -> dict[str, float]:
    """It ends with its link, and then has to copy the whole disk again."""
    with ExitStack() as links:

        def route(address: mirror.Address) -> mirror.Address:
            return _address(links.enter_context(_far_link(pair, address)).uri)

        with mirror.mirroring(pair, route):
            again = seconds_for(
                lambda: wait_for(lambda: mirror.copied(pair) >= _DISK_MIB * MIB, "a copy")
            )
            return _serve(pair, seconds) | {"catch_up_seconds": round(again, 3)}


def measure(figures: Figures, folder: Path, seconds: float) -> None:
    with filled_cluster(folder, _DISK_MIB) as pair:
        pair.primary.agent.call("serve", requests.PORT)
        pair.primary.agent.call("disk-load", "/dev/vda", 4096, _PAUSE_US)
        _serve(pair, 1)
        ways = {"alone": _serve(pair, seconds), **_trail(pair, seconds)}
        ways["mirror"] = _mirror(pair, seconds)
    figures.record("far", ways)
    figures.ratios |= {
        "far_target_over_lag": TARGET_LAG / ways["trailing"]["lag_seconds"],
        "far_reply_vs_unprotected": ways["alone"]["reply_ms"] / ways["trailing"]["reply_ms"],
        "far_catch_up_vs_mirror": (
            ways["mirror"]["catch_up_seconds"] / ways["cut"]["catch_up_seconds"]
        ),
    }
