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
    held_mib: tuple[int, ...]
    vcpus: int
    pauses: int


FULL = Plan(
    rounds=3,
    seconds=2,
    written_mib=512,
    packets=300_000,
    commands=20,
    held_mib=(256, 2048),
    vcpus=16,
    pauses=41,
)
QUICK = Plan(
    rounds=1,
    seconds=1,
    written_mib=64,
    packets=10_000,
    commands=2,
    held_mib=(128,),
    vcpus=4,
    pauses=5,
)
