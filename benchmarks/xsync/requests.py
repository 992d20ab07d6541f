# SPDX-License-Identifier: GPL-2.0-or-later
"""Bare disk requests and replies, timed by a TCP client on the host."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.result import seconds_for
from benchmarks.xsync.peers import RAW_DISK_MIB, Peer
from lab.storage.disk_script import SECTORS_PER_MIB, Change, Flush, Request

_BLOCK = 8  # sectors
# Sequential writes keep to the rest of the disk.
_SMALL_WRITES_MIB = 16


@dataclass(frozen=True)
class Reply:
    seconds: float
    syncs: int  # that ended between the request and the reply


def burst(peer: Peer, writes: int) -> Reply:
    """Flushed writes of 4 KiB one after the other, then one reply."""
    requests = f'print "write 0", i * {_BLOCK}, {_BLOCK}, 1; print "flush 0"'
    peer.vm.agent.run(
        f"[ -f /tmp/burst{writes} ] || "
        f"awk 'BEGIN {{ for (i = 0; i < {writes}; i++) {{ {requests} }} }}' >/tmp/burst{writes}"
    )
    before = peer.syncs()
    seconds = seconds_for(lambda: peer.vm.agent.run(f"exec agent disk-script </tmp/burst{writes}"))
    return Reply(seconds, peer.syncs() - before)


def commits(peer: Peer, seconds: float) -> list[Reply]:
    """A client that asks for one flushed write at a time, and waits for each."""
    return _converse(peer, seconds, [Change("write", 0, 0, _BLOCK, 1), Flush(0)], pause=0)


def pings(peer: Peer, seconds: float) -> list[Reply]:
    """A client whose requests touch no disk. It pauses so as not to fall in step with syncs."""
    return _converse(peer, seconds, [], pause=0.003)


@contextmanager
def flushing(peer: Peer) -> Iterator[None]:
    """Meanwhile another process makes flushed writes as fast as it can."""
    requests = f"yes 'write 0 0 {_BLOCK} 1\nflush 0' 2>/dev/null"
    process = peer.vm.agent.run(f"{requests} | agent disk-script >/dev/null 2>&1 & echo $!")
    yield
    peer.vm.agent.run(f"kill {process}")


def sequential(peer: Peer) -> float:
    """Writes of 1 MiB, one flush and a reply, in MiB a second."""
    writes = [
        Change("write", 0, mib * SECTORS_PER_MIB, SECTORS_PER_MIB, 1)
        for mib in range(_SMALL_WRITES_MIB, RAW_DISK_MIB)
    ]
    return len(writes) / seconds_for(lambda: peer.client.run([*writes, Flush(0)]))


def _converse(peer: Peer, seconds: float, requests: list[Request], pause: float) -> list[Reply]:
    replies = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        before = peer.syncs()
        taken = seconds_for(lambda: peer.client.run(requests))
        replies.append(Reply(taken, peer.syncs() - before))
        time.sleep(pause)
    return replies
