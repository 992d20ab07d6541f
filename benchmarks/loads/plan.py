# SPDX-License-Identifier: GPL-2.0-or-later
"""The sizes of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: int  # of one turn
    written_mib: int
    packets: int
    commands: int


FULL = Plan(rounds=3, seconds=2, written_mib=512, packets=300_000, commands=20)
QUICK = Plan(rounds=1, seconds=1, written_mib=64, packets=10_000, commands=2)
