# SPDX-License-Identifier: GPL-2.0-or-later
"""Joins disk writes that touch, in whichever order and epoch they come."""

from collections.abc import Iterator
from itertools import islice

from specvm.verify.epoch import Epoch, Region
from specvm.verify.verifier import State

MAX_EDGES = 16384


def write_seams(epoch: Epoch, state: State, context: int) -> Iterator[Region]:
    """For `Verifier.follow`: `context` bytes on both sides of where two writes meet."""
    if not epoch.writes:
        return
    # By disk, offset, and whether the bytes lie after it. The oldest comes first.
    edges: dict[tuple[str, int, bool], bytes] = dict(state.get(write_seams, {}))
    for write in epoch.writes:
        head, tail = bytes(write.data[:context]), bytes(write.data[-context:])
        start, end = write.address, write.address + len(write.data)
        if before := edges.get((write.name, start, False)):
            yield Region("write", write.name, start - len(before), memoryview(before + head))
        if after := edges.get((write.name, end, True)):
            yield Region("write", write.name, end - len(tail), memoryview(tail + after))
        for key, edge in ((write.name, start, True), head), ((write.name, end, False), tail):
            edges.pop(key, None)
            edges[key] = edge
    for key in list(islice(edges, max(len(edges) - MAX_EDGES, 0))):
        del edges[key]
    state[write_seams] = edges
