# SPDX-License-Identifier: GPL-2.0-or-later
"""Finds the frames of a replication stream, as docs/replication.md describes them."""

import struct
from dataclasses import dataclass
from enum import IntEnum

GREETING_BYTES = 12
HEAD_BYTES = 24

_TYPE_AND_LENGTH = struct.Struct("<II")


class Frame(IntEnum):
    HELLO = 1
    ACCEPT = 2
    REFUSE = 3
    EPOCH_PART = 4
    EPOCH_END = 5
    ACK = 6
    BYE = 8
    TAKEOVER = 9
    BEGIN = 10
    COMPARE = 11
    RESIZE = 12
    ANSWER = 13


@dataclass(frozen=True)
class Place:
    """A byte of the next frame of a type, or of a later one. -1 is a frame's last byte."""

    frame: Frame
    offset: int = 0
    skip: int = 0


class FrameIndex:
    """Is fed one direction of a stream from its start."""

    def __init__(self) -> None:
        self._frames: list[tuple[int, int, int]] = []  # type, start and end
        self._fed = 0
        self._next = GREETING_BYTES
        self._head = b""

    def feed(self, data: bytes) -> None:
        while (at := self._next + len(self._head) - self._fed) < len(data):
            self._head += data[at : at + _TYPE_AND_LENGTH.size - len(self._head)]
            if len(self._head) == _TYPE_AND_LENGTH.size:
                type, length = _TYPE_AND_LENGTH.unpack(self._head)
                start, self._next, self._head = self._next, self._next + HEAD_BYTES + length, b""
                self._frames.append((type, start, self._next))
        self._fed += len(data)

    def find(self, place: Place, since: int) -> int | None:
        """The position of a place among the frames that start at `since` or later."""
        found = [each for each in self._frames if each[0] == place.frame and each[1] >= since]
        if len(found) <= place.skip:
            return None
        _, start, end = found[place.skip]
        return place.offset + (end if place.offset < 0 else start)
