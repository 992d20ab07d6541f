# SPDX-License-Identifier: GPL-2.0-or-later
"""Restore points and forks, beside savevm, loadvm and QEMUs that load a mapped-ram file."""

from benchmarks.history import forks, periodic, points, shell
from benchmarks.history.plan import FULL, QUICK
from benchmarks.result import Figures, Result


def run(quick: bool) -> Result:
    plan, figures = QUICK if quick else FULL, Figures()
    figures.record("guest", vars(plan.guest))
    for part in (points, forks, shell, periodic):
        part.measure(plan, figures)
    return Result(figures.ratios, figures.details)
