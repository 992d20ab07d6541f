# SPDX-License-Identifier: GPL-2.0-or-later
"""Many small protected VMs on one pair of hosts: what they cost idle, and how soon they fail over.

The peer is the same fleet before it is protected. Needs root, for the libvirt hosts.
"""

import os
import re
import select
import socket
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.result import Figures, Result, progress, seconds_for, summarize_ms
from lab.host import PATIENCE, LabError
from lab.hosts.fleet import PORT, Fleet, Member, fleet
from lab.hosts.libvirt_host import LibvirtHost
from lab.network.lines import Lines

TARGET_SECONDS = 3
SWITCHOVER_TARGET_SECONDS = 2

_BOOTS_AT_ONCE = 4
_SYNCS_AT_ONCE = 2
# As a load balancer checks. An old connection's retries come further and further apart.
_PROBE_INTERVAL = 0.1
_MOST_PROBES = 9

_Groups = Mapping[str, Sequence[Path]]
"""Folders in /proc, by what the processes are."""


def _cpu_seconds(process: Path) -> float:
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _cpu_of(groups: _Groups) -> dict[str, float]:
    return {name: sum(map(_cpu_seconds, group)) for name, group in groups.items()}


def _memory_mib(process: Path) -> float:
    """Pages that several processes map are divided among them."""
    found = re.search(r"^Pss: +(\d+)", (process / "smaps_rollup").read_text(), re.MULTILINE)
    assert found
    return int(found[1]) / 1024


def _link_bytes(host: LibvirtHost) -> tuple[int, int]:
    """Sent and received, with all headers."""
    table = Path(f"/proc/{host.server.pid}/net/dev").read_text()
    fields = table.partition("replication:")[2].split()
    return int(fields[8]), int(fields[0])


def _idle_costs(sites: Fleet, groups: _Groups, count: int, seconds: float) -> dict[str, object]:
    """For each VM, once the work that follows a boot or a sync is done."""
    time.sleep(seconds / 2)
    started, cpu_before, link_before = (
        time.monotonic(),
        _cpu_of(groups),
        _link_bytes(sites.hosts[0]),
    )
    time.sleep(seconds)
    cpu_after, link_after = _cpu_of(groups), _link_bytes(sites.hosts[0])
    vm_seconds = (time.monotonic() - started) * count
    sent, received = (
        round((b - a) / vm_seconds) for a, b in zip(link_before, link_after, strict=True)
    )
    return {
        "cpu_percent": {
            name: round(100 * (cpu_after[name] - cpu_before[name]) / vm_seconds, 3)
            for name in groups
        },
        "memory_mib": {
            name: round(sum(map(_memory_mib, group)) / count, 1) for name, group in groups.items()
        },
        "link_bytes_per_second": {"primary": sent, "standby": received},
    }


def _processes(
    side: str, host: LibvirtHost, supervisor: int, names: Sequence[str]
) -> dict[str, list[Path]]:
    libvirtd = int(host.path("/run/libvirtd.pid").read_text())
    return {
        f"{side}_qemu": [host.qemu_process(name) for name in names],
        f"{side}_supervisor": [host.path(f"/proc/{supervisor}")],
        f"{side}_libvirtd": [host.path(f"/proc/{libvirtd}")],
    }


def _connect(sites: Fleet, member: Member) -> socket.socket:
    """Earlier tries stay open, since a busy guest may take longer than an interval."""
    deadline, tries = time.monotonic() + PATIENCE, deque[socket.socket]()
    try:
        while time.monotonic() < deadline:
            tries.append(probe := sites.network.client.socket())
            probe.settimeout(0)
            probe.connect_ex((member.address, PORT))
            if len(tries) > _MOST_PROBES:
                tries.popleft().close()
            for each in select.select([], tries, [], _PROBE_INTERVAL)[1]:
                tries.remove(each)
                if not each.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    return each
                each.close()
    finally:
        for each in tries:
            each.close()
    raise LabError(f"{member.name} did not fail over")


def _first_answer(sites: Fleet, member: Member) -> float:
    """When a new connection first gets a reply."""
    connection = _connect(sites, member)
    connection.settimeout(PATIENCE)
    with closing(Lines(connection)) as lines:
        if lines.ask("get") != str(member.counted):
            raise LabError(f"{member.name} has forgotten what it has said")
        return time.monotonic()


def _kill_host(sites: Fleet, members: Sequence[Member]) -> list[float]:
    """Its links go first: a dead host does not close its connections as a dead process does."""
    dying = sites.hosts[0]
    for member in members:
        member.count()
    with ThreadPoolExecutor(len(members)) as pool:
        died = time.monotonic()
        dying.server.ip("link set dev uplink down", "link set dev replication down")
        answers = [pool.submit(_first_answer, sites, member) for member in members]
        dying.close()
        seconds = [each.result() - died for each in answers]
    for member in members:
        member.count()
    return seconds


def _switch_over(sites: Fleet, member: Member) -> list[float]:
    seconds = []
    for host in [*sites.hosts, *sites.hosts]:
        seconds.append(seconds_for(partial(host.specvm, "switchover", member.name)))
        member.count()
    return seconds


def _check_states(sites: Fleet, host: LibvirtHost, expected: str) -> None:
    if others := {name: now for name, now in sites.states(host).items() if now != expected}:
        raise LabError(f"on {host.name}, these are not {expected}: {others}. Is the machine busy?")


def measure(count: int, idle_seconds: float, *options: str) -> Result:
    """`options` go to `specvm protect`."""
    figures, names = Figures(), [f"vm{number:02}" for number in range(count)]
    with fleet() as sites:
        first, second = sites.hosts
        supervisors = [host.start_supervisor() for host in sites.hosts]
        members = []
        for at in range(0, count, _BOOTS_AT_ONCE):
            progress(f"booting {count} VMs: {at} are up")
            members += sites.boot(*map(sites.define, names[at : at + _BOOTS_AT_ONCE]))
        figures.record("vms", count)
        groups = _processes("primary", first, supervisors[0], names)
        figures.record("unprotected", _idle_costs(sites, groups, count, idle_seconds))

        progress("protecting them")
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(lambda name: sites.protect(name, *options), names))
        switchovers = _switch_over(sites, members[0])
        figures.record("switchover", summarize_ms(switchovers))
        groups = _processes("primary", first, supervisors[0], names)
        groups |= _processes("standby", second, supervisors[1], names)
        figures.record("protected", _idle_costs(sites, groups, count, idle_seconds))
        _check_states(sites, first, "protected")

        survivors = {name: group for name, group in groups.items() if name.startswith("standby")}
        before = _cpu_of(survivors)
        seconds = _kill_host(sites, members)
        used = {name: now - before[name] for name, now in _cpu_of(survivors).items()}
        figures.record("failover_cpu_ms", {n: round(s * 1000 / count) for n, s in used.items()})
        _check_states(sites, second, "takeover")
    figures.record("answer", summarize_ms(seconds) | {"min_ms": round(min(seconds) * 1000, 3)})
    ratios = {"target_over_last_answer": TARGET_SECONDS / max(seconds)}
    ratios["target_over_switchover"] = SWITCHOVER_TARGET_SECONDS / statistics.median(switchovers)
    for cost in ("cpu_percent", "memory_mib"):
        alone, paired = (
            _total(figures.details[each], cost) for each in ("unprotected", "protected")
        )
        ratios[f"idle_{cost.partition('_')[0]}_vs_unprotected"] = alone / paired
    return Result(ratios, figures.details)


def _total(costs: Any, cost: str) -> float:
    return float(sum(costs[cost].values()))


def run(quick: bool) -> Result:
    return measure(2, 2) if quick else measure(20, 12)
