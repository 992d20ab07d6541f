# SPDX-License-Identifier: GPL-2.0-or-later
"""Puts outgoing streams together again, across packets and epochs.

Of each unbroken stretch of a stream, only the two ends are kept: nothing new can touch the
rest. So a segment meets its neighbours in whichever order they are sent.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from specvm.verify.epoch import Epoch
from specvm.verify.packets import FIN, RST, SYN, Flow, Segment, segments
from specvm.verify.verifier import State

MAX_STREAMS = 16384
MAX_STRETCHES = 64
MAX_BYTES = 32 << 20

_SEQUENCE_SPACE = 1 << 32

StreamKey = Flow | str


@dataclass(frozen=True, slots=True)
class Piece:
    """New bytes of a stream, with the known bytes on both sides.

    `stream` tells streams apart, and its `str` names one. `begins_midway` means that what
    comes before is unknown, and `is_last` that it takes the stream further. A stream that
    closes ends in an empty piece.
    """

    stream: StreamKey
    data: bytes
    begins_midway: bool = False
    is_last: bool = False


class _Stretch(NamedTuple):
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class _Stream(NamedTuple):
    """`origin` is where it begins, if that was seen. The stretches are in order."""

    origin: int | None = None
    stretches: tuple[_Stretch, ...] = ()

    @property
    def end(self) -> int:
        return self.stretches[-1].end if self.stretches else self.origin or 0

    @property
    def size(self) -> int:
        """With about what Python needs for each stretch."""
        return sum(len(each.data) + 128 for each in self.stretches)


def reassemble(epoch: Epoch, state: State, context: int) -> Iterator[Piece]:
    """The epoch's TCP, UDP, fragments and character streams, for `Verifier.follow`.

    Every run of up to `context` + 1 bytes that the epoch completes is whole in some piece.
    """
    known, size = state.get(_Streams, ({}, 0))
    streams = _Streams(dict(known), size, max(context, 1))
    for region in epoch.output:
        if region.kind == "bytes":
            yield from streams.add(region.place(), None, region.data)
        else:
            for segment in segments(region.data):
                yield from streams.add_segment(segment)
    yield from streams.flush_all()
    state[_Streams] = streams.known, streams.size


class _Streams:
    def __init__(self, known: dict[StreamKey, _Stream], size: int, context: int) -> None:
        self.known = known  # the least recently used comes first
        self.size = size
        self._context = context
        # Most segments follow the one before, and are cheaper to splice in together.
        self._runs: dict[StreamKey, tuple[int, bytearray]] = {}

    def add_segment(self, segment: Segment) -> Iterator[Piece]:
        flow, sequence, flags, data = segment
        if flags & SYN and sequence is not None:
            yield from self._flush(flow)
            sequence += 1
            if self.known.get(flow, _Stream()).origin != sequence:
                self._remember(flow, _Stream(sequence))
        if data:
            yield from self.add(flow, sequence, data)
        if flags & (FIN | RST):
            yield from self._flush(flow)
            yield Piece(flow, b"", is_last=True)

    def add(self, key: StreamKey, sequence: int | None, data: memoryview) -> Iterator[Piece]:
        run = self._runs.get(key)
        end = run[0] + len(run[1]) if run else self.known.get(key, _Stream()).end
        start = end if sequence is None else _unwrap(sequence, end)
        if run and start == end:
            run[1].extend(data)
        else:
            yield from self._flush(key)
            self._runs[key] = (start, bytearray(data))

    def flush_all(self) -> Iterator[Piece]:
        for key in list(self._runs):
            yield from self._flush(key)

    def _flush(self, key: StreamKey) -> Iterator[Piece]:
        if run := self._runs.pop(key, None):
            yield from self._splice(key, _Stretch(run[0], bytes(run[1])))

    def _splice(self, key: StreamKey, new: _Stretch) -> Iterator[Piece]:
        stream = self.known.get(key, _Stream())
        touched = [old for old in stream.stretches if old.start <= new.end and new.start <= old.end]
        whole = _overlay([*touched, new])
        if touched == [whole]:
            return  # sent again
        midway = whole.start != stream.origin and not (touched and touched[0].start < new.start)
        is_last = not stream.stretches or new.end > stream.end
        yield Piece(key, whole.data, midway, is_last)
        # Where segments contradict each other, a receiver may believe either.
        if touched and (first_wins := _overlay([new, *touched])) != whole:
            yield Piece(key, first_wins.data, midway, is_last)
        others = (old for old in stream.stretches if old not in touched)
        stretches = sorted([*others, *self._ends(whole)])[-MAX_STRETCHES:]
        self._remember(key, _Stream(stream.origin, tuple(stretches)))

    def _ends(self, whole: _Stretch) -> list[_Stretch]:
        kept = self._context
        if len(whole.data) <= 2 * kept:
            return [whole]
        return [
            _Stretch(whole.start, whole.data[:kept]),
            _Stretch(whole.end - kept, whole.data[-kept:]),
        ]

    def _remember(self, key: StreamKey, stream: _Stream) -> None:
        self.size += stream.size - self.known.pop(key, _Stream()).size
        self.known[key] = stream
        while len(self.known) > MAX_STREAMS or self.size > MAX_BYTES:
            self.size -= self.known.pop(next(iter(self.known))).size


def _unwrap(sequence: int, near: int) -> int:
    half = _SEQUENCE_SPACE // 2
    return near + (sequence - near + half) % _SEQUENCE_SPACE - half


def _overlay(stretches: list[_Stretch]) -> _Stretch:
    """Together they have no gap. Later ones cover earlier ones."""
    start = min(each.start for each in stretches)
    data = bytearray(max(each.end for each in stretches) - start)
    for each in stretches:
        data[each.start - start : each.end - start] = each.data
    return _Stretch(start, bytes(data))
