# SPDX-License-Identifier: GPL-2.0-or-later
"""The ways for one side of a session to go on alone, and who must agree first.

Every command names the session that was asked about, so that a verdict which comes
late cannot act on a later session.
"""

import time
from contextlib import suppress

from specvm.arbiter import Arbiter
from specvm.errors import (
    ArbiterError,
    CommandError,
    Error,
    MonitorError,
    ReplicationError,
    SupersededError,
)
from specvm.qemu.monitor import Monitor
from specvm.replication.session import COVERED, LINKED, query
from specvm.status import Replication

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

    now = say_goodbye(monitor, before)
    if now.state == "deposed":
        raise superseded(monitor, now)
    if now.state not in _IN_DOUBT or now.session != before.session:
        return
    if peer:
        _dismiss(peer, monitor, now)
    elif not arbiter:
        _check_has_no_arbiter(monitor, now)
        if before.state in LINKED:
            raise ReplicationError(
                f"{monitor.name}: the standby did not confirm the end of replication and may take "
                "over, so output is held. Make sure that it cannot, then unprotect again."
            )
    monitor.execute("speculation-unprotect", {"session": now.session})


def go_on_regardless(monitor: Monitor) -> None:
    """Also if the standby does not confirm the goodbye."""
    try:
        unprotect(monitor, None, None)
    except ReplicationError:
        if (now := query(monitor)).state not in _IN_DOUBT:
            raise
        monitor.execute("speculation-unprotect", {"session": now.session} if now.session else None)


def take_over_unasked(monitor: Monitor) -> None:
    now = query(monitor)
    # Otherwise QEMU refuses, and says why.
    if now.state == "standby" and now.synced:
        _check_has_no_arbiter(monitor, now)
    take_over_with_consent(monitor, now)


def take_over_with_consent(monitor: Monitor, now: Replication) -> None:
    """Only from a primary that has ended, or that promises not to go on alone."""
    try:
        monitor.execute("speculation-takeover", {"only-with-consent": True})
    except CommandError as error:
        if not now.synced:
            raise
        raise ReplicationError(str(error)) from error


def _has_arbiter(now: Replication) -> bool:
    return bool(
        now.arbiter or (now.on_loss == "wait" and now.supervisor and now.supervisor.arbiter)
    )


def _check_has_no_arbiter(monitor: Monitor, now: Replication) -> None:
    if _has_arbiter(now):
        raise ReplicationError(
            f"{monitor.name}: this VM has an arbiter, where the other side can still win. Name it "
            "with --arbiter. If that side is gone for good, use --force."
        )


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
    # With confirm-restart, a standby is still synced only if its primary quit, and will ask.
    if now.on_loss != "wait" or (now.link == "closed" and not now.confirm_restart):
        if now.session and arbiter.winner(now.session) == "primary":
            raise superseded(monitor, now)
        why = "ended the session" if now.link == "closed" else "has on-loss=continue"
        raise ReplicationError(
            f"{monitor.name}: the primary {why}, so it may be running without the arbiter's "
            "leave. Make sure that it is not, then take over with --force."
        )
    claim(monitor, now, arbiter)
    monitor.execute("speculation-takeover", {"session": now.session})


def switchover(primary: Monitor, standby: Monitor, arbiter: Arbiter | None) -> float:
    """Move the guest to its standby, and end the primary. Returns how long it stood still.

    If the standby cannot take over, the primary runs on.
    """
    ours, theirs = query(primary), query(standby)
    if ours.state not in COVERED:
        raise ReplicationError(
            f"{primary.name}: only a protected VM can switch over, and its state is {ours.state}."
        )
    if theirs.state != "standby" or theirs.session != ours.session:
        raise ReplicationError(
            f"{primary.name}: {standby.name} is not the standby of session {ours.session}. "
            "See the status of both."
        )
    if _verification(primary) and not _verification(standby).get("controller"):
        raise ReplicationError(
            f"{primary.name}: this VM is verified, and would wait on its standby. Run "
            "'specvm verify' there first."
        )
    if arbiter:
        check_arbiter(primary, ours, arbiter)
    elif _has_arbiter(ours):
        raise ReplicationError(
            f"{primary.name}: this VM has an arbiter, which must hear of a switchover. Name it."
        )

    started = time.monotonic()
    try:
        primary.execute("speculation-hand-over", None)
        if arbiter:
            takeover(standby, arbiter)
        else:
            standby.execute("speculation-takeover", {"session": ours.session})
    except (ArbiterError, CommandError, ReplicationError):
        # After any other error the standby may run, and a lost link must not free the primary.
        with suppress(Error):
            primary.execute("speculation-hand-over", {"cancel": True})
        raise
    stood_still = time.monotonic() - started
    # It is deposed, and harmless if it cannot be reached.
    with suppress(Error):
        stop(primary)
    return stood_still


def _verification(monitor: Monitor) -> dict[str, object]:
    return dict(monitor.execute("query-speculation", None).get("verification", {}))


def awaits_incoming(monitor: Monitor) -> bool:
    return bool(monitor.execute("query-status", None)["status"] == "inmigrate")


def stop(monitor: Monitor) -> None:
    """End the loser's QEMU. What it left beside its journal keeps a restart from running."""
    # It may exit before it has replied, which libvirt reports like any other failure.
    with suppress(MonitorError):
        monitor.execute("quit", None)


def superseded(monitor: Monitor, now: Replication) -> SupersededError:
    other = "standby" if now.role == "primary" else "primary"
    fix = "Restart it with '-incoming defer', as a standby."
    if now.confirm_restart:
        fix = "Protect the VM from the other host."
    return SupersededError(
        f"{monitor.name}: the {other} has won session {now.session}, so this side's images need "
        f"a new sync. {fix}"
    )


def check_arbiter(monitor: Monitor, now: Replication, arbiter: Arbiter) -> None:
    """Two sides with an arbiter each would both win."""
    if now.arbiter and arbiter.identity(create=False) != now.arbiter:
        raise ArbiterError(
            f"{monitor.name}: {arbiter.name} is not the arbiter of session {now.session}, or has "
            "lost its records. Both sides must reach the same etcd or shared folder."
        )


def claim(monitor: Monitor, now: Replication, arbiter: Arbiter) -> None:
    if not now.session or not now.role:
        raise ReplicationError(
            f"{monitor.name}: QEMU does not know its last session, so no arbiter can tell whether "
            "the other side runs. Make sure that it does not, then unprotect with --force."
        )
    check_arbiter(monitor, now, arbiter)
    if arbiter.claim(now.session, now.role) != now.role:
        raise superseded(monitor, now)


def _check_has_guest(monitor: Monitor, now: Replication) -> None:
    """Asking ends the other side, so ask only for a side that has all it needs."""
    if now.role == "standby":
        raise ReplicationError(
            f"{monitor.name}: this side was the standby, and nobody can tell whether its images "
            "have all that the primary released. If the primary is gone for good, unprotect "
            "with --force."
        )
    if awaits_incoming(monitor):
        raise ReplicationError(
            f"{monitor.name}: a VM with '-incoming defer' cannot go on from its disks. "
            "Start it without that, or make it a standby."
        )


def say_goodbye(monitor: Monitor, before: Replication) -> Replication:
    """With on-loss=wait, a goodbye that the standby does not confirm ends in state lost."""
    if before.state not in LINKED:
        return before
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
