# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether a domain that `protect` has set up is protected now, and if not, why and since when.

The state follows from the record and from QEMU alone, so it is right with no supervisor.
The ledger adds what QEMU forgets. It is apart from the record, so that a supervisor's note
never overwrites a person's decision.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import libvirt

from specvm.errors import Error
from specvm.protection.record import (
    Ledger,
    Record,
    read_ledger,
    read_record,
    update_record,
    write_ledger,
)
from specvm.replication.session import query
from specvm.status import Coverage, Replication
from specvm.virt.connection import explained
from specvm.virt.monitor import LibvirtMonitor

_LONGEST_ERROR = 500


def read_coverage(domain: libvirt.virDomain, now: Replication | None) -> Coverage | None:
    """`now` is None for a domain that is shut off. None if `protect` has not set it up."""
    if (record := read_record(domain)) is None:
        return None
    state, reason = _assess(record, now)
    ledger = _advance(read_ledger(domain), record, now, _lost_at(now))
    return Coverage(
        state=state,
        reason=reason,
        age=None if ledger.since is None else max(time.time() - ledger.since, 0),
        error=ledger.error,
        renews=record.renews,
        peer=record.peer,
        failovers=ledger.failovers,
        switchovers=ledger.switchovers,
    )


def observe(
    domain: libvirt.virDomain,
    now: Replication | None,
    error: str | None = None,
    *,
    is_news: bool = False,
) -> None:
    """Bring the ledger up to date, as anybody may any number of times.

    `error` is that of an attempt to protect. `is_news` says that `now` has only just begun.
    """
    if (record := read_record(domain)) is None:
        return
    before = read_ledger(domain)
    noted = replace(before, error=_as_text(error)) if error else before
    ledger = _advance(noted, record, now, (not is_news and _lost_at(now)) or time.time())
    if ledger != before:
        write_ledger(domain, ledger)
        # An `unprotect` may have removed both meanwhile.
        if read_record(domain) is None:
            write_ledger(domain, None)


def take_note(side: LibvirtMonitor, standby: libvirt.virDomain | None = None) -> None:
    """For a verb, which must not fail for the sake of the ledger. `standby` gets a copy."""
    with suppress(libvirt.libvirtError, Error):
        observe(side.domain, query(side))
        if standby is not None and (ledger := read_ledger(side.domain)) != read_ledger(standby):
            write_ledger(standby, ledger)


@contextmanager
def switching_to(standby: LibvirtMonitor, session: str | None) -> Iterator[None]:
    """QEMU does not tell a switchover from a failover, so it is announced."""
    with explained(standby.name):
        record = read_record(standby.domain) or Record()
        home = None if record.home == standby.connection.getHostname() else record.home
        update_record(standby.domain, switchover=session, home=home)
    try:
        yield
    except BaseException:
        with suppress(libvirt.libvirtError, Error):
            if query(standby).state == "standby":
                update_record(standby.domain, switchover=None, home=record.home)
        raise
    take_note(standby)


def _assess(record: Record, now: Replication | None) -> tuple[str, str | None]:
    if now and now.link == "up" and now.state in ("protected", "trailing"):
        return "protected", None
    if now and now.link == "up" and now.state == "standby" and now.synced:
        return "standby", None
    return ("unprotected", None) if record.ended else ("exposed", _reason(record, now))


def _reason(record: Record, now: Replication | None) -> str:
    if now is None:
        return "shut-off"
    if now.state in ("lost", "unconfirmed", "deposed"):
        return "waiting"
    if now.state == "standby" and now.link not in ("none", "up"):
        return "link-down" if now.asynchronous else "primary-lost"
    if now.state != "off":
        return "link-down" if now.state == "trailing" else "syncing"
    if _has_taken_over(now):
        return "switchover" if now.session == record.switchover else "takeover"
    # A QEMU that knows a session only from its file has no address for it.
    if not now.uri:
        return "restarted"
    return "standby-lost" if now.counters and now.counters.epochs else "sync-failed"


def _has_taken_over(now: Replication) -> bool:
    return now.state == "off" and now.role == "standby" and now.link != "none"


def _lost_at(now: Replication | None) -> float | None:
    """As far as QEMU remembers it."""
    if now and now.epoch_age is not None and (now.link == "lost" or _has_taken_over(now)):
        return time.time() - now.epoch_age
    return None


def _advance(
    ledger: Ledger, record: Record, now: Replication | None, since: float | None
) -> Ledger:
    if now and _has_taken_over(now) and now.session != ledger.counted:
        is_planned = now.session == record.switchover
        ledger = replace(
            ledger,
            failovers=ledger.failovers + (not is_planned),
            switchovers=ledger.switchovers + is_planned,
            counted=now.session,
        )
    if _assess(record, now)[0] != "exposed":
        return replace(ledger, since=None, error=None)
    return replace(ledger, since=ledger.since or since)


def _as_text(error: str) -> str:
    """The other host has supplied part of it, and XML cannot hold every character."""
    return "".join(each if each.isprintable() else " " for each in error[:_LONGEST_ERROR])
