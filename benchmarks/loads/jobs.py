# SPDX-License-Identifier: GPL-2.0-or-later
"""Heavy loads on the small guest. Each returns its work a second, as an outsider times it."""

import random
import selectors
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.replication.requests import IDENTICAL, PORT, at_random
from benchmarks.result import seconds_for
from lab.host import PATIENCE, LabError
from lab.hosts.cluster import Cluster, cluster
from lab.machines.devices import Disk, create_image
from lab.machines.machine import Machine
from lab.network.lan import LanNic

CONNECTIONS = 32
DISK_MIB = 512

_BULK_PORT = 7001
_MIB = 1 << 20
_NOISE = random.Random(0).randbytes(4 * _MIB)


@contextmanager
def loaded_cluster(speculation: Mapping[str, object] | None, netdev: str = "") -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder:
        disk = Disk("disk", create_image(Path(folder, "disk.raw"), DISK_MIB))
        nic = LanNic("lan", netdev=netdev)
        machine = Machine(memory_mib=1024, devices=[nic, disk], speculation=speculation)
        with cluster(machine) as pair:
            pair.primary.agent.call("serve", PORT)
            pair.primary.agent.call("bulk-serve", _BULK_PORT)
            yield pair


def _for(seconds: float) -> Iterator[None]:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        yield


def connections(pair: Cluster, seconds: float) -> float:
    """Replies to clients that each wait for theirs."""
    request, replies = f"{IDENTICAL}\n".encode(), 0
    with ExitStack() as stack:
        waiting = stack.enter_context(selectors.DefaultSelector())
        for _ in range(CONNECTIONS):
            client = stack.enter_context(closing(pair.network.client.connect(PORT))).socket
            client.settimeout(None)
            waiting.register(client, selectors.EVENT_READ, client)
            client.send(request)
        for _ in _for(seconds):
            for key, _ in waiting.select(PATIENCE):
                replies += key.data.recv(64).count(b"\n")
                key.data.send(request)
    return replies / seconds


def tcp_out(pair: Cluster, seconds: float) -> float:
    """MiB from the guest."""
    buffer = bytearray(_MIB)
    with closing(pair.network.client.connect(_BULK_PORT)) as client:
        client.socket.send(b"<")
        return sum(client.socket.recv_into(buffer) for _ in _for(seconds)) / _MIB / seconds


def tcp_in(pair: Cluster, seconds: float) -> float:
    """MiB to the guest, until it has read them all."""
    with closing(pair.network.client.connect(_BULK_PORT)) as client:
        started = time.perf_counter()
        sent = client.socket.send(b">")
        for _ in _for(seconds):
            sent += client.socket.send(memoryview(_NOISE)[sent % len(_NOISE) :])
        client.socket.shutdown(socket.SHUT_WR)
        if client.socket.recv(1):
            raise LabError("the guest's sink has answered")
        return sent / _MIB / (time.perf_counter() - started)


def sequential(pair: Cluster, mib: int) -> float:
    """MiB to the disk, with one flush at the end."""
    return mib / seconds_for(lambda: pair.primary.agent.call("bulk-write", "/dev/vda", mib))


def scribble(pair: Cluster, seconds: float, replies: list[float]) -> float:
    """Passes over the pages that the guest holds. Adds a bystander's waits to `replies`."""
    agent = pair.primary.agent
    with closing(pair.network.client.connect(PORT)) as bystander:
        started = time.perf_counter()
        job = agent.start("scribble", seconds)
        for _ in _for(seconds - 0.1):
            replies += at_random(bystander, IDENTICAL, 1)
        return int(agent.result(job)) / (time.perf_counter() - started)
