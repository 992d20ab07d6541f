# SPDX-License-Identifier: GPL-2.0-or-later
"""The host module's RAM backend beside the portable one, against dirty pages.

On a host with KVM and /dev/specvm-cow it runs there, and otherwise in the nested host.
A round, inside an outer speculation so that nothing is copied while the guest writes:
dirty some pages, begin, write them again, fail. `pause` is all the time for which a
begin stops the vCPUs, its work ahead of the checkpoint included.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from benchmarks.result import Result, seconds_for
from benchmarks.under_kvm import PATIENCE, measured
from lab.host import LabError
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot

HEADLINE_PAGES = 25_000
# Rounds by dirty pages
FULL = {100: 9, 1000: 9, 10_000: 3, HEADLINE_PAGES: 3, 100_000: 1}
QUICK = {100: 2, HEADLINE_PAGES: 1}

_Figures = dict[str, float]


def _machine(plan: Mapping[int, int], backend: str) -> Machine:
    return Machine(memory_mib=192 + _held_mib(plan), speculation={"ram-backend": backend})


def _held_mib(plan: Mapping[int, int]) -> int:
    return max(plan) // 256 + 1


def _round(vm: LabVM, pages: int) -> _Figures:
    def dirty() -> None:
        vm.agent.call("dirty", pages, 0, timeout=PATIENCE)

    with vm.speculate(deadline=PATIENCE):
        dirty()
        before = vm.status()
        started = time.perf_counter()
        attempt = vm.begin(deadline=PATIENCE)
        begin = time.perf_counter() - started
        begun = vm.status()
        rewrite = seconds_for(dirty)
        attempt.fail()
        return {
            "pause": begun.stopped - before.stopped,
            "last_pause": begun.pause.last,
            "begin": begin,
            "rewrite": rewrite,
            "rollback": vm.status().rollback.last,
        }


def _measure(plan: Mapping[int, int], backend: str) -> dict[str, _Figures]:
    """Median milliseconds, by dirty pages."""
    figures = {}
    with boot(_machine(plan, backend)) as vm:
        vm.agent.call("hold", _held_mib(plan), timeout=PATIENCE)
        # The first speculation sets things up.
        _round(vm, min(plan))
        for pages, rounds in plan.items():
            samples = defaultdict(list)
            for _ in range(rounds):
                for name, seconds in _round(vm, pages).items():
                    samples[name].append(seconds * 1000)
            figures[str(pages)] = {name: round(median(each), 2) for name, each in samples.items()}

        digest = vm.agent.call("digest", timeout=PATIENCE)
        with vm.speculate(deadline=PATIENCE) as attempt:
            vm.agent.call("dirty", 1000)
            attempt.fail()
        if vm.agent.call("digest", timeout=PATIENCE) != digest:
            raise LabError(f"the guest's memory differs after a rollback by the {backend} backend")
    return figures


def _measure_both(quick: bool) -> dict[str, dict[str, _Figures]]:
    return {name: _measure(QUICK if quick else FULL, name) for name in ("portable", "module")}


def run(quick: bool) -> Result:
    figures, accelerator = measured(_measure_both, quick, "module")
    ratios = {}
    for pages, portable in figures["portable"].items():
        for name in ("pause", "rollback", "rewrite"):
            ratio = portable[name] / figures["module"][pages][name]
            ratios[f"{name}_at_{pages}_portable_vs_module"] = ratio
    headline = ratios[f"pause_at_{HEADLINE_PAGES}_portable_vs_module"]
    return Result({"pause_portable_vs_module": headline, **ratios}, figures, accelerator)
