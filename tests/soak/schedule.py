# SPDX-License-Identifier: GPL-2.0-or-later
"""The steps that follow from a seed."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tests.soak.faults import BLOWS, HARDSHIPS
from tests.soak.site import LINK_TIMEOUT

_LONGEST_REST = 10.0
_LONGEST_LEAD = 4.0


@dataclass(frozen=True)
class Step:
    """After `rest` seconds the hardship begins, and `lead` later comes the blow.

    Both last for `length` more. `seed` decides which unsynced writes survive a power cut.
    """

    hardship: str
    blow: str
    rest: float = 0.0
    lead: float = 1.0
    length: float = 1.0
    seed: int = 0
    number: int = 0

    def __str__(self) -> str:
        return f"{self.hardship}, after {self.lead:.1f} s {self.blow}, for {self.length:.1f} s"


def schedule(seed: int) -> Iterator[Step]:
    """Endless. Each fault has its turn before any has another."""
    chance = random.Random(seed)

    def dealt(names: Iterable[str]) -> Iterator[str]:
        for deck in itertools.repeat(list(names)):
            yield from chance.sample(deck, len(deck))

    for number, hardship, blow in zip(itertools.count(1), dealt(HARDSHIPS), dealt(BLOWS)):
        yield Step(
            hardship,
            blow,
            rest=chance.uniform(0, _LONGEST_REST),
            lead=chance.uniform(0, _LONGEST_LEAD),
            length=chance.uniform(0, 2.5 * LINK_TIMEOUT),
            seed=chance.getrandbits(32),
            number=number,
        )
