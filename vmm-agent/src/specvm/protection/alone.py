# SPDX-License-Identifier: GPL-2.0-or-later
"""How a protected domain goes on alone: never before its standby is known to stay still."""

from specvm.errors import ArbiterError, MonitorError, ReplicationError
from specvm.protection.peer import open_peer
from specvm.protection.record import Record
from specvm.replication import failover
from specvm.replication.session import query
from specvm.virt.monitor import LibvirtMonitor


def go_on_alone(ours: LibvirtMonitor, record: Record) -> None:
    now = query(ours)
    if now.state == "standby" or (now.state == "unconfirmed" and now.role == "standby"):
        raise ReplicationError(
            f"{ours.name}: this side is or was the standby, and its images may be behind. "
            "Unprotect the primary, or if that is gone for good, "
            + ("let this side take over." if now.state == "standby" else "use --force.")
        )
    if arbiter := record.open_arbiter():
        try:
            failover.unprotect(ours, arbiter, None)
        except ArbiterError:
            # A standby that confirms the goodbye is dismissed, and claims nothing.
            if failover.say_goodbye(ours, query(ours)).state != "off":
                raise
    elif failover.say_goodbye(ours, now).state != "off":
        confirm_with_peer(ours, record)


def confirm_with_peer(ours: LibvirtMonitor, record: Record) -> None:
    """Let a primary that is in doubt go on, after making sure that its standby never will."""
    now = query(ours)
    try:
        with open_peer(ours, record.peer) as peer:
            peer.check_was_standby(ours, now)
            if peer.is_running():
                with peer.monitor() as standby:
                    failover.unprotect(ours, None, standby)
            else:
                ours.execute("speculation-unprotect", {"session": now.session})
    except MonitorError as error:
        raise MonitorError(f"{error} If that side is gone for good, use --force.") from error
