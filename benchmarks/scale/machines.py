# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints of larger machines and larger dirty sets, in the checkpoint benchmark's rounds."""

from collections.abc import Sequence

from benchmarks.checkpoint import Point, Samples, filled_guest, measure_rounds, speculation_round
from benchmarks.scale.costs import Costs, costs_of
from lab.machines.memory import host_memory

_DIRTY_PAGES = 1000
_SMALL_MIB = 256
_TIMES = ("pause", "begin", "fail")


def ram(sizes_mib: Sequence[int], rounds: int) -> list[Costs]:
    """The first speculation also makes RAM copy-on-write, and turns the dirty log on."""

    def measure(mib: int) -> Costs:
        first = Samples()
        with filled_guest(mib, speculation=True) as vm:
            before = host_memory(vm)
            speculation_round(vm, _DIRTY_PAGES, first)
            later = measure_rounds(vm, Point(mib, _DIRTY_PAGES), rounds)
        return {"first_pause": first.median("pause") * 1000} | costs_of(later, before, *_TIMES)

    return [measure(mib) for mib in sizes_mib]


def dirty_set(counts: Sequence[int], rounds: int) -> list[Costs]:
    with filled_guest(_SMALL_MIB, speculation=True) as vm:
        before = host_memory(vm)
        vm.begin().commit()
        return [
            costs_of(measure_rounds(vm, Point(_SMALL_MIB, pages), rounds), before, *_TIMES)
            for pages in counts
        ]


def disks(counts: Sequence[int], rounds: int) -> list[Costs]:
    def measure(count: int) -> Costs:
        with filled_guest(_SMALL_MIB, speculation=True, disks=count) as vm:
            vm.agent.run("set -e; for disk in /dev/vd*; do echo used >$disk; done; sync")
            before = host_memory(vm)
            samples = measure_rounds(vm, Point(_SMALL_MIB, _DIRTY_PAGES), rounds)
        return costs_of(samples, before, *_TIMES)

    return [measure(count) for count in counts]
