# SPDX-License-Identifier: GPL-2.0-or-later
"""What TCG hides: the first speculation of a large guest, the pause of many vCPUs, and vhost."""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.checkpoint import PAGES_PER_MIB, idle_pause
from benchmarks.loads import vhost
from benchmarks.loads.plan import FULL, QUICK, Plan
from benchmarks.result import Figures, seconds_for
from benchmarks.under_kvm import PATIENCE, measured
from lab.host import wait_for
from lab.machines.machine import Machine
from lab.machines.memory import in_huge_pages, page_faults
from lab.machines.vm import LabVM, boot

_IDLE_SECONDS = 0.02
_Figures = dict[str, float]


@contextmanager
def _tracing(vm: LabVM, pattern: str) -> Iterator[list[str]]:
    """Afterwards the list has a line for each of those trace points that the block passed."""
    lines: list[str] = []
    start = len(vm.qemu_output())
    vm.qmp("trace-event-set-state", {"name": pattern, "enable": True})
    yield lines
    vm.qmp("trace-event-set-state", {"name": pattern, "enable": False})
    lines += vm.qemu_output()[start:].splitlines()


def _pauses_ms(trace: list[str]) -> list[float]:
    return [int(ns) / 1e6 for ns in re.findall(r"speculation_pause (\d+) ns", "\n".join(trace))]


def _usual_pause_ms(vm: LabVM, rounds: int) -> float:
    return 1000 * statistics.median(idle_pause(vm, _IDLE_SECONDS) for _ in range(rounds))


def _read_memory(vm: LabVM, mib: int) -> _Figures:
    """The guest reads one word of each page that it holds."""
    faults = page_faults(vm)
    seconds = seconds_for(lambda: vm.agent.call("digest", timeout=PATIENCE))
    return {
        "ms": seconds * 1000,
        "faults_per_page": (page_faults(vm) - faults) / mib / PAGES_PER_MIB,
    }


def _settled_read_ms(vm: LabVM, mib: int) -> float:
    """Once the host has gathered the guest's memory into huge pages, if it does."""
    quiet: list[float] = []
    while len(quiet) < 3:
        time.sleep(1)
        read = _read_memory(vm, mib)
        quiet = [*quiet, read["ms"]] if read["faults_per_page"] * mib < 1 / 16 else []
    return statistics.median(quiet)


def _first_speculation(mib: int, rounds: int) -> _Figures:
    with boot(Machine(memory_mib=mib + mib // 16 + 192)) as vm:
        vm.agent.call("hold", mib, timeout=PATIENCE)
        before_ms = _settled_read_ms(vm, mib)
        huge_mib = in_huge_pages(vm) >> 20
        with _tracing(vm, "speculation_pause") as beginning:
            started = time.perf_counter()
            first = vm.begin(deadline=PATIENCE)
            begin_seconds = time.perf_counter() - started
        inside = _read_memory(vm, mib)
        first.commit()
        usual_ms = _usual_pause_ms(vm, rounds)
        with _tracing(vm, "speculation_pause") as sharing:
            wait_for(lambda: not vm.status().memory.copy_on_write, "RAM to be shared", PATIENCE)
        after = _read_memory(vm, mib)
        with _tracing(vm, "speculation_pause") as again:
            vm.begin().commit()
    return {
        "huge_mib": huge_mib,
        "usual_pause_ms": usual_ms,
        "pauses_of_first_begin": len(_pauses_ms(beginning)),
        "longest_pause_of_first_begin_ms": max(_pauses_ms(beginning)),
        "first_begin_ms": begin_seconds * 1000,
        "longest_pause_of_next_begin_ms": max(_pauses_ms(again)),
        "longest_pause_of_sharing_ms": max(_pauses_ms(sharing)),
        "read_before_ms": before_ms,
        **{f"read_inside_{name}": value for name, value in inside.items()},
        **{f"read_after_{name}": value for name, value in after.items()},
    }


def _wake_ups(vm: LabVM) -> int:
    statuses = "".join(
        path.read_text() for path in Path(f"/proc/{vm.process.pid}/task").glob("*/status")
    )
    return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", statuses, re.MULTILINE)))


def _idle_vcpus(cpus: int, rounds: int) -> _Figures:
    """The counts are those of a begin and commit, less those of two empty commands."""

    def count(commands: Callable[[], object]) -> tuple[int, int]:
        def repeat() -> None:
            for _ in range(rounds):
                commands()
                time.sleep(_IDLE_SECONDS)

        before = _wake_ups(vm)
        repeat()
        wake_ups = _wake_ups(vm) - before
        with _tracing(vm, "kvm_v*_ioctl") as ioctls:
            repeat()
        return len(ioctls), wake_ups

    with boot(Machine(cpus=cpus, memory_mib=256)) as vm:
        vm.begin().commit()
        pause_ms = _usual_pause_ms(vm, rounds)
        # Inside a speculation, nothing else pauses the VM.
        with vm.speculate(deadline=PATIENCE):
            ours = count(lambda: vm.begin().commit())
            empty = count(lambda: (vm.qmp("query-status"), vm.qmp("query-status")))
    ioctls, wake_ups = (a - b for a, b in zip(ours, empty, strict=True))
    return {"pause_ms": pause_ms, "ioctls": ioctls / rounds, "wake_ups": wake_ups / rounds}


def _measure_here(quick: bool) -> dict[str, dict[str, _Figures]]:
    plan = QUICK if quick else FULL
    return {
        "memory": {str(mib): _first_speculation(mib, plan.pauses) for mib in plan.held_mib},
        "vcpus": {str(cpus): _idle_vcpus(cpus, plan.pauses) for cpus in (1, plan.vcpus)},
        "idle": vhost.measure(plan),
    }


def measure(figures: Figures, plan: Plan) -> None:
    parts, accelerator = measured(_measure_here, plan == QUICK)
    figures.record("kvm", {"accelerator": accelerator, **parts})
    sizes = parts["memory"].values()
    one, many = parts["vcpus"].values()
    figures.ratios |= {
        "kvm_usual_vs_first_pause": min(
            each["usual_pause_ms"] / each["longest_pause_of_first_begin_ms"] for each in sizes
        ),
        "kvm_read_inside_vs_before": min(
            each["read_before_ms"] / each["read_inside_ms"] for each in sizes
        ),
        "kvm_usual_vs_sharing_pause": min(
            each["usual_pause_ms"] / each["longest_pause_of_sharing_ms"] for each in sizes
        ),
        "kvm_read_after_vs_before": min(
            each["read_before_ms"] / each["read_after_ms"] for each in sizes
        ),
        "kvm_pause_one_vs_many_vcpus": one["pause_ms"] / many["pause_ms"],
    }
    if idle := parts["idle"].values():
        figures.ratios["kvm_idle_throughput"] = min(each["ours_vs_plain"] for each in idle)
