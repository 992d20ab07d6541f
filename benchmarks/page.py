# SPDX-License-Identifier: GPL-2.0-or-later
"""Fills in the tables of docs/benchmarks.md from the results in published/."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.host import REPOSITORY

PUBLISHED = Path(__file__).parent / "published"
PAGE = REPOSITORY / "docs/benchmarks.md"

_Report = Mapping[str, Any]
_Rows = Iterator[Sequence[object]]  # the first is the heading
_PLACE = re.compile(r"(<!-- (\w+): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# What each benchmark is held to: a ratio, its lowest acceptable value, and its meaning.
_TARGETS: Mapping[str, Sequence[tuple[str, float | None, str]]] = {
    "checkpoint": [
        ("begin_vs_savevm", 300, "`savevm` over begin"),
        ("fail_vs_loadvm", 200, "`loadvm` over fail"),
        ("fail_to_answer_vs_loadvm", None, "the same, until the guest answers again"),
        ("first_begin_vs_savevm", None, "`savevm` over the first begin of a VM"),
        ("stock_memory_over_peak", 0.91, "host memory without the object over our peak"),
        ("pause_at_least_over_most_ram", None, "the pause at 256 MiB over that at 4 GiB"),
    ],
    "xsync": [
        ("burst_vs_unsafe", 0.95, "3,000 flushed writes and one reply, against `cache=unsafe`"),
        ("burst_vs_honest", None, "the same against honest flushes"),
        ("burst_syncs_saved_vs_eager", None, "syncs if every flush asked for one, over ours"),
        ("waiting_client_worst_vs_honest", 0.95, "a client that waits for each flushed write"),
        ("sequential_vs_stock", 0.8, "240 MiB in writes of 1 MiB, then a flush"),
    ],
    "replication": [
        ("compile_vs_unprotected", 0.85, "a compile job"),
        ("pgbench_vs_unprotected", None, "pgbench from outside"),
        ("pgbench_vs_fixed_epochs", None, "the same against 25 ms epochs"),
        ("identical_reply_vs_colo", None, "a reply on which COLO's two VMs agree"),
        ("dirty_pages_over_wire_bytes", 5, "dirty pages over bytes sent, under pgbench"),
        ("guest_memory_over_standby", 0.87, "the guest's memory over the standby's process"),
    ],
    "hints": [
        ("bystander_speedup", 10, "a page over keep-alive, without hints over with them"),
        ("bystander_vs_unsafe", 0.83, "the same on `cache=unsafe` over with hints"),
        ("bystander_new_connection_speedup", None, "a page over a new connection"),
        ("tracker_throughput", 0.95, "pgbench with the tracker over without"),
        ("xsync_mount_vs_async", 0.93, "PostMark, against an ordinary mount in the same guest"),
        ("xsync_mount_vs_sync", 50, "against `-o sync` in stock QEMU"),
        ("xsync_mount_vs_stock", None, "against an ordinary mount in stock QEMU"),
        ("xsync_mount_untracked_vs_stock", None, "the same without the tracker"),
        ("xsync_mount_data_journal_vs_async", None, "PostMark with `data=journal` on both mounts"),
        ("xsync_mount_compile_vs_async", None, "a compile job whose output goes to a client"),
    ],
    "display": [
        ("typing_replicated_vs_stock", None, "a key's echo, replicated"),
        ("typing_xsync_vs_stock", None, "the echo of a key that is first saved, with xsync"),
        ("pause_large_vs_small_screen", None, "the pause at 64x64 over that at 2560x1440"),
    ],
    "module": [("pause_portable_vs_module", 2, "the pause with 25,000 dirty pages")],
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _times(figures: Mapping[str, float]) -> str:
    tail = f" ({_number(figures['p99_ms'])})" if "p99_ms" in figures else ""
    return _number(figures["median_ms"]) + tail


def _targets(report: _Report) -> _Rows:
    yield "Ratio", "Meaning", "Measured", "Target"
    for name, target, meaning in _TARGETS[report["benchmark"]]:
        value = report["ratios"][name]
        verdict = "" if target is None else f"{target:g}" + (", **missed**" * (value < target))
        yield f"`{name}`", meaning, _number(value), verdict


def _points(report: _Report) -> _Rows:
    times = ("pause", "begin", "savevm", "rollback", "fail", "loadvm")
    yield "RAM, MiB", "Dirty pages", *times
    for point in report["details"]["points"]:
        sizes = f"{point['ram_mib']:,}", f"{point['dirty_pages']:,}"
        yield *sizes, *(_times(point[name]) for name in times)


def _applications(report: _Report) -> _Rows:
    latencies = ("0.1", "1", "10", "30")
    yield "Workload", *(f"{ms} ms" for ms in latencies)
    for name in ("fio", "sqlite", "postmark", "pgbench1", "pgbench16"):
        rates = (report["details"][f"{name}_at_{ms}ms_per_second"] for ms in latencies)
        peers = ("honest", "xsync", "unsafe")
        yield name, *(" / ".join(_number(rate[peer]) for peer in peers) for rate in rates)
    delays = (report["details"][f"reply_beside_flusher_at_{ms}ms"] for ms in latencies)
    yield "added to a bystander's reply", *(f"{_number(each['added_ms'])} ms" for each in delays)


def _replies(report: _Report) -> _Rows:
    yield "Round trip of the link", "Added by ours", "Added by 25 ms epochs"
    for link, suffix in (("loopback", ""), ("1 ms", "_at_1ms"), ("10 ms", "_at_10ms")):
        added = (report["details"][f"reply_{way}{suffix}"]["added_ms"] for way in ("ours", "fixed"))
        yield link, *(f"{_number(ms)} ms" for ms in added)


def _takeovers(report: _Report) -> _Rows:
    yield "Until the next reply, from", "Median"
    for name, start in (
        ("takeover", "`speculation-takeover`"),
        ("killed_primary", "killing the primary, under supervision"),
        ("silent_primary", "freezing the primary, under supervision"),
    ):
        yield start, f"{_times(report['details'][f'{name}_to_reply'])} ms"


def _bystanders(report: _Report) -> _Rows:
    yield "Connection", "Without hints", "With hints", "`cache=unsafe`"
    for connection, name in (("kept alive", "bystander"), ("new", "bystander_new_connection")):
        peers = report["details"][name]
        yield connection, *(_times(peers[peer]) for peer in ("untracked", "hints", "unsafe"))


def _backends(report: _Report) -> _Rows:
    times = ("pause", "begin", "rewrite", "rollback")
    yield "Dirty pages", *times
    portable, module = (report["details"][name] for name in ("portable", "module"))
    for pages in portable:
        pairs = (f"{_number(portable[pages][t])} / {_number(module[pages][t])}" for t in times)
        yield f"{int(pages):,}", *pairs


_TABLES: Mapping[str, Callable[[_Report], _Rows]] = {
    table.__name__.lstrip("_"): table
    for table in (_targets, _points, _applications, _replies, _takeovers, _bystanders, _backends)
}


def _fill(place: re.Match[str]) -> str:
    opening, benchmark, table, closing = place.groups()
    report = json.loads((PUBLISHED / f"{benchmark}.json").read_text())
    heading, *rows = _TABLES[table](report)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (heading, *rows)]
    lines.insert(1, "|---" * len(heading) + "|")
    if table == "targets":
        machine = report["machine"]
        lines[:0] = [
            f"Under {report['accelerator']}, on {machine['cores']} cores of {machine['cpu']}:",
            "",
        ]
    return "\n".join([opening, *lines, "", closing])


def render() -> str:
    return _PLACE.sub(_fill, PAGE.read_text())


def publish(benchmark: str, report: str) -> None:
    (PUBLISHED / f"{benchmark}.json").write_text(report)
    PAGE.write_text(render())
