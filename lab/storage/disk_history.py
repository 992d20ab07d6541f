# SPDX-License-Identifier: GPL-2.0-or-later
"""Random disk requests, and the states in which honest disks could be left by them."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lab.storage.disk_script import SECTORS_PER_MIB, Change, Flush, Request, Say, Stamps

# qcow2 ignores a discard of less than a cluster.
_CLUSTER = 128
_HOT_SECTORS = 256


@dataclass(frozen=True)
class Step:
    """Changes to one disk that are all durable when the step is over."""

    changes: Sequence[Change]
    flush: bool = True

    @property
    def requests(self) -> list[Request]:
        return [*self.changes, *([Flush(self.changes[0].disk)] if self.flush else [])]


class History:
    """Invents steps for some disks, and knows what the disks hold after each."""

    def __init__(self, start: Sequence[Stamps], seed: int = 0) -> None:
        self.start = [list(disk) for disk in start]
        self.steps: list[Step] = []
        self._chance = random.Random(seed)
        # Far from those of other seeds, so that a stale stamp is never taken for a new one.
        self._stamp = self._chance.randrange(1, 2**30)

    def add(self, *steps: Step, report: bool = False) -> list[Request]:
        """The steps' requests. With `report`, the guest says the number of each when done."""
        requests: list[Request] = []
        for step in steps:
            self.steps.append(step)
            requests += step.requests
            if report:
                requests.append(Say(len(self.steps)))
        return requests

    def extend(self, count: int, *, report: bool = False) -> list[Request]:
        """Add random steps: flushed writes, FUA writes, zeroes and discards."""
        return self.add(*(self._random_step() for _ in range(count)), report=report)

    def write(self, disk: int, first: int = 0, count: int = 8, *, fua: bool = False) -> Change:
        """A write with a new stamp."""
        self._stamp += 1
        return Change("fua" if fua else "write", disk, first, count, self._stamp)

    def fill(self, disk: int) -> list[Request]:
        """Add one step of large sequential writes over a whole disk."""
        part = SECTORS_PER_MIB // 2
        starts = range(0, len(self.start[disk]), part)
        return self.add(Step([self.write(disk, first, part) for first in starts]))

    def flushed_writes(self, count: int, sectors: int = 8) -> list[Request]:
        """Add steps of one write each, on the disks in turn."""
        steps = []
        for index in range(count):
            disk = index % len(self.start)
            first = self._chance.randrange(len(self.start[disk]) // sectors) * sectors
            steps.append(Step([self.write(disk, first, sectors)]))
        return self.add(*steps)

    def forget_after(self, count: int) -> None:
        """Follow a rollback to where `count` steps were done."""
        del self.steps[count:]

    def state(self, count: int | None = None) -> list[Stamps]:
        """The disks after `count` steps, or after all."""
        disks = [list(disk) for disk in self.start]
        for step in self.steps[:count]:
            _apply(disks, step.changes)
        return disks

    def prefix(self, found: Sequence[Stamps], at_least: int = 0) -> int | None:
        """How many steps all the disks hold, with any sectors of one more. None if no count fits.

        That is what a power cut may leave of honest disks.
        """
        disks = self.state(at_least)
        wrong = {
            (disk, sector)
            for disk, (ours, theirs) in enumerate(zip(disks, found, strict=True))
            for sector, (expected, stamp) in enumerate(zip(ours, theirs, strict=True))
            if expected != stamp
        }
        for count in range(at_least, len(self.steps)):
            changes = self.steps[count].changes
            touched = [(c.disk, sector, c.stamp) for c in changes for sector in c.sectors]
            if wrong <= {(disk, at) for disk, at, stamp in touched if found[disk][at] == stamp}:
                return count
            for disk, sector, stamp in touched:
                (wrong.discard if found[disk][sector] == stamp else wrong.add)((disk, sector))
        return None if wrong else len(self.steps)

    def _random_step(self) -> Step:
        disk = self._chance.randrange(len(self.start))
        kind = self._chance.random()
        if kind < 0.15:
            return Step([self.write(disk, *self._random_range(disk), fua=True)], flush=False)
        if kind < 0.25:
            return Step([Change("zero", disk, *self._random_range(disk))])
        if kind < 0.3:
            first = self._random_range(disk)[0] // _CLUSTER * _CLUSTER
            return Step([Change("discard", disk, first, _CLUSTER)])
        writes = self._chance.choice([1, 1, 1, 2, 4])
        return Step([self.write(disk, *self._random_range(disk)) for _ in range(writes)])

    def _random_range(self, disk: int) -> tuple[int, int]:
        """Half of them start in a small area, so that they overlap in every way."""
        count = self._chance.choice([1, 3, 8, 8, 8, 17, 64, 250])
        end = self._chance.choice([_HOT_SECTORS, len(self.start[disk]) - count + 1])
        return self._chance.randrange(end), count


def _apply(disks: Sequence[Stamps], changes: Iterable[Change]) -> None:
    for change in changes:
        end = change.first + change.count
        disks[change.disk][change.first : end] = [change.stamp] * change.count
