# SPDX-License-Identifier: GPL-2.0-or-later
"""unprotect, takeover and switchover for a domain that `protect` has set up.

Each asks the pair's arbiter, or else the other host, so that no option is needed for safety.
"""

from contextlib import suppress
from dataclasses import replace

from specvm.errors import Error, ReplicationError
from specvm.protection.alone import go_on_alone
from specvm.protection.coverage import switching_to, take_note
from specvm.protection.media import follow_media
from specvm.protection.peer import FENCED, Peer, open_peer
from specvm.protection.protect import protect
from specvm.protection.record import Record, end_protection, read_record, write_record
from specvm.protection.standby import remove_standby
from specvm.protection.types import ProtectOptions, Switchover
from specvm.replication import failover
from specvm.replication.session import COVERED, Progress, query
from specvm.status import Replication
from specvm.virt.connection import explained
from specvm.virt.monitor import LibvirtMonitor

# The other host is likely to be dead, and the VM is down meanwhile.
_BRIEF_TIMEOUT = 3


def find_record(ours: LibvirtMonitor, arbiter: str | None, peer: str | None) -> Record | None:
    """The domain's record, with the names that a person gives in place of its own."""
    with explained(ours.name):
        record = read_record(ours.domain)
    return record and replace(record, arbiter=arbiter or record.arbiter, peer=peer or record.peer)


def unprotect(ours: LibvirtMonitor, record: Record, *, force: bool, keep: bool) -> tuple[str, ...]:
    """Returns remarks on what is left on the other host."""
    if force:
        _claim_anyway(ours, record)
        failover.go_on_regardless(ours)
    else:
        go_on_alone(ours, record)
    _end(ours)

    notes = []
    try:
        with open_peer(ours, record.peer, _BRIEF_TIMEOUT) as peer:
            # With --force nobody knows which disks are the better ones.
            if keep or force:
                _end_if_fenced(peer)
            if keep or force or not remove_standby(peer):
                if peer.domain is not None and not peer.is_free():
                    end_protection(peer.domain)
                notes.append(f"Its domain and images at {peer.uri} stay.")
    except Error as error:
        return (f"The other host is as it was: {error} Then unprotect again.",)
    if not keep and not force:
        with explained(ours.name):
            write_record(ours.domain, None)
    return tuple(notes)


def takeover(ours: LibvirtMonitor, record: Record, *, force: bool) -> tuple[str, ...]:
    """Returns a remark if the old primary could not be ended."""
    now = query(ours)
    if now.state != "standby":
        where = f" Its other side is at {record.peer}." if record.peer else ""
        raise ReplicationError(
            f"{ours.name}: only a standby can take over, and its state is {now.state}.{where}"
        )
    if not now.synced:
        raise ReplicationError(
            f"{ours.name}: this standby has no whole epoch, or its primary has dismissed it. "
            "Protect the VM again from the other host."
        )
    if force:
        _claim_anyway(ours, record)
        failover.takeover(ours, None)
    elif record.arbiter:
        failover.takeover(ours, record.open_arbiter())
    elif (not now.asynchronous or now.link == "closed") and _primary_is_fenced(ours, record, now):
        failover.takeover(ours, None)
    else:
        failover.take_over_with_consent(ours, now)
    take_note(ours)
    try:
        with open_peer(ours, record.peer, _BRIEF_TIMEOUT) as peer:
            theirs = peer.replication()
            if theirs and (theirs.session, theirs.role) == (now.session, "primary"):
                peer.destroy()
    except Error:
        return (f"{record.peer} did not answer, so the old primary was not ended there.",)
    return ()


def switchover(
    ours: LibvirtMonitor, record: Record, *, back: bool, progress: Progress, for_good: bool = True
) -> Switchover:
    """From either side. With `back`, the old primary becomes the standby.

    Without, the protection ends, unless that is not `for_good`.
    """
    now = query(ours)
    if now.state not in (*COVERED, "standby"):
        raise ReplicationError(
            f"{ours.name}: only a protected VM can switch over, and its state is {now.state}."
        )
    if now.state == "trailing" and now.link != "up":
        raise ReplicationError(
            f"{ours.name}: the link to its standby is lost. Wait for it, or if the standby has "
            "ended, use 'specvm protect'."
        )
    with open_peer(ours, record.peer) as peer, peer.monitor() as theirs:
        old, new = (ours, theirs) if now.state in COVERED else (theirs, ours)
        old_uri, new_uri = str(old.connection.getURI()), str(new.connection.getURI())
        with open_peer(old, new_uri) as standby:
            follow_media(old, standby)
        with switching_to(new, now.session):
            pause = failover.switchover(old, new, record.open_arbiter())
        with open_peer(new, old_uri) as former:
            former.destroy()
            if not back and for_good:
                _end(new)
                if former.domain is not None:
                    end_protection(former.domain)
        if not back:
            return Switchover(new_uri, pause, None)
        try:
            again = protect(
                new, ProtectOptions(to=old_uri, same_peer=True, peer_just_ran=True), progress
            )
        except Error as error:
            raise type(error)(
                f"{ours.name} now runs at {new_uri}, but is not protected: {error}"
            ) from error
        return Switchover(new_uri, pause, again)


def _end(side: LibvirtMonitor) -> None:
    with explained(side.name):
        end_protection(side.domain)
    take_note(side)


def _claim_anyway(ours: LibvirtMonitor, record: Record) -> None:
    """If this does get through, the other side cannot come back either."""
    now = query(ours)
    with suppress(Error):
        if now.state not in ("off", "deposed") and (arbiter := record.open_arbiter()):
            failover.claim(ours, now, arbiter)


def _end_if_fenced(peer: Peer) -> None:
    if not peer.is_free():
        peer.destroy()


def _primary_is_fenced(ours: LibvirtMonitor, record: Record, now: Replication) -> bool:
    """Fails if it has gone on, or may have: a silent host may be cut off from us alone."""
    try:
        with open_peer(ours, record.peer, _BRIEF_TIMEOUT) as peer:
            theirs = peer.replication()
            alone = _has_gone_on(peer, theirs, now)
    except Error as error:
        raise ReplicationError(
            f"{error} So the primary may be running. If it is not, take over with --force."
        ) from error
    if alone:
        raise ReplicationError(
            f"{ours.name}: the primary at {record.peer} has gone on alone, so this copy is out "
            "of date. Protect it again, or remove it there and take over with --force."
        )
    return not theirs or theirs.state in FENCED


def _has_gone_on(peer: Peer, theirs: Replication | None, now: Replication) -> bool:
    """It may be fenced again by now, but for a later session."""
    if theirs:
        return theirs.session != now.session or theirs.state == "off"
    pair_file = peer.pair_file()
    return peer.domain is not None and (not pair_file or pair_file.session != now.session)
