# SPDX-License-Identifier: GPL-2.0-or-later
"""The hard cases: heavy loads while protected and within speculations, the commands, and KVM."""

from benchmarks.loads import commands, kvm, protected, speculating, xsync
from benchmarks.loads.plan import FULL, QUICK
from benchmarks.result import Figures, Result


def run(quick: bool) -> Result:
    figures = Figures()
    for part in (protected, speculating, xsync, commands, kvm):
        part.measure(figures, QUICK if quick else FULL)
    return Result(figures.ratios, figures.details)
