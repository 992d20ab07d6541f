# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's end of programs/agent/disk-script.c: disk requests, and the stamps that they leave."""

import itertools
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from lab.host import LabError
from lab.network.lines import Lines

SECTOR = 512
SECTORS_PER_MIB = (1 << 20) // SECTOR
GARBAGE = -1

# The stamp of each sector of a disk.
Stamps = list[int]


@dataclass(frozen=True)
class Change:
    """A request that changes `count` sectors. Only writes have a stamp."""

    verb: Literal["write", "fua", "zero", "discard"]
    disk: int
    first: int
    count: int
    stamp: int = 0

    @property
    def sectors(self) -> range:
        return range(self.first, self.first + self.count)

    def __str__(self) -> str:
        return f"{self.verb} {self.disk} {self.first} {self.count} {self.stamp}"


@dataclass(frozen=True)
class Flush:
    disk: int

    def __str__(self) -> str:
        return f"flush {self.disk}"


@dataclass(frozen=True)
class Say:
    text: object

    def __str__(self) -> str:
        return f"say {self.text}"


Request = Change | Flush | Say


class Script:
    """A channel on which a guest runs "agent disk-script"."""

    def __init__(self, channel: Lines) -> None:
        self.channel = channel
        self._tokens = itertools.count()

    def send(self, requests: Iterable[Request]) -> None:
        self.channel.send("\n".join(map(str, requests)))

    def run(self, requests: Iterable[Request]) -> None:
        """Send the requests, and wait until the guest is heard to have done them."""
        token = f"done {next(self._tokens)}"
        self.send([*requests, Say(token)])
        if (answer := self.channel.receive()) != token:
            raise LabError(f"the guest's disk script said {answer!r} instead of {token!r}")

    def read(self, disk: int) -> Stamps:
        """A whole disk, as the guest sees it."""
        answer = self.channel.ask(f"read {disk}")
        if answer is None or ":" in answer:
            raise LabError(f"the guest could not read disk {disk}: {answer}")
        runs = (map(int, run.split("*")) for run in answer.split())
        return [each for stamp, count in runs for each in [stamp] * count]


def stamps_of(data: bytes) -> Stamps:
    """What `Script.read` would make of a raw image."""
    stamps = []
    for sector, offset in enumerate(range(0, len(data), SECTOR)):
        place, stamp = struct.unpack_from("<II", data, offset)
        uniform = data[offset : offset + SECTOR - 8] == data[offset + 8 : offset + SECTOR]
        stamps.append(stamp if uniform and place == (sector if stamp else 0) else GARBAGE)
    return stamps
