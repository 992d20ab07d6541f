# SPDX-License-Identifier: GPL-2.0-or-later
"""Puts outgoing streams together again, across packets and intervals.

Of each unbroken stretch of a stream, only the two ends are kept: nothing new can touch the
rest. So a segment meets its neighbours in whichever order they are sent.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from specvm.verify.known import Known, Stretch, known_in, overlay
from specvm.verify.packets import FIN, RST, SYN, Flow, Segment, segments
from specvm.verify.replies import Decoder
from specvm.verify.verifier import State
from specvm.verify.view import Epoch

# Seconds of silence after which a flow is over. The peer's reset is not to be seen, so an open
# connection gets as long as in Linux's conntrack. Any other flow may only be sent again.
OPEN_LIFETIME = 5 * 86400
LIFETIME = 300

_MAX_WINDOW = 1 << 30
_NOTE = struct.Struct("<qq???")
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


@dataclass(slots=True)
class _Stream:
    key: StreamKey
    space: bytes
    origin: int = 0  # where it begins, with `has_origin`
    end: int = 0
    has_origin: bool = False
    has_data: bool = False
    is_closed: bool = False
    # Most segments follow the one before, and are cheaper to splice in together.
    run_start: int = 0
    run: bytearray = field(default_factory=bytearray)

    @property
    def note(self) -> bytes:
        return _NOTE.pack(self.origin, self.end, self.has_origin, self.has_data, self.is_closed)

    @property
    def lifetime(self) -> int | None:
        if isinstance(self.key, str):
            return None
        is_open = self.key.protocol == "TCP" and self.has_data and not self.is_closed
        return OPEN_LIFETIME if is_open else LIFETIME


def reassemble(epoch: Epoch, state: State, context: int) -> Iterator[Piece]:
    """The interval's TCP, UDP, fragments and character streams, for `Verifier.follow`.

    Every run of up to `context` + 1 bytes that the interval completes is whole in some piece.
    What the guest's agent sends in base64 also comes decoded, in streams of its own.
    """
    if not epoch.output:
        return
    with known_in(state, reassemble, context) as known:
        streams = _Streams(known)
        for region in epoch.output:
            if region.kind == "bytes":
                yield from streams.add(region.place(), None, region.data)
            else:
                for segment in segments(region.data):
                    yield from streams.add_segment(segment)
        for name, data in _decode_replies(epoch, state, context):
            yield from streams.add(name, None, memoryview(data))
        yield from streams.finish()
        known.expire()


def _decode_replies(epoch: Epoch, state: State, context: int) -> Iterator[tuple[str, bytes]]:
    """No interval says which channel is the agent's, so any may be."""
    channels: dict[str, list[memoryview]] = {}
    for region in epoch.output:
        if region.kind == "bytes":
            channels.setdefault(region.name, []).append(region.data)
    for channel, parts in channels.items():
        key = Decoder, channel, context
        state[key], found = state.get(key, Decoder()).feed(b"".join(parts))
        yield from ((f"{name} on {channel}", data) for name, data in found)


class _Streams:
    """Those that one interval adds to."""

    def __init__(self, known: Known) -> None:
        self._known = known
        self._streams: dict[StreamKey, _Stream] = {}

    def add_segment(self, segment: Segment) -> Iterator[Piece]:
        flow, sequence, flags, data = segment
        if flags & SYN and sequence is not None:
            sequence += 1
            yield from self._flush(stream := self._get(flow))
            if not stream.has_origin or stream.origin != sequence:
                if stream.has_data:
                    self._known.forget(stream.space)
                self._streams[flow] = _Stream(flow, stream.space, sequence, sequence, True)
        if data:
            yield from self.add(flow, sequence, data)
        if flags & (FIN | RST):
            yield from self._flush(stream := self._get(flow))
            stream.is_closed = True
            yield Piece(flow, b"", is_last=True)

    def add(self, key: StreamKey, sequence: int | None, data: memoryview) -> Iterator[Piece]:
        stream = self._get(key)
        end = stream.run_start + len(stream.run) if stream.run else stream.end
        start = end if sequence is None else _unwrap(sequence, end)
        if not stream.run or start != end:
            yield from self._flush(stream)
            stream.run_start = start
        stream.run += data

    def finish(self) -> Iterator[Piece]:
        for stream in self._streams.values():
            yield from self._flush(stream)
            self._known.set_note(stream.space, stream.note, stream.lifetime)

    def _get(self, key: StreamKey) -> _Stream:
        if key not in self._streams:
            note = self._known.note(space := self._known.space(key))
            self._streams[key] = _Stream(key, space, *(_NOTE.unpack(note) if note else ()))
        return self._streams[key]

    def _flush(self, stream: _Stream) -> Iterator[Piece]:
        if stream.run:
            yield from self._splice(stream, Stretch(stream.run_start, bytes(stream.run)))
            stream.run.clear()

    def _splice(self, stream: _Stream, new: Stretch) -> Iterator[Piece]:
        known = self._known
        touched = known.touching(stream.space, new.start, new.end) if stream.has_data else []
        whole = overlay([*touched, new])
        if touched == [whole]:
            return  # sent again
        is_first = stream.has_origin and whole.start == stream.origin
        midway = not is_first and new.start - whole.start < known.context
        is_last = not stream.has_data or new.end > stream.end
        yield Piece(stream.key, whole.data, midway, is_last)
        # Where segments contradict each other, a receiver may believe either.
        if touched and (first_wins := overlay([new, *touched])) != whole:
            yield Piece(stream.key, first_wins.data, midway, is_last)
        known.replace(stream.space, touched, whole.ends(known.context))
        if is_last:
            # A receiver takes nothing that is a whole window behind.
            if stream.has_data and new.end // _MAX_WINDOW != stream.end // _MAX_WINDOW:
                known.forget(stream.space, last=new.start - 2 * _MAX_WINDOW)
            stream.has_data, stream.end = True, new.end


def _unwrap(sequence: int, near: int) -> int:
    half = _SEQUENCE_SPACE // 2
    return near + (sequence - near + half) % _SEQUENCE_SPACE - half
