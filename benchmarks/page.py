# SPDX-License-Identifier: GPL-2.0-or-later
"""Fills in the tables and plots of docs/benchmarks.md from the results in published/."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import svg
from lab.host import REPOSITORY

PUBLISHED = Path(__file__).parent / "published"
PAGE = REPOSITORY / "docs/benchmarks.md"
PLOTS = REPOSITORY / "docs/plots"

_Report = Mapping[str, Any]
_Rows = Iterator[Sequence[object]]  # the first is the heading
_PLACE = re.compile(r"(<!-- (\w+): (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# What each benchmark is held to: a ratio, its lowest acceptable value, and its meaning.
_TARGETS: Mapping[str, Sequence[tuple[str, float | None, str]]] = {
    "summary": [
        ("pause_vs_copy", 0.6, "`memcpy` of 1,000 pages over the whole pause that copies them"),
        ("begin_vs_savevm", 1000, "`savevm` over begin"),
        ("fail_vs_loadvm", 400, "`loadvm` over fail"),
        ("idle_throughput", 0.99, "the worst throughput with nothing open, over unpatched QEMU"),
        ("latency_vs_fixed_epochs", 8, "latency added by 25 ms epochs over that added by ours"),
        ("protected_throughput", 0.9, "a compile job, protected over unprotected"),
    ],
    "checkpoint": [
        ("begin_vs_savevm", 300, "`savevm` over begin"),
        ("fail_vs_loadvm", 200, "`loadvm` over fail"),
        ("fail_to_answer_vs_loadvm", None, "the same, until the guest answers again"),
        ("begin_vs_mapped_ram", None, "`migrate` to a file with `mapped-ram` over begin"),
        ("fail_vs_mapped_ram", None, "loading that file over fail"),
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
        ("first_sync_vs_mirror", None, "a first sync with RAM, against a mirror of the disk alone"),
        ("resync_vs_mirror", 2, "a resync after a switchover, against the same"),
        ("resync_after_crash_vs_mirror", 2, "a resync that compares every block"),
        ("resync_allowance_over_bytes", 1, "RAM and 2% of the disk, over what either has sent"),
        ("resync_small_vs_large_disk", 0.8, "after a switchover, with a tenth of the disk"),
        ("load_in_sync_vs_alone", 0.5, "the guest's disk work during a first sync"),
        ("load_in_sync_vs_mirror", None, "the same against that during a mirror"),
        ("far_target_over_lag", 1, "3 s over the longest lag of a far standby"),
        ("far_reply_vs_unprotected", None, "a reply of its primary"),
        ("far_catch_up_vs_mirror", 2, "back within 3 s after an outage, against a new mirror"),
    ],
    "fleet": [
        ("target_over_last_answer", 1, "3 s over the time until all answer after their host dies"),
        ("target_over_switchover", 1, "2 s over a switchover, until the VM is protected again"),
        ("idle_cpu_vs_unprotected", None, "CPU of the idle fleet on one host, over that on both"),
        ("idle_memory_vs_unprotected", None, "the same for memory; 0.5 is a standby's whole cost"),
    ],
    "loads": [
        ("protected_pgbench", 0.8, "pgbench from outside"),
        ("protected_connections", 0.75, "32 connections that each wait for their reply"),
        ("protected_tcp_out", 0.6, "bulk TCP from the guest"),
        ("protected_tcp_in", 0.6, "bulk TCP to the guest"),
        ("protected_sequential", 0.4, "sequential writes that do not compress"),
        ("protected_scribble_64", 0.5, "one word stored in each page of 64 MiB, over and over"),
        ("protected_scribble_128", 0.5, "the same with 128 MiB"),
        ("speculative_sequential", 0.6, "sequential writes in one speculation"),
        ("speculative_tcp_in", 0.6, "bulk TCP to the guest, with a commit every 10 ms"),
        ("xsync_pgbench_worst", 0.95, "pgbench with xsync over honest flushes, at worst"),
        ("kvm_usual_vs_first_pause", 0.33, "the usual pause over the longest of a first begin"),
        ("kvm_read_inside_vs_before", 0.67, "the guest's first reading of its memory after that"),
        ("kvm_usual_vs_sharing_pause", 0.33, "the usual pause over the longest as RAM is shared"),
        ("kvm_read_after_vs_before", 0.67, "the guest's first reading of its memory after that"),
        ("kvm_pause_one_vs_many_vcpus", 0.67, "the pause with one idle vCPU over that with 16"),
        ("kvm_idle_throughput", None, "the worst with nothing open, over a plain VM with vhost"),
        ("status_vs_virsh", None, "`virsh domstate` over `specvm status`, as whole processes"),
    ],
    "hints": [
        ("bystander_speedup", 10, "a page over keep-alive, without hints over with them"),
        ("bystander_vs_unsafe", 0.83, "the same on `cache=unsafe` over with hints"),
        ("bystander_new_connection_speedup", None, "a page over a new connection"),
        ("bystander_new_connection_vs_unsafe", None, "the same on `cache=unsafe` over with hints"),
        ("tracker_throughput", 0.95, "pgbench with the tracker over without"),
        ("xsync_mount_vs_async", 0.93, "PostMark, against an ordinary mount in the same guest"),
        ("xsync_mount_vs_sync", 50, "against `-o sync`, without the object"),
        ("xsync_mount_vs_stock", None, "against an ordinary mount, without object and tracker"),
        ("xsync_mount_untracked_vs_stock", None, "the same without the tracker"),
        ("xsync_mount_data_journal_vs_async", None, "PostMark with `data=journal` on both mounts"),
        ("xsync_mount_data_journal_vs_stock", None, "the same, without object and tracker"),
        ("xsync_mount_compile_vs_async", None, "a compile job whose output goes to a client"),
    ],
    "predict": [
        ("prediction_speedup", 8, "200 dependent lookups, 1% stale, against waiting for each"),
        ("all_wrong_throughput", 0.9, "the same with every copy stale"),
        ("not_ahead_throughput", None, "1% stale, without `--ask-ahead`"),
        ("verified_vs_stop_and_scan", 1.5, "a job whose check costs as much as its work"),
        ("verified_vs_work_then_check", None, "the same against twice the job's unverified time"),
        ("free_check_throughput", None, "the job with a check that costs nothing, over unverified"),
    ],
    "display": [
        ("typing_replicated_vs_stock", None, "a key's echo, replicated"),
        ("typing_xsync_vs_stock", None, "the echo of a key that is first saved, with xsync"),
        ("pause_large_vs_small_screen", None, "the pause at 64x64 over that at 2560x1440"),
    ],
    "history": [
        ("begin_vs_keep_pause", 0.5, "the pause of a begin over that of a keep"),
        ("keep_vs_savevm", 30, "`savevm` over a keep, until the point is durable"),
        ("first_keep_vs_savevm", None, "the same for a VM's first point, which has all its RAM"),
        ("changed_over_stored", 1, "the changed pages over the space that their point takes"),
        ("rewind_vs_loadvm", 100, "`loadvm` over a rewind to a recent point"),
        ("rewind_to_answer_vs_loadvm", None, "the same, until the guest answers again"),
        ("fork_vs_restore", 5, "a new QEMU that loads a `mapped-ram` file over a fork"),
        ("fork_vs_restore_ahead", None, "the same, with both QEMUs started ahead"),
        ("first_fork_vs_restore", None, "the same as `fork_vs_restore` for a VM's first fork"),
        ("six_vms_over_six_forks", 4, "their memory under load; 4 saves 75%"),
        ("periodic_throughput", 0.97, "a busy guest with a point each minute, over stock"),
        ("shell_right_guess", 6.67, "a command's time over the wait for it; 6.67 hides 85%"),
        ("shell_wrong_guess", None, "the same after a wrong guess"),
    ],
    "sandboxes": [
        ("keep_vs_microsandbox", None, "its full snapshot over a keep"),
        ("fork_vs_microsandbox", None, "its fork over ours, each with a first command"),
        ("rewind_vs_microsandbox", None, "its restore over a rewind, each with a first command"),
        ("first_keep_vs_microsandbox", None, "the first snapshot of a VM over the first keep"),
        ("first_fork_vs_microsandbox", None, "the first fork of a VM, over ours"),
    ],
    "module": [("pause_portable_vs_module", 2, "the pause with 25,000 dirty pages")],
}

_SYNC_MS = ("0.1", "1", "10", "30")
_WORKLOADS = ("fio", "sqlite", "postmark", "pgbench1", "pgbench16")
_DIMENSIONS = {
    "ram": "RAM, MiB",
    "dirty": "dirty pages",
    "disks": "disks",
    "flows": "flows",
    "held": "held output, MiB",
    "journal": "journal, MiB",
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _times(figures: Mapping[str, float]) -> str:
    tail = f" ({_number(figures['p99_ms'])})" if "p99_ms" in figures else ""
    return _number(figures["median_ms"]) + tail


def _verdict(target: float | None, is_missed: bool) -> str:
    return "" if target is None else f"{target:g}" + ", **missed**" * is_missed


def _targets(report: _Report) -> _Rows:
    yield "Ratio", "Meaning", "Measured", "Target"
    for name, target, meaning in _TARGETS[report["benchmark"]]:
        if (value := report["ratios"].get(name)) is None:
            yield f"`{name}`", meaning, "not measured", _verdict(target, False)
        else:
            yield f"`{name}`", meaning, _number(value), _verdict(target, value < (target or 0))


def _pauses(report: _Report) -> _Rows:
    figures = report["details"]["checkpoint"]
    names = ("memcpy", "idle_pause", "pause", "empty_command", "begin", "savevm", "fail", "loadvm")
    yield [name.replace("_", " ") for name in names]
    yield [_times(figures[name]) for name in names]


def _idle(report: _Report) -> _Rows:
    jobs = [name.removeprefix("idle_") for name in report["details"] if name.startswith("idle_")]
    yield "Job", "Ours, ms", "Unpatched, ms", "Throughput, ours over unpatched"
    for job in jobs:
        times = (_times(report["details"][f"idle_{job}"][peer]) for peer in ("ours", "stock"))
        yield job.replace("_", " "), *times, _number(report["ratios"][f"idle_{job}_vs_stock"])


def _growth(report: _Report) -> _Rows:
    yield "Of", "From, to", "Cost", "Usual", "Tenfold", "Growth"
    for dimension, label in _DIMENSIONS.items():
        figures = report["details"][dimension]
        head = label, " → ".join(f"{size:,}" for size in figures["sizes"])
        for cost, (usual, tenfold) in figures["costs"].items():
            unit = "MiB" if cost == "memory" else "ms"
            amounts = (f"{_number(each)} {unit}" for each in (usual, tenfold))
            yield *head, cost.replace("_", " "), *amounts, f"{tenfold / usual:.1f}"
            head = "", ""


def _points(report: _Report) -> _Rows:
    times = ("pause", "begin", "savevm", "rollback", "fail", "loadvm")
    yield "RAM, MiB", "Dirty pages", *times
    for point in report["details"]["points"]:
        sizes = f"{point['ram_mib']:,}", f"{point['dirty_pages']:,}"
        yield *sizes, *(_times(point[name]) for name in times)


def _applications(report: _Report) -> _Rows:
    yield "Workload", *(f"{ms} ms" for ms in _SYNC_MS)
    for name in _WORKLOADS:
        rates = (report["details"][f"{name}_at_{ms}ms_per_second"] for ms in _SYNC_MS)
        peers = ("honest", "xsync", "unsafe")
        yield name, *(" / ".join(_number(rate[peer]) for peer in peers) for rate in rates)
    delays = (report["details"][f"reply_beside_flusher_at_{ms}ms"] for ms in _SYNC_MS)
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


def _resyncs(report: _Report) -> _Rows:
    sizes = report["details"]["resync"]
    yield "Sync", *(f"Disk of {int(size):,} MiB" for size in sizes)
    for name, text in (
        ("mirror", "QEMU's mirror job"),
        ("first", "the first"),
        ("switchover", "after a switchover"),
        ("crash", "after a crash"),
        ("link", "after a loss of the link"),
    ):
        costs = (each[name] for each in sizes.values())
        yield text, *(f"{_number(c['seconds'])} s, {_number(c['wire_mib'])} MiB" for c in costs)


def _far(report: _Report) -> _Rows:
    yield "The VM", "Reply, ms", "Longest reply, ms", "Writes a second", "Lag, s", "Catching up, s"
    keys = ("reply_ms", "longest_reply_ms", "writes_per_second", "lag_seconds", "catch_up_seconds")
    for name, text in (
        ("alone", "unprotected"),
        ("trailing", "with a far standby"),
        ("cut", "the same during the outage"),
        ("mirror", "with a mirror job"),
    ):
        figures = report["details"]["far"][name]
        yield text, *(_number(figures[key]) if key in figures else "" for key in keys)


def _cores(report: _Report) -> _Rows:
    yield "Load", "Unprotected VM", "Primary", "Standby", "Client"
    for name, modes in report["details"].items():
        if name.startswith("protected_"):
            alone, ours = modes["unprotected"], modes["ours"]
            shares = [alone["primary"] / alone["wall"]]
            shares += (ours[each] / ours["wall"] for each in ("primary", "standby", "client"))
            yield name.removeprefix("protected_").replace("_", " "), *(f"{s:.2f}" for s in shares)


def _waits(report: _Report) -> _Rows:
    details, commands = report["details"], report["details"]["commands"]
    yield "Wait", "Median, ms", "Target"
    for label, figures, target in (
        ("a reply beside the stores to 64 MiB", details["reply_beside_scribble_64"]["ours"], 20),
        ("the same with 128 MiB", details["reply_beside_scribble_128"]["ours"], 20),
        ("the monitor's longest, as 300,000 packets leave", details["silence_after_commit"], 50),
        ('begin, `vm.run(["true"])` and fail, through libvirt', commands["cycle"], 30),
        ("a bare `guest-exec` of `true` after a rollback", commands["bare_exec"], None),
        ("`specvm status`", commands["specvm_status"], None),
        ("`specvm begin`", commands["specvm_begin"], None),
        ("`specvm try -- true`", commands["specvm_try"], None),
    ):
        value = figures["median_ms"]
        yield label, _number(value), _verdict(target, target is not None and value > target)


def _losses(report: _Report) -> _Rows:
    yield "Clients", *(f"{ms} ms" for ms in _SYNC_MS)
    for clients, ratios in report["details"]["xsync_pgbench"].items():
        yield clients, *(_number(ratios[ms]) for ms in _SYNC_MS)


def _first(report: _Report) -> _Rows:
    kvm = report["details"]["kvm"]
    yield f"Under {kvm['accelerator']}", *(f"{int(mib):,} MiB in use" for mib in kvm["memory"])
    for name, label in (
        ("huge_mib", "in huge pages, MiB"),
        ("usual_pause_ms", "usual pause, ms"),
        ("first_begin_ms", "first begin, ms"),
        ("pauses_of_first_begin", "its pauses"),
        ("longest_pause_of_first_begin_ms", "the longest, ms"),
        ("longest_pause_of_sharing_ms", "the longest as RAM is shared again, ms"),
        ("longest_pause_of_next_begin_ms", "the longest of the begin after that, ms"),
        ("read_before_ms", "reading before, ms"),
        ("read_inside_ms", "reading after the first begin, ms"),
        ("read_inside_faults_per_page", "its faults for each page"),
        ("read_after_ms", "reading once RAM is shared again, ms"),
        ("read_after_faults_per_page", "its faults for each page"),
    ):
        yield label, *(_number(each[name]) for each in kvm["memory"].values())


def _vcpus(report: _Report) -> _Rows:
    yield "Idle vCPUs", "Pause, ms", "ioctls", "Thread wake-ups"
    for cpus, each in report["details"]["kvm"]["vcpus"].items():
        yield cpus, *(_number(each[name]) for name in ("pause_ms", "ioctls", "wake_ups"))


def _vhost(report: _Report) -> _Rows:
    yield "Job", "Plain VM, a second", "Nothing open, over that", "Without vhost, over that"
    for job, each in report["details"]["kvm"]["idle"].items():
        ratios = (each["ours_vs_plain"], each["userspace_vs_plain"])
        yield job.replace("_", " "), *map(_number, (each["plain"], *ratios))


def _bystanders(report: _Report) -> _Rows:
    yield "Connection", "Without hints", "With hints", "`cache=unsafe`"
    for connection, name in (("kept alive", "bystander"), ("new", "bystander_new_connection")):
        peers = report["details"][name]
        yield connection, *(_times(peers[peer]) for peer in ("untracked", "hints", "unsafe"))


def _lookups(report: _Report) -> _Rows:
    yield "Lookups", "Seconds", "Checkpoints", "Rollbacks"
    for name, label in (
        ("waiting", "each waited for"),
        ("predicted", "1% stale"),
        ("all_wrong", "all stale"),
        ("not_ahead", "1% stale, not asked ahead"),
    ):
        figures = report["details"]["lookup_medians"][name]
        yield label, *(_number(figures[key]) for key in ("seconds", "checkpoints", "rollbacks"))


def _costs(report: _Report) -> _Rows:
    details = report["details"]
    times = details["points"] | details["forks"] | details["shell"]
    figures = {name: each["median_ms"] for name, each in times.items()}
    figures |= details["memory_mib"] | details["point_kib"]
    figures["slowest_fork"] = max(times[name]["max_ms"] for name in ("fork", "fork_ahead"))
    yield "Cost", "Ours", "Peer", "Target"
    for label, ours, peer, target in (
        ("pause of a keep, and of a begin, ms", "keep_pause", "begin_pause", None),
        ("keep, and `savevm`, ms", "keep", "savevm", None),
        ("the first keep, ms", "first_keep", "savevm", None),
        ("a point, and its changed pages, KiB", "stored", "changed", None),
        ("rewind, and `loadvm`, ms", "rewind", "loadvm", None),
        ("fork, and restore, to the first answer, ms", "fork", "restore", None),
        ("the same with QEMUs started ahead, ms", "fork_ahead", "restore_ahead", 20),
        ("the slowest of those forks, ms", "slowest_fork", None, None),
        ("the first fork, ms", "first_fork", "restore", None),
        ('fork, reseed and `run(["true"])`, ms', "fork_and_run", None, None),
        ("`specvm fork --count 8`, until all answer, ms", "eight_by_command", None, 2000),
        (f"{details['crowd']} forks at once, until all answer, ms", "crowd", None, None),
        ("an idle fork among eight, MiB", "idle_fork", None, 64),
        (f"an idle fork among {details['crowd']}, MiB", "fork_in_crowd", None, 64),
        ("six forks under load, and six VMs, MiB", "six_forks", "six_vms", None),
        ("the shell's wait after a right guess, and none, ms", "right_guess", "no_guess", None),
    ):
        value = figures.get(ours)
        is_missed = target is not None and (value or 0) > target
        shown = "not measured" if value is None else _number(value)
        yield label, shown, _number(figures[peer]) if peer else "", _verdict(target, is_missed)


def _beside(report: _Report) -> _Rows:
    ours, peer = (report["details"][name] for name in ("ours", "microsandbox"))
    yield "Median, ms", "specvm", f"microsandbox {report['details']['version']}"
    for name in ours:
        yield name.replace("_", " "), _times(ours[name]), _times(peer[name])


def _backends(report: _Report) -> _Rows:
    times = ("pause", "begin", "rewrite", "rollback")
    yield "Dirty pages", *times
    portable, module = (report["details"][name] for name in ("portable", "module"))
    for pages in portable:
        pairs = (f"{_number(portable[pages][t])} / {_number(module[pages][t])}" for t in times)
        yield f"{int(pages):,}", *pairs


def _upkeep(report: _Report) -> _Rows:
    states = [report["details"][state] for state in ("unprotected", "protected")]
    yield "For each VM", "Unprotected", "Protected"
    for cost, unit in (
        ("cpu_percent", "% of a core"),
        ("memory_mib", "MiB"),
        ("link_bytes_per_second", "sends, bytes/s"),
    ):
        for name in states[1][cost]:
            values = (_number(each[cost][name]) if name in each[cost] else "" for each in states)
            yield f"{name.replace('_', ' ')}: {unit}", *values


def _answers(report: _Report) -> _Rows:
    times = report["details"]["answer"]
    yield "VMs", "First, ms", "Median, ms", "Last, ms"
    yield times["samples"], *(_number(times[f"{each}_ms"]) for each in ("min", "median", "max"))


_TABLES: Mapping[str, Callable[[_Report], _Rows]] = {
    table.__name__.lstrip("_"): table
    for table in (
        _targets,
        _points,
        _applications,
        _replies,
        _takeovers,
        _resyncs,
        _far,
        _upkeep,
        _answers,
        _cores,
        _waits,
        _losses,
        _first,
        _vcpus,
        _vhost,
        _bystanders,
        _lookups,
        _costs,
        _beside,
        _backends,
        _pauses,
        _idle,
        _growth,
    )
}


def _plot_margins(report: _Report) -> str:
    rows = []
    for name, target, _ in _TARGETS[report["benchmark"]]:
        if target is not None:
            value = report["ratios"][name]
            text = f"{_number(value)} of {target:g}"
            rows.append(svg.Bar(name, value / target, text, is_loss=value < target))
    return svg.bars("Measured over target. Left of 1 is a miss.", rows)


def _plot_ratios(report: _Report) -> str:
    ratios = {name: report["ratios"][name] for name, _, _ in _TARGETS[report["benchmark"]]}
    rows = [svg.Bar(name, value, _number(value), value < 1) for name, value in ratios.items()]
    return svg.bars("Against each peer. Left of 1 is a loss.", rows)


def _plot_dirty(report: _Report) -> str:
    ram_mib = report["details"]["headline"]["ram_mib"]
    points = [point for point in report["details"]["points"] if point["ram_mib"] == ram_mib]
    series = {
        name: {point["dirty_pages"]: point[name]["median_ms"] for point in points}
        for name in ("loadvm", "savevm", "fail", "begin", "pause")
    }
    return svg.lines(f"Milliseconds for a guest of {ram_mib:,} MiB", "dirty pages", series)


def _plot_gains(report: _Report) -> str:
    series = {
        name: {float(ms): report["ratios"][f"{name}_at_{ms}ms_vs_honest"] for ms in _SYNC_MS}
        for name in _WORKLOADS
    }
    title = "xsync's throughput over that of honest flushes. Below 1 is a loss."
    return svg.lines(title, "milliseconds for a sync", series)


def _plot_growth(report: _Report) -> str:
    rows = []
    for dimension, label in _DIMENSIONS.items():
        figures = report["details"][dimension]
        factor = figures["sizes"][1] / figures["sizes"][0]
        for cost, (usual, tenfold) in figures["costs"].items():
            name, growth = f"{label.split(',')[0]}: {cost.replace('_', ' ')}", tenfold / usual
            rows.append(svg.Bar(name, growth, f"{growth:.1f}", is_loss=growth > factor))
    return svg.bars("Growth of each cost at ten times the size. 10 is in proportion.", rows)


# A place for a plot is "<!-- BENCHMARK: plot_KIND -->".
_PLOTS: Mapping[str, Callable[[_Report], str]] = {
    plot.__name__.lstrip("_"): plot
    for plot in (_plot_margins, _plot_ratios, _plot_dirty, _plot_gains, _plot_growth)
}


def _table(table: str, report: _Report) -> list[str]:
    heading, *rows = _TABLES[table](report)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (heading, *rows)]
    lines.insert(1, "|---" * len(heading) + "|")
    if table in ("targets", "growth"):
        machine = report["machine"]
        cores = "one core" if machine["cores"] == 1 else f"{machine['cores']} cores"
        lines[:0] = [f"Under {report['accelerator']}, on {cores} of {machine['cpu']}:", ""]
    return lines


def overview(report: _Report) -> list[str]:
    """The lines of a result's main table."""
    return _table("targets" if report["benchmark"] in _TARGETS else "growth", report)


def render(published: Path = PUBLISHED) -> dict[Path, str]:
    """The page and its plots, as the results in that folder make them."""
    files = {}

    def fill(place: re.Match[str]) -> str:
        opening, benchmark, kind, closing = place.groups()
        path = published / f"{benchmark}.json"
        if not path.exists():
            lines = [f"Not published: `make bench B={benchmark} ARGS=--publish` fills this in."]
        elif kind in _PLOTS:
            plot = PLOTS / f"{benchmark}-{kind.removeprefix('plot_')}.svg"
            files[plot] = _PLOTS[kind](json.loads(path.read_text()))
            lines = [f"![A plot of these {benchmark} figures]({plot.relative_to(PAGE.parent)})"]
        else:
            lines = _table(kind, json.loads(path.read_text()))
        return "\n".join([opening, *lines, "", closing])

    files[PAGE] = _PLACE.sub(fill, PAGE.read_text())
    return files


def update() -> None:
    PLOTS.mkdir(exist_ok=True)
    for path, text in render().items():
        path.write_text(text)


def publish(benchmark: str, report: str) -> None:
    (PUBLISHED / f"{benchmark}.json").write_text(report)
    update()


if __name__ == "__main__":
    update()
