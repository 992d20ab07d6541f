# SPDX-License-Identifier: GPL-2.0-or-later
"""Joins disk writes that touch, in whichever order and interval they come.

The two ends of each write are kept until they are overwritten.
"""

from collections.abc import Iterable, Iterator

from specvm.verify.known import Known, Stretch, known_in
from specvm.verify.verifier import State
from specvm.verify.view import Epoch, Region


def write_seams(epoch: Epoch, state: State, context: int) -> Iterator[Region]:
    """For `Verifier.follow`: `context` bytes on both sides of where two writes meet."""
    if epoch.writes:
        with known_in(state, write_seams, context) as known:
            for write in epoch.writes:
                for start, data in _add(known, write):
                    yield Region("write", write.name, start, memoryview(data))


def _add(known: Known, write: Region) -> Iterator[Stretch]:
    space, context = known.space(write.name), known.context
    new = Stretch(write.address, bytes(write.data))
    near = known.touching(space, new.start - context, new.end + context)
    covered = [old for old in near if old.start < new.end and new.start < old.end]
    ends = new.ends(context)
    known.replace(space, covered, [*ends, *_outside(covered, new)])

    before = after = b""
    neighbours = sorted(_outside(near, new))
    for old in reversed(neighbours):
        if old.end == new.start - len(before):
            before = old.data + before
    for old in neighbours:
        if old.start == new.end + len(after):
            after += old.data
    before, after = before[-context:], after[:context]
    if len(ends) == 1 and (before or after):
        yield Stretch(new.start - len(before), before + new.data + after)
        return
    if before:
        yield Stretch(new.start - len(before), before + ends[0].data)
    if after:
        yield Stretch(ends[-1].start, ends[-1].data + after)


def _outside(stretches: Iterable[Stretch], new: Stretch) -> Iterator[Stretch]:
    for old in stretches:
        if old.start < new.start:
            yield Stretch(old.start, old.data[: new.start - old.start])
        if old.end > new.end:
            start = max(old.start, new.end)
            yield Stretch(start, old.data[start - old.start :])
