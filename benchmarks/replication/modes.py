# SPDX-License-Identifier: GPL-2.0-or-later
"""The ways in which one VM is run for comparison."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lab.host import LabError
from lab.hosts.cluster import Cluster

FIXED_EPOCH_MS = 25


@dataclass(frozen=True)
class Mode:
    """`scheme` is "unprotected", "ours" or "fixed". A link of 0 ms has no relay in it."""

    scheme: str
    round_trip_ms: int = 0

    def __str__(self) -> str:
        return f"{self.scheme}_at_{self.round_trip_ms}ms" if self.round_trip_ms else self.scheme


UNPROTECTED, OURS, FIXED = Mode("unprotected"), Mode("ours"), Mode("fixed")


@contextmanager
def running_in(mode: Mode, pair: Cluster) -> Iterator[None]:
    if mode == UNPROTECTED:
        yield
        return
    options = {"x_epoch_ms": FIXED_EPOCH_MS} if mode.scheme == "fixed" else {}
    standby = pair.protect(relay=bool(mode.round_trip_ms), **options)
    if mode.round_trip_ms:
        pair.link.delay(mode.round_trip_ms / 1000)
    yield
    if (info := pair.primary.status().replication).state != "protected":
        raise LabError(f"the VM lost its standby while it was measured: {info.error}")
    pair.primary.unprotect()
    pair.discard(standby)
