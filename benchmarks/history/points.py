# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep and rewind, beside begin, savevm and loadvm. Each follows the same dirtying of pages."""

import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks import checkpoint
from benchmarks.checkpoint import Samples, checked_rollback, filled_guest
from benchmarks.history.plan import Plan
from benchmarks.result import Figures, progress
from lab.host import LabError
from lab.machines.vm import LabVM

_PAGE = 4096


def _allocated(vm: LabVM) -> int:
    """As the file system counts it, so with indexes and padding."""
    if not (path := vm.history().path):
        raise LabError("the points have no file, so they are not durable")
    return sum(each.stat().st_blocks * 512 for each in Path(path).parent.iterdir())


def _begin(vm: LabVM, plan: Plan, samples: Samples) -> None:
    """Before the first point, so that what points add to every pause counts against a keep."""
    vm.begin().commit()
    for _ in range(plan.rounds):
        vm.agent.call("dirty", plan.guest.dirty_pages)
        vm.begin().commit()
        pause = vm.status().pause
        samples.seconds["begin_pause"].append(pause.last)
        samples.pages_copied.append(pause.last_pages)


def _keep(vm: LabVM, plan: Plan, samples: Samples) -> float:
    """Returns the mean bytes of a point."""
    with samples.timing("first_keep"):
        vm.keep()
    before = _allocated(vm)
    for number in range(plan.rounds):
        vm.agent.call("dirty", plan.guest.dirty_pages)
        with samples.timing("keep"):
            vm.keep(f"kept-{number}")
        samples.seconds["keep_pause"].append(vm.status().pause.last)
    return (_allocated(vm) - before) / plan.rounds


def _rewind(vm: LabVM, pages: int, name: str, samples: Samples) -> None:
    vm.keep(name)
    vm.agent.call("dirty", pages)
    with samples.timing("rewind_to_answer"):
        with samples.timing("rewind"):
            vm.rewind(name)
        vm.agent.call("echo")


def measure(plan: Plan, figures: Figures) -> None:
    snapshots = replace(checkpoint.FULL, peer_rounds=plan.slow_rounds)
    peer = checkpoint.measure_snapshots(snapshots, [plan.guest])[plan.guest]
    progress("keep and rewind")
    ours, pages = Samples(), plan.guest.dirty_pages
    with filled_guest(plan.guest.ram_mib, speculation=True) as vm:
        _begin(vm, plan, ours)
        stored = _keep(vm, plan, ours)
        for number in range(plan.rounds):
            _rewind(vm, pages, f"recent-{number}", ours)
        with checked_rollback(vm):
            _rewind(vm, pages, "checked", Samples())

    changed = statistics.median_low(ours.pages_copied) * _PAGE
    figures.record("points", ours.summary() | peer.summary())
    figures.record("point_kib", {"changed": changed >> 10, "stored": round(stored / 1024)})
    figures.ratios |= {
        "begin_vs_keep_pause": ours.median("begin_pause") / ours.median("keep_pause"),
        "keep_vs_savevm": peer.median("savevm") / ours.median("keep"),
        "first_keep_vs_savevm": peer.median("savevm") / ours.median("first_keep"),
        "changed_over_stored": changed / stored,
        "rewind_vs_loadvm": peer.median("loadvm") / ours.median("rewind"),
        "rewind_to_answer_vs_loadvm": peer.median("loadvm_to_answer")
        / ours.median("rewind_to_answer"),
    }
