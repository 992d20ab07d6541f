# SPDX-License-Identifier: GPL-2.0-or-later
"""Give a running domain a standby on another host, or leave everything as it was."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import libvirt

from specvm.arbiter import Arbiter
from specvm.errors import CommandError, Error, MonitorError, ReplicationError, SupersededError
from specvm.protection.alone import go_on_alone
from specvm.protection.coverage import take_note
from specvm.protection.hosts import host_of, uri_for_peer
from specvm.protection.launch import await_supervisors, start_supervisor
from specvm.protection.link import Link, parse_address
from specvm.protection.lock import hold_lock
from specvm.protection.media import follow_media, note_ejected
from specvm.protection.peer import Peer, open_peer
from specvm.protection.record import Record, read_record, update_record, write_record
from specvm.protection.standby import Standby
from specvm.protection.types import Protection, ProtectOptions
from specvm.replication import failover, session
from specvm.replication.session import Progress
from specvm.status import Replication, SyncProgress
from specvm.virt.connection import explained
from specvm.virt.monitor import LibvirtMonitor

_LOOK_INTERVAL = 2.0


def protect(primary: LibvirtMonitor, options: ProtectOptions, progress: Progress) -> Protection:
    with explained(primary.name), ExitStack() as stack:
        if (last := read_record(primary.domain)) and last.renews:
            stack.enter_context(hold_lock(primary.domain, primary.name))
        before = read_record(primary.domain)
        record = _new_record(primary.name, before, options)
        parse_address(record.address)
        if record.link_timeout:
            session.check_link_timeout(record.link_timeout)
        session.check_bandwidth(record.max_bandwidth or 0)
        arbiter = record.open_arbiter()
        now = _check_primary(primary)
        take_note(primary)
        with open_peer(primary, options.to or record.peer) as peer:
            if _has_lost_far_standby(peer, now):
                go_on_alone(primary, record)
            elif now.state != "off":
                return _finish_earlier(primary, peer, now, before, record, arbiter, progress)
            if arbiter:
                arbiter.identity()
            note_ejected(primary)
            if not record.peer or (options.to and not options.same_peer):
                record = replace(record, peer=uri_for_peer(peer.connection, primary.connection))
            if record == before and _resume(primary, peer, now, record, arbiter):
                return _finish_earlier(
                    primary, peer, session.query(primary), before, record, arbiter, progress
                )
            return _Attempt(primary, peer, before, record, arbiter).run(options, progress)


def _new_record(name: str, before: Record | None, options: ProtectOptions) -> Record:
    """What is not given stays as it was at the last time."""
    last = _afresh(before or Record())
    if not options.to and not last.peer:
        raise ReplicationError(
            f"{name}: name the standby's host, as in --to qemu+ssh://HOST/system."
        )
    arbiter = last.arbiter if options.arbiter is None else options.arbiter or None
    if arbiter and options.on_loss == "continue":
        raise ReplicationError(
            f"{name}: a primary with an arbiter waits for it. Leave out --on-loss, or do "
            "without an arbiter: --arbiter ''."
        )
    asynchronous = last.asynchronous if options.asynchronous is None else options.asynchronous
    if asynchronous and (arbiter or options.on_loss == "wait"):
        fix = "Do without an arbiter: --arbiter ''" if arbiter else "Leave out --on-loss"
        raise ReplicationError(
            f"{name}: an asynchronous standby never takes over by itself, and nothing waits for "
            f"it. {fix}, or give --sync."
        )
    bandwidth = last.max_bandwidth if options.max_bandwidth is None else options.max_bandwidth
    same_place = options.same_peer or options.to in (None, last.peer)
    on_loss = options.on_loss or ("continue" if last.arbiter or asynchronous else last.on_loss)
    return replace(
        last,
        address=options.address or (last.address if same_place else None),
        arbiter=arbiter,
        on_loss="wait" if arbiter else on_loss,
        link_timeout=options.link_timeout or last.link_timeout,
        asynchronous=asynchronous,
        max_bandwidth=bandwidth or None,
        renew=last.renew if options.renew is None else options.renew,
    )


def _afresh(record: Record) -> Record:
    """Without what was noted of the last session."""
    return replace(record, ended=False, resume=False, away=False, switchover=None)


def _check_primary(primary: LibvirtMonitor) -> Replication:
    now = session.query(primary)
    if now.state == "deposed":
        raise failover.superseded(primary, now)
    if now.state not in ("off", *session.LINKED):
        fix = "Protect it where it runs." if now.role == "standby" else "Unprotect it first."
        raise ReplicationError(f"{primary.name}: its state of replication is {now.state}. {fix}")
    return now


def _has_lost_far_standby(peer: Peer, now: Replication) -> bool:
    """QEMU would try for ever to reach one that has restarted, or has been removed."""
    if now.state not in session.LINKED or now.link != "lost":
        return False
    if peer.is_free():
        raise SupersededError(
            f"{peer.name} has taken over, so the VM may run twice. End the one that is of no use."
        )
    theirs = peer.replication()
    return not theirs or (theirs.state, theirs.session) != ("standby", now.session)


def _await_protection(primary: LibvirtMonitor, peer: Peer, progress: Progress) -> None:
    next_look = time.monotonic()

    def watch(sync: SyncProgress) -> None:
        nonlocal next_look
        if progress:
            progress(sync)
        if time.monotonic() < next_look or (now := session.query(primary)).link != "lost":
            return
        # While its host is out of reach too, it may be just the link.
        with suppress(MonitorError), open_peer(primary, peer.uri) as again:
            if _has_lost_far_standby(again, now):
                raise ReplicationError(f"{peer.name} has ended during the sync. Protect it again.")
        next_look = time.monotonic() + _LOOK_INTERVAL

    session.await_protection(primary, watch)


def _resume(
    primary: LibvirtMonitor, peer: Peer, now: Replication, record: Record, arbiter: Arbiter | None
) -> bool:
    """Start a sync with a standby that has lost only its link, and so still has the RAM."""
    theirs = peer.replication() if (now.role, now.link) == ("primary", "lost") else None
    if not theirs or theirs.state != "standby" or theirs.link == "up":
        return False
    if theirs.session not in (None, now.session):
        return False
    with peer.monitor() as standby:
        _supervise(primary, standby, arbiter, time.monotonic())
        link = Link(standby, parse_address(record.address))
    try:
        link.connect(primary, host_of(record.peer or ""), record, arbiter)
    except CommandError:
        return False  # the VM has changed since, and a new standby will fit it
    return True


def _finish_earlier(
    primary: LibvirtMonitor,
    peer: Peer,
    now: Replication,
    before: Record | None,
    record: Record,
    arbiter: Arbiter | None,
    progress: Progress,
) -> Protection:
    """The same command again only starts what is missing."""
    if not (theirs := peer.replication()) or theirs.session != now.session:
        raise ReplicationError(f"{primary.name}: it has a standby elsewhere. Unprotect it first.")
    live = {"renew": record.renew, "max_bandwidth": record.max_bandwidth}
    if before is None or record != replace(
        _afresh(before), renew=record.renew, max_bandwidth=record.max_bandwidth
    ):
        raise ReplicationError(
            f"{primary.name}: it is protected in another way. Unprotect it first."
        )
    with peer.monitor() as standby:
        for side in (standby, primary):
            update_record(side.domain, ended=False, **live)
        notes = _supervise(primary, standby, arbiter, time.monotonic())
    follow_media(primary, peer)
    _await_protection(primary, peer, progress)
    return _result(primary, peer, record, (), notes)


def _supervise(
    primary: LibvirtMonitor, standby: LibvirtMonitor, arbiter: Arbiter | None, since: float
) -> list[str]:
    notes = [note for side in (primary, standby) if (note := start_supervisor(side, since))]
    if arbiter:
        await_supervisors([primary, standby], arbiter, since)
    return notes


def _result(
    primary: LibvirtMonitor, peer: Peer, record: Record, files: tuple[str, ...], notes: list[str]
) -> Protection:
    now = session.query(primary)
    take_note(primary, peer.domain)
    return Protection(
        peer=peer.uri,
        session=now.session or "",
        link=now.uri or "",
        on_loss=record.on_loss,
        arbiter=record.arbiter,
        created=files,
        notes=tuple(notes),
        renew=record.renew,
        asynchronous=record.asynchronous,
    )


class _Attempt:
    def __init__(
        self,
        primary: LibvirtMonitor,
        peer: Peer,
        before: Record | None,
        record: Record,
        arbiter: Arbiter | None,
    ) -> None:
        self._primary = primary
        self._peer = peer
        self._before = before
        self._record = record
        self._arbiter = arbiter
        self._standby = Standby(primary, peer)
        self._recorded = self._connecting = False
        self._began = time.monotonic()

    def run(self, options: ProtectOptions, progress: Progress) -> Protection:
        try:
            with explained(self._peer.name):
                notes = self._build(options, progress)
        except BaseException as error:
            if left := self._undo():
                if isinstance(error, Error):
                    raise type(error)(f"{error} {left}") from error
                error.add_note(left)
            raise
        return _result(self._primary, self._peer, self._record, tuple(self._standby.created), notes)

    def _build(self, options: ProtectOptions, progress: Progress) -> list[str]:
        primary, peer, former = self._primary, self._peer, self._standby.former or Record()
        back = options.own_uri or former.peer or uri_for_peer(primary.connection, peer.connection)
        untouched = options.peer_just_ran or peer.is_running()
        self._standby.start(replace(self._record, peer=back, address=former.address), options.pool)
        with peer.monitor() as standby:
            link = Link(standby, parse_address(self._record.address), untouched=untouched)
            self._standby.define()
            # Writing the same again, now or to undo, could overwrite an `unprotect`.
            if self._record != self._before:
                self._recorded = True
                write_record(primary.domain, self._record)
            notes = self._standby.notes + _supervise(primary, standby, self._arbiter, self._began)
        if not self._arbiter:
            notes.append(f"Before a takeover, that host asks this one at {back}. Let it log in.")
        self._connecting = True
        link.connect(primary, host_of(self._record.peer or ""), self._record, self._arbiter)
        _await_protection(primary, peer, progress)
        return notes

    def _undo(self) -> str | None:
        """Returns what is left to do, if anything."""
        called_off = not self._connecting or self._call_off()
        if not called_off and self._standby_may_matter():
            return f"The standby at {self._peer.uri} stays, since it may have the only copy."
        if called_off and self._recorded:
            with suppress(libvirt.libvirtError):
                # Anything else is what an `unprotect` has left.
                if read_record(self._primary.domain) == self._record:
                    write_record(self._primary.domain, self._before)
        try:
            self._standby.undo()
        except (Error, libvirt.libvirtError):
            what = ", ".join(["the domain", *self._standby.created])
            return f"At {self._peer.uri}, these may be left: {what}."
        return None

    def _call_off(self) -> bool:
        """Whether the primary is known to run on alone."""
        with suppress(Error):
            go_on_alone(self._primary, replace(self._record, peer=self._peer.uri))
            return True
        return False

    def _standby_may_matter(self) -> bool:
        with suppress(Error, libvirt.libvirtError):
            theirs = self._peer.replication()
            return not theirs or theirs.state != "standby" or theirs.synced
        return True
