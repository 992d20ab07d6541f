# SPDX-License-Identifier: GPL-2.0-or-later
"""The verbs for a primary and its standby.

A libvirt domain that `protect` has set up knows its peer and its arbiter, and is handled by
this package. For any other VM the caller names them, and replication/ does the work.
"""

from typing import TYPE_CHECKING, cast

from specvm.arbiter import Arbiter, open_arbiter
from specvm.errors import ReplicationError
from specvm.protection.types import Protection, ProtectOptions, Switchover
from specvm.qemu.monitor import Monitor
from specvm.replication import failover
from specvm.replication.session import Progress

if TYPE_CHECKING:
    from specvm.protection.record import Record
    from specvm.virt.monitor import LibvirtMonitor


def protect(monitor: Monitor, options: ProtectOptions, progress: Progress) -> Protection:
    if (domain := _as_domain(monitor)) is None:
        raise ReplicationError(
            f"{monitor.name}: only a libvirt domain can be given a standby for you. Start a "
            "second QEMU, and use 'specvm standby' and 'specvm replicate'."
        )
    from specvm.protection.protect import protect

    return protect(domain, options, progress)


def unprotect(
    monitor: Monitor, arbiter: str | None, peer: Monitor | str | None, *, force: bool, keep: bool
) -> tuple[str, ...]:
    if managed := _managed(monitor, arbiter, peer):
        from specvm.protection import role_changes

        return role_changes.unprotect(*managed, force=force, keep=keep)
    if force:
        failover.go_on_regardless(monitor)
    else:
        failover.unprotect(monitor, _open(arbiter), _running_peer(monitor, peer))
    return ()


def takeover(monitor: Monitor, arbiter: str | None, *, force: bool) -> tuple[str, ...]:
    if managed := _managed(monitor, arbiter, None):
        from specvm.protection import role_changes

        return role_changes.takeover(*managed, force=force)
    if force or arbiter is not None:
        failover.takeover(monitor, None if force else _open(arbiter))
    else:
        failover.take_over_unasked(monitor)
    return ()


def switchover(
    monitor: Monitor,
    arbiter: str | None,
    peer: Monitor | str | None,
    *,
    back: bool,
    progress: Progress,
) -> Switchover:
    if managed := _managed(monitor, arbiter, peer):
        from specvm.protection import role_changes

        return role_changes.switchover(*managed, back=back, progress=progress)
    if (standby := _running_peer(monitor, peer)) is None:
        raise ReplicationError(
            f"{monitor.name}: its standby is not known. Name that VM with --peer, or set up a "
            "domain with 'specvm protect'."
        )
    return Switchover(standby.name, failover.switchover(monitor, standby, _open(arbiter)), None)


def _open(arbiter: str | None) -> Arbiter | None:
    return None if arbiter is None else open_arbiter(arbiter)


def _as_domain(monitor: Monitor) -> "LibvirtMonitor | None":
    """Without loading libvirt for a bare socket."""
    return cast("LibvirtMonitor", monitor) if hasattr(monitor, "domain") else None


def _managed(
    monitor: Monitor, arbiter: str | None, peer: Monitor | str | None
) -> "tuple[LibvirtMonitor, Record] | None":
    if (domain := _as_domain(monitor)) is None:
        return None
    from specvm.protection.role_changes import find_record

    if peer is not None and not isinstance(peer, str):
        other = _as_domain(peer)
        peer = str(other.connection.getURI()) if other else None
    record = find_record(domain, arbiter, peer)
    return (domain, record) if record else None


def _running_peer(monitor: Monitor, peer: Monitor | str | None) -> Monitor | None:
    if isinstance(peer, str):
        raise ReplicationError(
            f"{monitor.name}: 'specvm protect' has not set it up, so its peer is a VM and not "
            f"{peer!r}. Name the other side's QMP socket."
        )
    return peer
