# SPDX-License-Identifier: GPL-2.0-or-later
"""The two ways for one side of a session to go on alone, and who must agree first.

Every command names the session that was asked about, so that a verdict which comes
late cannot act on a later session.
"""

from contextlib import suppress

from specvm.arbiter import Arbiter
from specvm.errors import CommandError, DisconnectedError, ReplicationError, SupersededError
from specvm.monitor import Monitor
from specvm.replication import query
from specvm.status import Replication

_LINKED = ("syncing", "protected")
_IN_DOUBT = ("lost", "unconfirmed")


def unprotect(monitor: Monitor, arbiter: Arbiter | None, peer: Monitor | None) -> None:
    before = query(monitor)
    if before.state == "off":
        return
    if before.state == "deposed":
        raise superseded(monitor, before)
    if before.state == "standby":
        raise ReplicationError(
            f"{monitor.name}: this is a standby. Unprotect its primary, or let it take over."
        )
    if arbiter or peer:
        _check_has_guest(monitor, before)
    if arbiter:
        claim(monitor, before, arbiter)

    now = before
    if now.state in _LINKED:
        now = _say_goodbye(monitor, now)
    if now.state == "deposed":
        raise superseded(monitor, now)
    if now.state not in _IN_DOUBT or now.session != before.session:
        return
    if peer:
        _dismiss(peer, monitor, now)
    elif not arbiter and before.state in _LINKED:
        raise ReplicationError(
            f"{monitor.name}: the standby did not confirm the end of replication and may take "
            "over, so output is held. Unprotect again, with its arbiter if it has one."
        )
    monitor.execute("speculation-unprotect", {"session": now.session})


def takeover(monitor: Monitor, arbiter: Arbiter | None) -> None:
    if not arbiter:
        monitor.execute("speculation-takeover", None)
        return
    now = query(monitor)
    # A claim that cannot be followed by a takeover would stop the primary for nothing.
    if now.state != "standby" or not now.synced:
        raise ReplicationError(
            f"{monitor.name}: only a standby with a whole epoch can take over. See its status."
        )
    if now.on_loss != "wait" or now.link == "closed":
        if now.session and arbiter.winner(now.session) == "primary":
            raise superseded(monitor, now)
        why = "ended the session" if now.link == "closed" else "has on-loss=continue"
        raise ReplicationError(
            f"{monitor.name}: the primary {why}, so it may be running without the arbiter's "
            "leave. Make sure that it is not, then take over without an arbiter."
        )
    claim(monitor, now, arbiter)
    monitor.execute("speculation-takeover", {"session": now.session})


def awaits_incoming(monitor: Monitor) -> bool:
    return bool(monitor.execute("query-status", None)["status"] == "inmigrate")


def stop(monitor: Monitor) -> None:
    """End the loser's QEMU. What it left beside its journal keeps a restart from running."""
    with suppress(DisconnectedError):
        monitor.execute("quit", None)


def superseded(monitor: Monitor, now: Replication) -> SupersededError:
    other = "standby" if now.role == "primary" else "primary"
    return SupersededError(
        f"{monitor.name}: the {other} has won session {now.session}, so this side's images need "
        "a new sync. Restart it with '-incoming defer', as a standby."
    )


def claim(monitor: Monitor, now: Replication, arbiter: Arbiter) -> None:
    if not now.session or not now.role:
        raise ReplicationError(
            f"{monitor.name}: QEMU does not know its last session, so no arbiter can tell whether "
            "the other side runs. Make sure that it does not, then unprotect without an arbiter."
        )
    if arbiter.claim(now.session, now.role) != now.role:
        raise superseded(monitor, now)


def _check_has_guest(monitor: Monitor, now: Replication) -> None:
    """Asking ends the other side, so ask only for a side that has all it needs."""
    if now.role == "standby":
        raise ReplicationError(
            f"{monitor.name}: this side was the standby, and nobody can tell whether its images "
            "have all that the primary released. If the primary is gone for good, unprotect "
            "with neither arbiter nor peer."
        )
    if awaits_incoming(monitor):
        raise ReplicationError(
            f"{monitor.name}: a VM with '-incoming defer' cannot go on from its disks. "
            "Start it without that, or make it a standby."
        )


def _say_goodbye(monitor: Monitor, before: Replication) -> Replication:
    """With on-loss=wait, a goodbye that the standby does not confirm ends in state lost."""
    try:
        arguments = {"session": before.session, "only-with-goodbye": True}
        monitor.execute("speculation-unprotect", arguments)
    except CommandError:
        if query(monitor).state not in ("lost", "deposed"):
            raise
    return query(monitor)


def _dismiss(peer: Monitor, monitor: Monitor, ours: Replication) -> None:
    """Make sure that the peer has not taken over in our session, and never will."""
    theirs = query(peer)
    if theirs.session != ours.session or theirs.role != "standby":
        raise ReplicationError(
            f"{monitor.name}: {peer.name} is not the standby of session {ours.session}, or no "
            "longer, so the guest may have gone on elsewhere. If it has, restart this side with "
            "'-incoming defer', as a standby."
        )
    if theirs.state == "standby":
        # Unlike quit, this is refused if a takeover has come in between.
        peer.execute("speculation-standby", {"uri": "tcp:127.0.0.1:0"})
    elif theirs.state != "unconfirmed":
        raise superseded(monitor, ours)
    stop(peer)
