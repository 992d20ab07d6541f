# SPDX-License-Identifier: GPL-2.0-or-later
"""Begin and fail beside savevm and loadvm, against dirty pages and RAM size.

The peer is the same binary and machine without the speculation object. The guest
fills half of its RAM with bytes that do not compress. A round is: dirty some pages,
begin (or savevm), dirty as many others, fail (or loadvm). Commands are timed by the
QMP client; `pause` and `rollback` are QEMU's own times of stopped vCPUs.
"""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.result import Result, progress, summarize_ms
from lab.host import LabError
from lab.machines import saved
from lab.machines.devices import Disk, Nic, create_image
from lab.machines.machine import Machine
from lab.machines.memory import host_memory
from lab.machines.vm import LabVM, boot, start

PAGES_PER_MIB = 256


@dataclass(frozen=True, order=True)
class Point:
    ram_mib: int
    dirty_pages: int

    @property
    def held_mib(self) -> int:
        return self.ram_mib // 2


@dataclass(frozen=True)
class Plan:
    """`rounds` has the points in the order of measurement, with our rounds at each."""

    headline: Point
    rounds: Mapping[Point, int]
    peer_rounds: int


FULL = Plan(
    headline=Point(1024, 1000),
    rounds={
        Point(1024, 1000): 500,
        Point(1024, 100): 200,
        Point(1024, 10_000): 100,
        Point(1024, 50_000): 100,
        Point(256, 1000): 200,
        Point(4096, 1000): 200,
    },
    peer_rounds=5,
)
QUICK = Plan(Point(256, 1000), {Point(256, 1000): 20, Point(384, 1000): 20}, peer_rounds=1)


@dataclass
class Samples:
    """What one VM gave at one point."""

    seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    memory: list[int] = field(default_factory=list)
    pages_copied: list[int] = field(default_factory=list)
    pages_restored: list[int] = field(default_factory=list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name].append(time.perf_counter() - started)

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def summary(self) -> dict[str, object]:
        return {name: summarize_ms(times) for name, times in self.seconds.items()}


@contextmanager
def guest_machine(ram_mib: int, speculation: bool, disks: int = 1) -> Iterator[Machine]:
    with tempfile.TemporaryDirectory(prefix="specvm-bench-", dir="/var/tmp") as folder:
        images = (create_image(Path(folder, f"disk{n}.qcow2"), 64, "qcow2") for n in range(disks))
        drives = [Disk(image.stem, image, "qcow2") for image in images]
        yield Machine(
            memory_mib=ram_mib,
            devices=[*drives, Nic("net", forward=[7000])],
            speculation={} if speculation else None,
        )


def fill(vm: LabVM, ram_mib: int) -> None:
    vm.agent.call("hold", Point(ram_mib, 0).held_mib, timeout=600)


@contextmanager
def filled_guest(ram_mib: int, *, speculation: bool, disks: int = 1) -> Iterator[LabVM]:
    with guest_machine(ram_mib, speculation, disks) as machine, boot(machine) as vm:
        fill(vm, ram_mib)
        yield vm


@contextmanager
def checked_rollback(vm: LabVM) -> Iterator[None]:
    """The block must leave the guest's memory as it found it, or its time means nothing."""
    before = vm.agent.call("digest")
    yield
    if vm.agent.call("digest") != before:
        raise LabError("the guest's memory differs after a rollback")


def speculation_round(vm: LabVM, pages: int, samples: Samples) -> None:
    with samples.timing("begin"):
        attempt = vm.begin()
    vm.agent.call("dirty", pages)
    samples.memory.append(host_memory(vm))
    with samples.timing("fail_to_answer"):
        with samples.timing("fail"):
            attempt.fail()
        vm.agent.call("echo")
    status = vm.status()
    samples.seconds["pause"].append(status.pause.last)
    samples.seconds["rollback"].append(status.rollback.last)
    samples.pages_copied.append(status.pause.last_pages)
    samples.pages_restored.append(status.rollback.last_pages)


def idle_pause(vm: LabVM, after_seconds: float) -> float:
    time.sleep(after_seconds)
    vm.begin().commit()
    return vm.status().pause.last


def snapshot_round(vm: LabVM, pages: int, samples: Samples) -> None:
    def snapshot(command: str) -> None:
        if complaint := vm.hmp(f"{command} bench"):
            raise LabError(f"{command}: {complaint}")

    with samples.timing("savevm"):
        snapshot("savevm")
    vm.agent.call("dirty", pages)
    with samples.timing("loadvm_to_answer"):
        with samples.timing("loadvm"):
            snapshot("loadvm")
        vm.agent.call("echo")
    snapshot("delvm")


def measure_rounds(vm: LabVM, point: Point, rounds: int) -> Samples:
    progress(f"begin and fail: {point.ram_mib} MiB, {point.dirty_pages} dirty pages")
    samples = Samples()
    for _ in range(rounds):
        vm.agent.call("dirty", point.dirty_pages)
        speculation_round(vm, point.dirty_pages, samples)
    with checked_rollback(vm):
        speculation_round(vm, point.dirty_pages, Samples())
    return samples


def measure_speculation(plan: Plan, points: list[Point]) -> tuple[Samples, dict[Point, Samples]]:
    """The first round, which makes RAM copy-on-write, and all later ones."""
    first = Samples()
    with filled_guest(points[0].ram_mib, speculation=True) as vm:
        speculation_round(vm, points[0].dirty_pages, first)
        return first, {point: measure_rounds(vm, point, plan.rounds[point]) for point in points}


def measure_snapshots(plan: Plan, points: list[Point]) -> dict[Point, Samples]:
    measured = {point: Samples() for point in points}
    with filled_guest(points[0].ram_mib, speculation=False) as vm:
        # Before any snapshot, whose buffers would count against the peer.
        memory = host_memory(vm)
        for point, samples in measured.items():
            progress(f"savevm and loadvm: {point.ram_mib} MiB, {point.dirty_pages} dirty pages")
            samples.memory.append(memory)
            for _ in range(plan.peer_rounds):
                vm.agent.call("dirty", point.dirty_pages)
                with checked_rollback(vm):
                    snapshot_round(vm, point.dirty_pages, samples)
    return measured


def set_up_fastest_file(vm: LabVM) -> None:
    saved.use_mapped_ram(vm, True)
    vm.qmp("migrate-set-capabilities", {"capabilities": [{"capability": "multifd", "state": True}]})
    vm.qmp("migrate-set-parameters", {"multifd-channels": min(8, len(os.sched_getaffinity(0)))})


def measure_files(plan: Plan) -> Samples:
    """QEMU's fastest own way. Disks and the start of the QEMU that loads are not counted."""
    progress("migration to a file with mapped-ram")
    samples = Samples()
    with (
        guest_machine(plan.headline.ram_mib, speculation=False) as machine,
        tempfile.TemporaryDirectory(prefix="specvm-bench-", dir="/var/tmp") as folder,
        boot(machine) as vm,
    ):
        fill(vm, plan.headline.ram_mib)
        set_up_fastest_file(vm)
        digest, state = vm.agent.call("digest"), Path(folder, "state")
        vm.qmp("stop")
        for _ in range(plan.peer_rounds):
            with samples.timing("save"):
                saved.save(vm, state)
            with start(saved.incoming(machine)) as restored:
                set_up_fastest_file(restored)
                with samples.timing("load"):
                    restored.qmp("migrate-incoming", {"uri": f"file:{state}"})
                    saved.await_migration(restored)
                restored.qmp("cont")
                if restored.agent.call("digest") != digest:
                    raise LabError("the guest's memory differs after a load")
            state.unlink()
            vm.qmp("cont")
            vm.qmp("stop")
    return samples


def describe(point: Point, ours: Samples, peer: Samples) -> dict[str, object]:
    return {
        "ram_mib": point.ram_mib,
        "held_mib": point.held_mib,
        "dirty_pages": point.dirty_pages,
        "pages_copied_in_pause": statistics.median_low(ours.pages_copied),
        "pages_restored": statistics.median_low(ours.pages_restored),
        **ours.summary(),
        **peer.summary(),
        "host_memory_mib": {
            "median": statistics.median_low(ours.memory) >> 20,
            "peak": max(ours.memory) >> 20,
            "stock": max(peer.memory) >> 20,
        },
    }


def against_snapshots(ours: Samples, peer: Samples) -> dict[str, float]:
    return {
        "begin_vs_savevm": peer.median("savevm") / ours.median("begin"),
        "fail_vs_loadvm": peer.median("loadvm") / ours.median("fail"),
    }


def run(quick: bool) -> Result:
    plan = QUICK if quick else FULL
    first: dict[int, Samples] = {}
    ours: dict[Point, Samples] = {}
    peer: dict[Point, Samples] = {}
    for ram_mib in dict.fromkeys(point.ram_mib for point in plan.rounds):
        points = [point for point in plan.rounds if point.ram_mib == ram_mib]
        first[ram_mib], later = measure_speculation(plan, points)
        ours |= later
        peer |= measure_snapshots(plan, points)

    new, old = ours[plan.headline], peer[plan.headline]
    file = measure_files(plan)
    by_ram = [ours[each] for each in sorted(ours) if each.dirty_pages == plan.headline.dirty_pages]
    ratios = {
        **against_snapshots(new, old),
        "begin_vs_mapped_ram": file.median("save") / new.median("begin"),
        "fail_vs_mapped_ram": file.median("load") / new.median("fail"),
        "fail_to_answer_vs_loadvm": old.median("loadvm_to_answer") / new.median("fail_to_answer"),
        "first_begin_vs_savevm": old.median("savevm")
        / first[plan.headline.ram_mib].median("begin"),
        "stock_memory_over_peak": max(old.memory) / max(new.memory),
        "pause_at_least_over_most_ram": by_ram[0].median("pause") / by_ram[-1].median("pause"),
    }
    details = {
        "headline": vars(plan.headline),
        "points": [describe(point, ours[point], peer[point]) for point in sorted(ours)],
        "mapped_ram": file.summary(),
        "first_round": [{"ram_mib": size, **first[size].summary()} for size in sorted(first)],
    }
    return Result(ratios, details)
