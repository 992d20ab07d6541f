# SPDX-License-Identifier: GPL-2.0-or-later
"""How time and memory grow when one thing is ten times its usual size.

The peer is the same VM at the usual size. A ratio of 1 is a cost that stays the same, and
one of 0.1 a cost that grows in proportion.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.result import Figures, Result, progress
from benchmarks.scale import held, machines
from benchmarks.scale.costs import Costs

FACTOR = 10


@dataclass(frozen=True)
class Dimension:
    """`measure` takes sizes in rising order and a number of rounds."""

    measure: Callable[[Sequence[int], int], list[Costs]]
    usual: int
    rounds: int
    quick_usual: int


DIMENSIONS: Mapping[str, Dimension] = {
    "ram": Dimension(machines.ram, usual=1024, rounds=200, quick_usual=192),
    "dirty": Dimension(machines.dirty_set, usual=1000, rounds=100, quick_usual=1000),
    "disks": Dimension(machines.disks, usual=2, rounds=100, quick_usual=1),
    "flows": Dimension(held.flows, usual=100, rounds=9, quick_usual=10),
    "held": Dimension(held.output, usual=6, rounds=9, quick_usual=1),
    "journal": Dimension(held.journal, usual=25, rounds=5, quick_usual=2),
}


class Growth(Figures):
    def measure(self, name: str, quick: bool) -> None:
        dimension = DIMENSIONS[name]
        usual = dimension.quick_usual if quick else dimension.usual
        sizes = (usual, FACTOR * usual)
        progress(f"{name}: {usual} and {FACTOR * usual}")
        small, large = dimension.measure(sizes, 2 if quick else dimension.rounds)
        costs = {cost: [round(small[cost], 3), round(large[cost], 3)] for cost in small}
        self.record(name, {"sizes": sizes, "costs": costs})
        for cost in small:
            self.ratios[f"{name}_{cost}_usual_over_tenfold"] = small[cost] / large[cost]


def run(quick: bool) -> Result:
    growth = Growth()
    for name in DIMENSIONS:
        growth.measure(name, quick)
    return Result(growth.ratios, growth.details)
