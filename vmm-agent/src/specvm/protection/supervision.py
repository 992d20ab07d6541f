# SPDX-License-Identifier: GPL-2.0-or-later
"""Supervisors for the domains of one host, across restarts of the domains and of libvirtd."""

import logging
import threading
import time
from contextlib import closing, suppress

import libvirt

from specvm.arbiter import open_arbiter
from specvm.errors import Error, MonitorError, ReplicationError, SupersededError
from specvm.protection.alone import confirm_with_peer
from specvm.protection.coverage import observe
from specvm.protection.media import MediaFollower
from specvm.protection.peer import Side, open_peer
from specvm.protection.record import Record, read_record, update_record
from specvm.protection.renewal import Renewal
from specvm.protection.role_changes import find_record
from specvm.replication.key_file import new_key
from specvm.replication.session import LINKED, listen
from specvm.replication.supervisor import Supervisor
from specvm.status import Replication
from specvm.virt.connection import (
    disconnect,
    explained,
    find_domain,
    open_connection,
    open_domain,
)
from specvm.virt.monitor import LibvirtMonitor

_log = logging.getLogger("specvm")

_RETRY_INTERVAL = 0.5
# Events tell of every change, and this is in case one is lost.
_SCAN_INTERVAL = 5.0
_PEER_INTERVAL = 5.0
# Nothing else would end the supervisor of a single domain whose libvirtd is gone for good.
_LONGEST_OUTAGE = 600.0
_EVENTS = (libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE, libvirt.VIR_DOMAIN_EVENT_ID_METADATA_CHANGE)


class _UnprotectedError(Exception):
    """The domain has lost its record, and needs no supervisor any more."""


class DomainSupervisor(Supervisor):
    """Takes the arbiter from the domain's record, which each `protect` may change."""

    def __init__(self, monitor: LibvirtMonitor, arbiter: str | None) -> None:
        super().__init__(monitor, None)
        self._domain = monitor
        self._named = arbiter
        self._record = Record()
        self._next_question = 0.0
        self._renewal = Renewal(monitor)
        self._media = MediaFollower(monitor)
        self._has_started = False
        self._noted: object = None

    def run(self) -> None:
        with suppress(_UnprotectedError):
            super().run()

    def _step(self, now: Replication) -> None:
        record = find_record(self._domain, self._named, None)
        if record is None and not self._named:
            raise _UnprotectedError
        record = record or Record(arbiter=self._named)
        if record.arbiter != self._record.arbiter:
            self._use(record.open_arbiter())
        self._record = record
        # A far standby that has restarted no longer knows the session.
        is_alone = now.state == "off" or (now.state in LINKED and now.link == "lost")
        self._renewal.step(wanted=record.renews and is_alone)
        if not self._has_started and now.state in LINKED:
            self._media.note_change()
        self._has_started = True
        try:
            super()._step(now)
        finally:
            self._keep_ledger(now)

    def _notice(self, event: str) -> None:
        if event == "DEVICE_TRAY_MOVED":
            self._media.note_change()

    def _stay_after_losing(self, now: Replication) -> bool:
        """A standby keeps its RAM for the renewal, which then sends only what has changed."""
        if not self._record.renews or (now.state, now.link) != ("standby", "lost"):
            return False
        # Listening anew gives up its epoch, and nobody has this key.
        listen(self._domain, "tcp:127.0.0.1:0", tls_key=new_key(), from_paused=True)
        _log.info("%s: the primary goes on, and will sync this side again", self._domain.name)
        return True

    def _keep_ledger(self, now: Replication) -> None:
        """After the step, so that no failover waits for the disk that libvirt writes to."""
        trouble = self._renewal.trouble
        situation = (now.state, now.session, now.link, now.synced, self._record, trouble)
        if situation != self._noted:
            with suppress(libvirt.libvirtError, Error):
                observe(self._domain.domain, now, trouble, is_news=self._noted is not None)
                self._noted = situation

    def _step_without_arbiter(self, now: Replication) -> None:
        """A restarted primary asks its standby."""
        if now.state != "unconfirmed" or now.role != "primary" or not now.start_pending:
            self._note_working()
        elif time.monotonic() >= self._next_question:
            self._next_question = time.monotonic() + _PEER_INTERVAL
            self._check_no_takeover_is_due(now)
            confirm_with_peer(self._domain, self._record)
            _log.warning("%s: goes on alone, unprotected", self._domain.name)

    def _check_no_takeover_is_due(self, now: Replication) -> None:
        """After a crash the standby has the guest's RAM, which only a person may give up."""
        with open_peer(self._domain, self._record.peer) as peer:
            theirs = peer.replication()
        if not theirs or (theirs.state, theirs.session) != ("standby", now.session):
            return
        if theirs.synced and theirs.link != "closed" and not theirs.asynchronous:
            raise ReplicationError(
                f"{self._domain.name}: the standby at {self._record.peer} still has the guest. "
                "Use 'specvm takeover' there, or 'specvm unprotect' here."
            )


def supervise(domain: str | None, uri: str | None, arbiter: str | None) -> None:
    """One domain for as long as it is protected, or with None all of the host's, for ever."""
    if arbiter:
        open_arbiter(arbiter)
    uuid = None
    if domain is not None:
        with open_domain(domain, uri) as found:
            uuid = str(found.UUIDString())
            if not arbiter and read_record(found) is None:
                raise ReplicationError(f"{domain}: it is not protected. Use 'specvm protect'.")
    _Watch(uri, uuid, arbiter).run()


class _Watch:
    def __init__(self, uri: str | None, uuid: str | None, arbiter: str | None) -> None:
        self._uri = uri
        self._uuid = uuid
        self._arbiter = arbiter
        self._changed = threading.Event()
        self._busy: set[str] = set()
        self._said: dict[str, str] = {}
        self._last_contact = time.monotonic()
        self._is_new = True

    def run(self) -> None:
        while True:
            try:
                self._follow()
            except Error as error:
                if self._uuid and time.monotonic() > self._last_contact + _LONGEST_OUTAGE:
                    raise
                self._say("", error)
                time.sleep(_RETRY_INTERVAL)
            else:
                return

    def _follow(self) -> None:
        connection = open_connection(self._uri)
        callbacks = []
        try:
            with explained("lost libvirt", "Nothing fails over until it is back.", MonitorError):
                connection.registerCloseCallback(self._wake, None)
                for event in _EVENTS:
                    callbacks.append(
                        connection.domainEventRegisterAny(None, event, self._wake, None)
                    )
                if self._said.pop("", None):
                    _log.info("libvirt is back")
                while self._scan(connection):
                    self._last_contact = time.monotonic()
                    self._changed.wait(_SCAN_INTERVAL)
                    self._changed.clear()
        finally:
            for callback in callbacks:
                with suppress(libvirt.libvirtError):
                    connection.domainEventDeregisterAny(callback)
            with suppress(libvirt.libvirtError):
                connection.unregisterCloseCallback()
            disconnect(connection)

    def _wake(self, *_: object) -> None:
        self._changed.set()

    def _scan(self, connection: libvirt.virConnect) -> bool:
        """Start the workers that are missing. Returns whether there may be more to do."""
        if self._uuid:
            found = find_domain(connection, self._uuid)
            domains = [] if found is None else [found]
        else:
            domains = connection.listAllDomains()
        wanted = [each for each in domains if each.UUIDString() in self._busy or self._tend(each)]
        self._is_new = False
        return bool(wanted) or not self._uuid

    def _tend(self, domain: libvirt.virDomain) -> bool:
        """For a domain without a worker. Returns whether it is to be supervised."""
        uuid = domain.UUIDString()
        try:
            if not self._arbiter and read_record(domain) is None:
                return False
            is_active = domain.isActive()
        except Error as error:
            self._say(uuid, error)
            return False
        except libvirt.libvirtError as error:
            if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
                return False
            raise
        if is_active:
            self._busy.add(uuid)
            threading.Thread(target=self._work, args=(uuid, domain.name()), daemon=True).start()
        try:
            with explained(domain.name()):
                # Nothing starts a supervisor while its host shuts down, so that is over.
                if self._is_new:
                    update_record(domain, away=False)
                if not is_active:
                    observe(domain, None)
        except Error as error:
            self._say(uuid, error)
        return True

    def _work(self, uuid: str, name: str) -> None:
        pause = _RETRY_INTERVAL
        try:
            with closing(Side(uuid, self._uri, name)) as monitor:
                DomainSupervisor(monitor, self._arbiter).run()
            self._said.pop(uuid, None)
        except SupersededError as error:
            _log.warning("%s", error)
        except Error as error:
            if self._said.get(uuid) == str(error):
                pause = _SCAN_INTERVAL
            self._say(uuid, error)
        finally:
            time.sleep(pause)
            self._busy.discard(uuid)
            self._changed.set()

    def _say(self, subject: str, error: Error) -> None:
        if self._said.get(subject) != str(error):
            _log.warning("%s", error)
        self._said[subject] = str(error)
