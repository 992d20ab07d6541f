# SPDX-License-Identifier: GPL-2.0-or-later
"""The peer of a sync: QEMU's own mirror job, to a second QEMU's NBD server.

It copies the disk alone, and so leaves no VM that could take over.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lab.host import wait_for
from lab.hosts.cluster import Cluster

DISK = "disk"
_PORT = 10809

Address = tuple[str, int]


@contextmanager
def mirroring(pair: Cluster, route: Callable[[Address], Address] = lambda a: a) -> Iterator[None]:
    """`route` gives the address that leads to the server's."""
    target = pair.start_standby()
    address = (pair.host_of(target).link_address, _PORT)
    target.qmp("nbd-server-start", {"addr": {"type": "inet", "data": _inet(address)}})
    target.qmp("nbd-server-add", {"device": DISK, "writable": True})
    server = {"type": "inet", **_inet(route(address))}
    node = {"driver": "nbd", "node-name": "far", "server": server, "export": DISK}
    pair.primary.qmp("blockdev-add", node)
    job = {"job-id": "mirror", "device": DISK, "target": "far", "sync": "full"}
    pair.primary.qmp("blockdev-mirror", job)
    yield
    pair.primary.qmp("block-job-cancel", {"device": "mirror", "force": True})
    wait_for(lambda: not pair.primary.qmp("query-jobs"), "the mirror's end")
    pair.primary.qmp("blockdev-del", {"node-name": "far"})
    pair.discard(target)


def _inet(address: Address) -> dict[str, str]:
    return {"host": address[0], "port": str(address[1])}


def wait_ready(pair: Cluster) -> int:
    """Returns the bytes that it has copied."""
    wait_for(lambda: pair.primary.qmp("query-block-jobs")[0]["ready"], "the mirror")
    return copied(pair)


def copied(pair: Cluster) -> int:
    return int(pair.primary.qmp("query-block-jobs")[0]["offset"])
