# SPDX-License-Identifier: GPL-2.0-or-later
"""Applications that speculate, against the same applications waiting."""

from benchmarks.predict import lookups, verified
from benchmarks.result import Result


def run(quick: bool) -> Result:
    parts = [measure(quick) for measure in (lookups.measure, verified.measure)]
    return Result(
        {name: value for part in parts for name, value in part.ratios.items()},
        {name: value for part in parts for name, value in part.details.items()},
    )
