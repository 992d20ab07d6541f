# SPDX-License-Identifier: GPL-2.0-or-later
"""Small requests on one TCP connection, and how long their replies take."""

import random
import signal
import time
from collections.abc import Iterator

from benchmarks.replication.modes import FIXED_EPOCH_MS
from lab.host import PATIENCE, LabError
from lab.hosts.cluster import DEFAULT_TIMEOUT_MS, Cluster
from lab.hosts.supervisor import supervised
from lab.network.lines import Lines

PORT = 7000
# Two VMs in step give the same reply to the first, and never to the second.
IDENTICAL, DIFFERING = "add", "clock"

# Whole fixed epochs, so that a request is as likely in one part of an epoch as in another.
_LONGEST_GAP = 2 * FIXED_EPOCH_MS / 1000

_chance = random.Random(1)


def at_random(client: Lines, request: str, count: int, limit: float = PATIENCE) -> Iterator[float]:
    """Seconds for each reply. TimeoutError if one takes over `limit`."""
    for _ in range(count):
        time.sleep(_chance.uniform(0, _LONGEST_GAP))
        started = time.perf_counter()
        client.send(request)
        if client.receive(limit) is None:
            raise TimeoutError(f"no reply in {limit:g} s")
        yield time.perf_counter() - started


def warm_up(client: Lines, limit: float = PATIENCE) -> None:
    list(at_random(client, IDENTICAL, 10, limit))


def manual_takeover(pair: Cluster, client: Lines) -> float:
    """Seconds from the takeover command to the next reply. The request went to a dead host."""
    standby = pair.protect()
    expected = _count(client) + 1
    pair.primary.kill()
    client.send("add")
    started = time.perf_counter()
    standby.takeover()
    return _finish(pair, client, expected, started)


def killed_primary(pair: Cluster, client: Lines) -> float:
    """Seconds from the death of the primary's QEMU, whose link then closes, to the next reply."""
    return _detected(pair, client, signal.SIGKILL)


def silent_primary(pair: Cluster, client: Lines) -> float:
    """The same if it falls silent, as when its host loses power."""
    return _detected(pair, client, signal.SIGSTOP)


def _detected(pair: Cluster, client: Lines, blow: signal.Signals) -> float:
    pair.protect(on_loss="wait", timeout_ms=DEFAULT_TIMEOUT_MS)
    with supervised(pair):
        expected = _count(client) + 1
        started = time.perf_counter()
        pair.primary.process.send_signal(blow)
        client.send("add")
        return _finish(pair, client, expected, started)


def _count(client: Lines) -> int:
    return int(client.ask("add") or 0)


def _finish(pair: Cluster, client: Lines, expected: int, started: float) -> float:
    reply = client.receive()
    seconds = time.perf_counter() - started
    if reply != str(expected):
        raise LabError(f"after a takeover the client heard {reply}, not {expected}")
    pair.discard(pair.promote())
    return seconds
