# SPDX-License-Identifier: GPL-2.0-or-later
"""Starts a session of replication. failover.py ends it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

from specvm.arbiter import Arbiter
from specvm.errors import ReplicationError
from specvm.qemu.monitor import Monitor
from specvm.status import Replication, Status, SyncProgress, parse_status

OnLoss = Literal["continue", "wait"]
Progress = Callable[[SyncProgress], object] | None

# The states of a primary that has a standby, and of one whose standby has a whole VM.
LINKED = ("syncing", "protected", "trailing")
COVERED = ("protected", "trailing")

# Waiting for events instead would take them from the caller's `next_event`.
_POLL_INTERVAL = 0.02
_LONG_SPECULATION = 1.0

_SHORTEST_LINK_TIMEOUT = 0.1
_LONGEST_LINK_TIMEOUT = 3600
_LEAST_BANDWIDTH = 64 << 10
_MOST_BANDWIDTH = 1 << 50


def check_link_timeout(seconds: float) -> float:
    if not _SHORTEST_LINK_TIMEOUT <= seconds <= _LONGEST_LINK_TIMEOUT:
        raise ValueError(f"a link's timeout must be from 100 ms to 1 hour, not {seconds:g} s")
    return seconds


def check_bandwidth(bytes_per_second: int) -> int:
    """0 is no limit."""
    if bytes_per_second < _LEAST_BANDWIDTH and bytes_per_second:
        raise ValueError(
            f"a sync needs at least 64K a second, not {bytes_per_second} bytes. Write it like 50M"
        )
    return min(bytes_per_second, _MOST_BANDWIDTH)


def query(monitor: Monitor) -> Replication:
    return parse_status(monitor.execute("query-speculation", None)).replication


def listen(monitor: Monitor, uri: str, **options: object) -> str:
    """`options` are those of speculation-standby, with underscores."""
    monitor.execute("speculation-standby", _given({"uri": uri, **options}))
    return query(monitor).uri or uri


def start(
    monitor: Monitor,
    uri: str,
    on_loss: OnLoss,
    link_timeout: float | None,
    arbiter: Arbiter | None,
    *,
    asynchronous: bool = False,
    max_bandwidth: int | None = None,
    **options: object,
) -> None:
    """`options` are further ones of speculation-replicate, with underscores."""
    arguments: dict[str, object] = {"uri": uri, "on-loss": on_loss, **options}
    arguments["async"] = asynchronous or None
    arguments["max-bandwidth"] = check_bandwidth(max_bandwidth or 0) or None
    if asynchronous and (arbiter or on_loss == "wait"):
        raise ValueError("an asynchronous standby has no arbiter, and nothing waits for it")
    if on_loss == "wait":
        arguments["arbiter"] = arbiter.identity() if arbiter else _supervisors_arbiter(monitor)
    elif arbiter:
        raise ValueError("an arbiter needs on-loss=wait: a primary that continues asks nobody")
    if link_timeout is not None:
        arguments["timeout-ms"] = round(check_link_timeout(link_timeout) * 1000)
    monitor.execute("speculation-replicate", _given(arguments))


def _supervisors_arbiter(monitor: Monitor) -> str | None:
    supervisor = query(monitor).supervisor
    return supervisor.arbiter if supervisor and supervisor.alive else None


def await_protection(monitor: Monitor, progress: Progress) -> None:
    while True:
        status = parse_status(monitor.execute("query-speculation", None))
        if (now := status.replication).state != "syncing":
            break
        if progress and now.sync:
            progress(replace(now.sync, waits_for=_obstacle(status)))
        time.sleep(_POLL_INTERVAL)
    if now.state not in COVERED:
        raise ReplicationError(
            f"{monitor.name}: the first sync ended in state {now.state}: "
            f"{(now.error or 'it was called off').rstrip('.')}. See the status of both sides."
        )


def _obstacle(status: Status) -> str | None:
    if status.replication.link == "lost":
        return f"the link ({status.replication.error})"
    if status.verification and not status.verification.controller:
        return "'specvm verify' or 'specvm unverify'"
    if status.open and status.open[0].age > _LONG_SPECULATION:
        return f"the end of speculation {status.open[0].id}"
    return "storage" if status.journal and status.journal.error else None


def _given(arguments: Mapping[str, object]) -> dict[str, object]:
    return {name.replace("_", "-"): value for name, value in arguments.items() if value is not None}
