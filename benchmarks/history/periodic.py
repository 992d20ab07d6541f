# SPDX-License-Identifier: GPL-2.0-or-later
"""A busy guest with periodic points, beside one without the speculation object.

The interval is the real one, since RAM is shared again between points that are far apart.
The two take short turns, so that a drift of the machine's speed drops out.
"""

import statistics
import time

from benchmarks.checkpoint import PAGES_PER_MIB, filled_guest
from benchmarks.history.plan import Plan
from benchmarks.result import Figures, progress, seconds_for, summarize_ms
from lab.host import LabError, wait_for
from lab.machines.vm import LabVM

_WORKING_SET_MIB = 64
_JOBS_FOR_EACH_OF_PEER = 3
# The peer has no turn in these shares of an interval around a point, whose cost it would bear.
_BEFORE, _AFTER = 0.02, 0.08


def _job(vm: LabVM) -> float:
    def work() -> None:
        vm.agent.call("dirty", _WORKING_SET_MIB * PAGES_PER_MIB, 0)
        vm.agent.run("dd if=/dev/zero bs=1M count=4 | sha256sum")

    return seconds_for(work)


def measure(plan: Plan, figures: Figures) -> None:
    progress(f"a point every {plan.interval:g} s")
    seconds: dict[str, list[float]] = {"stock": [], "between_points": [], "around_points": []}
    with (
        filled_guest(plan.guest.ram_mib, speculation=False) as stock,
        filled_guest(plan.guest.ram_mib, speculation=True) as vm,
    ):
        _job(stock)
        _job(vm)
        vm.keep_every(plan.interval)  # returns after a first point, which has all RAM
        last = time.time()
        end = last + (plan.intervals + _AFTER) * plan.interval
        time.sleep(_AFTER * plan.interval)

        def is_near_point() -> bool:
            return not _AFTER <= (time.time() - last) / plan.interval % 1 < 1 - _BEFORE

        while time.time() < end:
            for _ in range(_JOBS_FOR_EACH_OF_PEER):
                kind = "around_points" if is_near_point() else "between_points"
                seconds[kind].append(_job(vm))
            if not is_near_point():
                seconds["stock"].append(_job(stock))
        wait_for(lambda: len(vm.history().points) > plan.intervals, "the last point", 10)
        if (schedule := vm.history().schedule) and schedule.error:
            raise LabError(f"a periodic point failed: {schedule.error}")

    figures.record(
        "periodic",
        {
            name: summarize_ms(times) | {"mean_ms": round(statistics.mean(times) * 1000, 3)}
            for name, times in seconds.items()
            if times
        },
    )
    ours = statistics.mean(seconds["between_points"] + seconds["around_points"])
    figures.ratios["periodic_throughput"] = statistics.mean(seconds["stock"]) / ours
