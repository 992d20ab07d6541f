# SPDX-License-Identifier: GPL-2.0-or-later
"""Move every protected VM off a host, and back. One that fails does not stop the others."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import libvirt

from specvm.errors import Error, ReplicationError
from specvm.protection import role_changes
from specvm.protection.alone import go_on_alone
from specvm.protection.coverage import read_coverage
from specvm.protection.lock import LockedError
from specvm.protection.peer import Side, open_peer
from specvm.protection.protect import protect
from specvm.protection.record import Record, read_record, update_record
from specvm.protection.renewal import check_is_staying
from specvm.protection.types import ProtectOptions
from specvm.replication.session import query
from specvm.status import Replication, SyncProgress, parse_status
from specvm.units import format_duration, format_size
from specvm.virt.connection import disconnect, explained, open_connection
from specvm.virt.monitor import LibvirtMonitor

DEFAULT_AT_ONCE = 3
DEFAULT_PATIENCE = 60

_POLL_INTERVAL = 0.2
_TELL_INTERVAL = 10.0
# In QEMU's refusal of a hand-over.
_OPEN_SPECULATION = re.compile(r"Cannot hand over while (speculation \d+ is open)")

Tell = Callable[[str, str], object]


@dataclass(frozen=True)
class Evacuation:
    """By name: where the VMs have gone, why a guest has not, and what else has gone wrong."""

    moved: Mapping[str, str]
    stayed: Mapping[str, str]
    problems: Mapping[str, str]

    @property
    def complete(self) -> bool:
        return not self.stayed and not self.problems


def evacuate(
    uri: str | None = None,
    *,
    shutdown: bool = False,
    at_once: int = DEFAULT_AT_ONCE,
    patience: float = DEFAULT_PATIENCE,
    progress: Tell | None = None,
    cancel: threading.Event | None = None,
) -> Evacuation:
    """Switch over every protected VM that runs on the host, which becomes its standby.

    With `shutdown` it keeps no standby, and gets them again once it has rebooted. Speculations,
    syncs and backups may take `patience` seconds in all. `progress` gets a name and a remark, from
    any thread. After `cancel`, no further VM is begun.
    """
    with _open_run(uri, at_once, patience, progress, cancel) as run:
        run.for_each(lambda domain: run.move_out(domain, shutdown))
        if shutdown:
            run.for_each(run.dismiss)
        return run.result(run.remaining())


def bring_back(
    uri: str | None = None,
    *,
    at_once: int = DEFAULT_AT_ONCE,
    patience: float = DEFAULT_PATIENCE,
    progress: Tell | None = None,
    cancel: threading.Event | None = None,
) -> Evacuation:
    """Undo `evacuate`: the host gets its standbys again, and the VMs that have left it."""
    with _open_run(uri, at_once, patience, progress, cancel) as run:
        run.for_each(run.move_back)
        return run.result({})


@contextmanager
def _open_run(
    uri: str | None,
    at_once: int,
    patience: float,
    progress: Tell | None,
    cancel: threading.Event | None,
) -> Iterator["_Run"]:
    if at_once < 1:
        raise ValueError(f"at least one VM must move at a time, not {at_once}")
    connection = open_connection(uri)
    try:
        with explained(f"cannot evacuate {uri or 'this host'}", "See whether libvirtd runs."):
            yield _Run(connection, at_once, patience, progress, cancel or threading.Event())
    finally:
        disconnect(connection)


class _Run:
    def __init__(
        self,
        connection: libvirt.virConnect,
        at_once: int,
        patience: float,
        progress: Tell | None,
        cancel: threading.Event,
    ) -> None:
        self._connection = connection
        self._uri, self._host = str(connection.getURI()), str(connection.getHostname())
        self._at_once = at_once
        self._deadline = time.monotonic() + patience
        self._tell = progress or (lambda _name, _remark: None)
        self._cancel = cancel
        self._moved: dict[str, str] = {}
        self._errors: dict[str, str] = {}
        self._told: dict[str, float] = {}

    def for_each(self, work: Callable[[libvirt.virDomain], None]) -> None:
        """Of the domains that have a record. An exception never cuts a switchover short."""

        def attempt(domain: libvirt.virDomain) -> None:
            name = domain.name()
            try:
                with explained(name):
                    if read_record(domain):
                        self._check_is_wanted()
                        work(domain)
            except Error as error:
                self._errors.setdefault(name, str(error).removeprefix(f"{name}: "))

        with ThreadPoolExecutor(self._at_once) as pool:
            try:
                list(pool.map(attempt, self._domains()))
            except BaseException:
                pool.shutdown(cancel_futures=True)
                raise

    def move_out(self, domain: libvirt.virDomain, shutdown: bool) -> None:
        if shutdown:
            update_record(domain, away=True)
        if not domain.isActive():
            return
        with self._side(domain) as ours:
            if not _has_guest(query(ours)):
                return
            self._await_turn(ours, domain.name(), ProtectOptions(), is_urgent=shutdown)
            record = _record_of(domain)
            with open_peer(ours, record.peer) as peer, peer.monitor() as theirs:
                check_is_staying(peer)
                before = _record_of(theirs.domain)
                update_record(theirs.domain, home=record.home or self._host, resume=shutdown)
                # A protect just now has cleared it.
                update_record(domain, away=shutdown)
                try:
                    self._switch_over(ours, theirs, domain.name(), back=not shutdown)
                except Error:
                    if domain.name() not in self._moved:
                        update_record(theirs.domain, home=before.home, resume=before.resume)
                    raise

    def dismiss(self, domain: libvirt.virDomain) -> None:
        """A primary that is told goes on at once, where one that loses its standby may wait."""
        if not domain.isActive():
            return
        with self._side(domain) as ours:
            if (now := query(ours)).state != "standby":
                return
            with open_peer(ours, _record_of(domain).peer) as peer:
                theirs = peer.replication()
                if now.synced and (not theirs or theirs.state == "unconfirmed"):
                    raise ReplicationError(
                        "its primary has ended, and this standby has the guest. Use 'specvm "
                        "takeover' here."
                    )
                if theirs and theirs.session == now.session and theirs.state != "off":
                    with peer.monitor() as primary:
                        update_record(primary.domain, resume=True)
                        go_on_alone(primary, replace(_record_of(primary.domain), peer=self._uri))
            with open_peer(ours, self._uri) as here:
                here.destroy()
        self._tell(domain.name(), f"its standby has ended, and its primary is at {peer.uri}")

    def move_back(self, domain: libvirt.virDomain) -> None:
        name, record = domain.name(), _record_of(domain)
        update_record(domain, away=False)
        if record.ended or self._runs_here(domain):
            return
        uuid = domain.UUIDString()
        with closing(open_connection(record.peer)) as there:
            other = there.lookupByUUIDString(uuid)
            theirs = (other.isActive() and read_record(other)) or Record()
        is_ours = theirs.home == self._host
        if not is_ours and not theirs.resume:
            return
        with closing(Side(uuid, record.peer, name)) as primary:
            options = ProtectOptions(to=self._uri, same_peer=True)
            if is_ours:
                self._await_turn(primary, name, options, is_urgent=False)
                with self._side(domain) as ours:
                    self._switch_over(primary, ours, name, back=True)
            else:
                while query(primary).state not in ("protected", "trailing"):
                    self._wait(name, self._get_protected(primary, name, options))

    def remaining(self) -> dict[str, str]:
        """The guests that run here now, whatever was found at first."""
        return {
            domain.name(): self._errors.get(domain.name()) or _why_unmoved(domain)
            for domain in self._domains()
            if self._runs_here(domain)
        }

    def result(self, stayed: Mapping[str, str]) -> Evacuation:
        problems = {name: why for name, why in sorted(self._errors.items()) if name not in stayed}
        return Evacuation(dict(sorted(self._moved.items())), stayed, problems)

    def _domains(self) -> list[libvirt.virDomain]:
        return sorted(self._connection.listAllDomains(), key=lambda each: str(each.name()))

    def _side(self, domain: libvirt.virDomain) -> closing[Side]:
        return closing(Side(domain.UUIDString(), self._uri, domain.name()))

    def _runs_here(self, domain: libvirt.virDomain) -> bool:
        """In doubt, it does."""
        try:
            if not domain.isActive() or not read_record(domain):
                return bool(domain.isActive())
            with self._side(domain) as ours:
                return _has_guest(query(ours))
        except (Error, libvirt.libvirtError):
            running = self._connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
            return any(each.UUIDString() == domain.UUIDString() for each in running)

    def _switch_over(self, old: Side, new: LibvirtMonitor, name: str, *, back: bool) -> None:
        self._tell(name, "switching over")
        to = str(new.connection.getURI())
        record = replace(_record_of(old.domain), peer=to)
        show = partial(self._show, name)
        while True:
            try:
                done = role_changes.switchover(
                    old, record, back=back, progress=show, for_good=False
                )
                break
            except Error as error:
                if _has_guest(query(new)):
                    self._moved[name] = to
                    raise
                # A guest that asks for predictions may begin one at any moment.
                if not (refusal := _OPEN_SPECULATION.search(str(error))):
                    raise
                self._wait(name, refusal[1])
        self._moved[name] = to
        ending = "and is protected" if back else "without a standby until this host is back"
        self._tell(name, f"stood still for {format_duration(done.pause)}; runs at {to} {ending}")

    def _await_turn(
        self, primary: Side, name: str, options: ProtectOptions, *, is_urgent: bool
    ) -> None:
        """Until it can switch over, or is known not to.

        If `is_urgent`, a guest that stayed would be shut down, which would end its backup too.
        """
        while True:
            status = parse_status(primary.execute("query-speculation", None))
            if status.replication.state == "trailing":
                raise ReplicationError(
                    "its standby is asynchronous, and far away. Protect it with a near one first."
                )
            if status.replication.state != "protected":
                self._wait(name, self._get_protected(primary, name, options))
            elif status.open:
                self._wait(name, f"speculation {status.open[0].id} is open")
            elif primary.domain.state()[0] != libvirt.VIR_DOMAIN_RUNNING:
                raise ReplicationError("it is paused, and a switchover would resume it.")
            elif _is_backing_up(primary.domain) and not (is_urgent and self._is_late()):
                self._wait(name, "a backup is under way")
            else:
                return

    def _get_protected(self, primary: Side, name: str, options: ProtectOptions) -> str | None:
        """Does early what its supervisor would. Returns what there is to wait for."""
        now, record = query(primary), _record_of(primary.domain)
        if now.state == "syncing":
            return "its first sync has not ended"
        if now.state == "off" and record.renews:
            with open_peer(primary, options.to or record.peer) as peer:
                check_is_staying(peer)
            try:
                protect(primary, options, lambda sync: self._show(name, sync))
            except LockedError:
                return "its supervisor is protecting it"
            self._tell(name, "is protected again")
        elif (found := read_coverage(primary.domain, now)) and found.state == "exposed":
            raise ReplicationError(f"it is {found}. {found.advice}")
        elif not found or found.state != "protected":
            raise ReplicationError(_UNPROTECTED)
        return None

    def _wait(self, name: str, obstacle: str | None) -> None:
        if obstacle is None:
            return
        self._check_is_wanted()
        if self._is_late():
            raise ReplicationError(f"{obstacle}. Try again later, or with more patience.")
        self._tell_now_and_then(name, f"waits, since {obstacle}")
        time.sleep(_POLL_INTERVAL)

    def _show(self, name: str, sync: SyncProgress) -> None:
        if sync.waits_for and self._is_late():
            raise ReplicationError(f"its sync waits for {sync.waits_for}.")
        self._tell_now_and_then(name, f"syncing, {format_size(sync.remaining)} to go")

    def _tell_now_and_then(self, name: str, remark: str) -> None:
        if time.monotonic() > self._told.get(name, -_TELL_INTERVAL) + _TELL_INTERVAL:
            self._told[name] = time.monotonic()
            self._tell(name, remark)

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _check_is_wanted(self) -> None:
        if self._cancel.is_set():
            raise ReplicationError("the evacuation was interrupted.")


_UNPROTECTED = "it is not protected. Protect it, migrate it or shut it down."


def _why_unmoved(domain: libvirt.virDomain) -> str:
    return "it has come here meanwhile. Evacuate again." if read_record(domain) else _UNPROTECTED


def _is_backing_up(domain: libvirt.virDomain) -> bool:
    return bool(domain.jobStats().get("operation") == libvirt.VIR_DOMAIN_JOB_OPERATION_BACKUP)


def _record_of(domain: libvirt.virDomain) -> Record:
    return read_record(domain) or Record()


def _has_guest(now: Replication) -> bool:
    """A primary that waits has it too: nobody else may."""
    is_former_standby = now.state == "unconfirmed" and now.role == "standby"
    return now.state not in ("standby", "deposed") and not is_former_standby
