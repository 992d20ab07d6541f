# SPDX-License-Identifier: GPL-2.0-or-later
"""The sizes of a full run, and of a trial."""

from dataclasses import dataclass

from benchmarks import checkpoint


@dataclass(frozen=True)
class Plan:
    guest: checkpoint.Point
    rounds: int  # of what takes milliseconds
    slow_rounds: int  # of what takes about a second
    crowd: int  # forks at once
    interval: float  # seconds between periodic points
    intervals: int


FULL = Plan(checkpoint.FULL.headline, 100, slow_rounds=5, crowd=100, interval=60, intervals=2)
QUICK = Plan(checkpoint.QUICK.headline, 5, slow_rounds=1, crowd=10, interval=5, intervals=1)
