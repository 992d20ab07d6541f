# SPDX-License-Identifier: GPL-2.0-or-later
"""A full disk of which two blocks have changed, and what a sync leaves of a guest's speed."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.replication import mirror
from benchmarks.result import Figures, alternating, by_turn
from lab.hosts.cluster import Cluster, cluster, replication, wait_state
from lab.machines.devices import Disk
from lab.machines.machine import Machine
from lab.network.lan import LanNic

MIB = 1 << 20
MEMORY_MIB = 256

_Cost = tuple[float, int]
"""Seconds until it is done, and bytes on the link."""


@contextmanager
def filled_cluster(folder: Path, disk_mib: int) -> Iterator[Cluster]:
    image = folder / f"{disk_mib}.raw"
    with image.open("wb") as file:
        for _ in range(disk_mib):
            file.write(os.urandom(MIB))
        os.fsync(file.fileno())
    machine = Machine(memory_mib=MEMORY_MIB, devices=[LanNic("lan"), Disk(mirror.DISK, image)])
    with cluster(machine) as pair:
        yield pair
    image.unlink()


def _sync(pair: Cluster, *, relay: bool = False) -> _Cost:
    uri = pair.listen(relay=relay)
    started = time.perf_counter()
    pair.replicate(uri)
    pair.wait_protected()
    return time.perf_counter() - started, replication(pair.primary)["counters"]["wire-bytes"]


def _mirror(pair: Cluster) -> _Cost:
    with mirror.mirroring(pair):
        started = time.perf_counter()
        sent = mirror.wait_ready(pair)
        return time.perf_counter() - started, sent


def _change_two_blocks(pair: Cluster) -> None:
    write = "dd if=/dev/urandom of=/dev/vda bs=4k count=1 conv=fsync"
    pair.primary.agent.run(f"{write} seek=10 2>&-; {write} seek=10000 2>&-")


def _swap_roles(pair: Cluster, *, cleanly: bool) -> _Cost:
    pair.primary.qmp("speculation-hand-over")
    pair.standby.qmp("speculation-takeover")
    old = pair.promote()
    wait_state(old, "deposed")
    old.quit() if cleanly else old.kill()
    _change_two_blocks(pair)
    pair.start_standby(pair.machine_of(old))
    return _sync(pair)


def _lose_link(pair: Cluster) -> _Cost:
    pair.primary.unprotect()
    _sync(pair, relay=True)
    pair.link.close()
    wait_state(pair.primary, "off")
    _change_two_blocks(pair)
    return _sync(pair)


def _costs(pair: Cluster, rounds: int) -> dict[str, _Cost]:
    runs: dict[str, list[_Cost]] = defaultdict(list)
    for _ in range(rounds):
        runs["mirror"].append(_mirror(pair))
        pair.start_standby()
        runs["first"].append(_sync(pair))
        runs["switchover"].append(_swap_roles(pair, cleanly=True))
        runs["crash"].append(_swap_roles(pair, cleanly=False))
        runs["link"].append(_lose_link(pair))
        pair.primary.unprotect()
        pair.standby.kill()
    return {name: statistics.median_low(each) for name, each in runs.items()}


def load_rate(pair: Cluster, during: Callable[[], object]) -> float:
    """Blocks a second that the guest checks and rewrites meanwhile."""

    def steps() -> int:
        return int(pair.primary.agent.call("disk-load-status").split()[0])

    before, started = steps(), time.perf_counter()
    during()
    return (steps() - before) / (time.perf_counter() - started)


def _throughputs(pair: Cluster, rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = defaultdict(list)
    pair.primary.agent.call("disk-load", "/dev/vda", 4096)
    for way in alternating(["alone", "sync", "mirror"], rounds):
        if way == "alone":
            rates[way].append(load_rate(pair, lambda: time.sleep(2)))
        elif way == "mirror":
            with mirror.mirroring(pair):
                rates[way].append(load_rate(pair, lambda: mirror.wait_ready(pair)))
        else:
            standby = pair.start_standby()
            rates[way].append(load_rate(pair, lambda: _sync(pair)))
            pair.primary.unprotect()
            pair.discard(standby)
    pair.primary.agent.call("disk-load-stop")
    return rates


def measure(figures: Figures, folder: Path, disk_mib: int, rounds: int) -> None:
    with filled_cluster(folder, disk_mib // 10) as pair:
        small = _costs(pair, rounds)
    with filled_cluster(folder, disk_mib) as pair:
        large = _costs(pair, rounds)
        rates = _throughputs(pair, rounds)
    sizes = {str(disk_mib // 10): small, str(disk_mib): large}
    figures.record(
        "resync",
        {
            size: {
                name: {"seconds": round(seconds, 3), "wire_mib": round(sent / MIB, 1)}
                for name, (seconds, sent) in costs.items()
            }
            for size, costs in sizes.items()
        },
    )
    figures.record(
        "sync_load_per_second", {k: round(statistics.median(v)) for k, v in rates.items()}
    )
    allowed = (MEMORY_MIB + 0.02 * disk_mib) * MIB
    figures.ratios |= {
        "first_sync_vs_mirror": large["mirror"][0] / large["first"][0],
        "resync_vs_mirror": large["mirror"][0] / large["switchover"][0],
        "resync_after_crash_vs_mirror": large["mirror"][0] / large["crash"][0],
        "resync_allowance_over_bytes": allowed / max(large["switchover"][1], large["crash"][1]),
        "resync_small_vs_large_disk": small["switchover"][0] / large["switchover"][0],
        "load_in_sync_vs_alone": by_turn(rates["sync"], rates["alone"]),
        "load_in_sync_vs_mirror": by_turn(rates["sync"], rates["mirror"]),
    }
