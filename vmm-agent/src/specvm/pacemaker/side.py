# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether this node's copy may go on, and how. No step relies on a promotion score.

With an arbiter, every step is a claim there, since supervisors may be claiming too. Without
one, the session has on-loss=wait, and two rules hold:

    A primary goes on alone only once its standby has ended without a takeover. That host says
    so; or the cluster has stopped or fenced it, and this node was promoted all the while.

    So a synced standby has all that was released. It takes over when it is promoted, which the
    cluster does only once the primary is demoted or fenced.

Neither covers a time when this node was out of the cluster, nor the first one a time when it
was demoted. A session from such a time is in doubt, until the other host confirms it.
"""

from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import libvirt

from specvm.errors import Error, ReplicationError
from specvm.pacemaker.cluster import View, read_view, set_note
from specvm.pacemaker.copies import STANDBY_KINDS, Copy, Kind, read_copy
from specvm.pacemaker.request import Request
from specvm.protection import role_changes
from specvm.protection.alone import go_on_alone
from specvm.protection.peer import Peer, open_peer
from specvm.protection.record import Record, read_record
from specvm.replication import failover
from specvm.replication.session import query
from specvm.virt.connection import find_domain
from specvm.virt.monitor import LibvirtMonitor

URI = "qemu:///system"

# The other host is likely to be dead, and the VM waits meanwhile.
_PEER_TIMEOUT = 5


@dataclass(frozen=True)
class _Named:
    name: str
    domain: libvirt.virDomain


class Side:
    """One look at this node. Each fact is fetched once, when it is first needed."""

    def __init__(self, request: Request, connection: libvirt.virConnect) -> None:
        self._request = request
        domain = find_domain(connection, request.domain)
        self._named = None if domain is None else _Named(request.domain, domain)
        self._host = self._named and Peer(connection, URI, self._named)
        self.ours = read_copy(self._host) if self._host else Copy(Kind.NONE)
        self.record = (domain is not None and read_record(domain)) or Record()

    @property
    def domain(self) -> libvirt.virDomain:
        assert self._named
        return self._named.domain

    @cached_property
    def view(self) -> View:
        return read_view(self._request)

    @cached_property
    def theirs(self) -> Copy | None:
        """None if that host does not answer."""
        assert self._named
        try:
            with open_peer(self._named, self.record.peer, _PEER_TIMEOUT) as peer:
                return read_copy(peer)
        except Error:
            return None

    def monitor(self) -> closing[LibvirtMonitor]:
        assert self._host
        return self._host.monitor()

    def is_active(self) -> bool:
        return bool(self._host and self._host.is_running())

    def is_paused(self) -> bool:
        return bool(self.domain.state()[0] == libvirt.VIR_DOMAIN_PAUSED)

    def destroy(self) -> None:
        if self._host and self._host.is_running():
            self._host.destroy()

    def is_confirmed(self) -> bool:
        """Whether both sides are in the session now."""
        theirs = self.theirs if self.ours.is_linked else None
        return bool(theirs and theirs.is_linked and theirs.session == self.ours.session)

    def objection(self, *, trusted: bool) -> str | None:
        """Why this node must not be promoted. `trusted` if its session is not in doubt."""
        kind = self.ours.kind
        if kind is Kind.STANDBY:
            return self._objection_as_standby(trusted=trusted)
        if kind is Kind.WAS_PRIMARY or (self.ours.state == "lost" and not trusted):
            return self._objection_as_primary()
        if kind is Kind.FREE and not self.record.peer:
            return "another node may have newer disks. Start the domain, and 'specvm protect' it"
        return None if kind in (Kind.GUEST, Kind.FREE) else "it has no synced standby"

    def _objection_as_standby(self, *, trusted: bool) -> str | None:
        if not self.ours.waits:
            return "its primary has on-loss=continue, and may go on unasked"
        if self.ours.is_linked and trusted:
            return None
        if self.record.arbiter:
            return self._objection_of_arbiter("standby")
        if trusted and self.view.is_alone:
            return None
        if self.theirs is None:
            return None if trusted else f"only {self.record.peer} knows whether it is up to date"
        return None if self.theirs.session == self.ours.session else self._superseded()

    def _objection_as_primary(self) -> str | None:
        if self.theirs is None:
            if self.record.arbiter and self.view.is_alone:
                return self._objection_of_arbiter("primary")
            return f"only {self.record.peer} knows whether its standby has taken over"
        if self.theirs.kind is Kind.STANDBY and self.ours.kind is Kind.WAS_PRIMARY:
            return f"the standby at {self.record.peer} still has the guest"
        return None if self.theirs.kind in STANDBY_KINDS else self._superseded()

    def _objection_of_arbiter(self, role: str) -> str | None:
        try:
            arbiter = self.record.open_arbiter()
            winner = arbiter.winner(self.ours.session) if arbiter and self.ours.session else None
        except Error as error:
            return str(error).rstrip(".")
        return None if winner in (None, role) else self._superseded()

    def _superseded(self) -> str:
        return f"the VM may have gone on at {self.record.peer}"

    def take_over(self) -> None:
        """For a standby against which there is no objection."""
        is_vouched_for = self.view.is_certain and not any(e.is_promoted for e in self.view.others)
        with self.monitor() as ours:
            role_changes.takeover(
                ours, self.record, force=is_vouched_for and not self.record.arbiter
            )

    def go_on_alone(self, *, trusted: bool) -> None:
        """For a primary. `trusted` also means that this node is promoted."""
        with self.monitor() as ours:
            now = query(ours)
            if self.record.arbiter:
                go_on_alone(ours, self.record)
            elif failover.say_goodbye(ours, now).state == "off":
                return
            elif self._standby_has_ended(now.session, trusted=trusted):
                failover.unprotect(ours, None, None)
            elif self.theirs:
                go_on_alone(ours, self.record)
            else:
                set_note(self._request, f"lost {now.session}")
                raise ReplicationError(
                    f"{self._request.domain}: output is held until the cluster has fenced the "
                    "standby's node, or that has ended the standby."
                )

    def _standby_has_ended(self, session: str | None, *, trusted: bool) -> bool:
        # Only a view from after the link was lost will do.
        view = read_view(self._request)
        if (trusted and view.is_alone) or any(e.note == f"ended {session}" for e in view.others):
            return True
        return self.theirs is not None and self.theirs.kind is Kind.WAS_STANDBY

    def give_way(self) -> None:
        """For a standby whose primary reaches it only through the cluster."""
        for other in self.view.others:
            word, _, session = other.note.partition(" ")
            if self._host and word == "lost" and other.is_online and other.is_promoted:
                if self.ours.session == session:
                    self.destroy()
                if read_copy(self._host).kind is Kind.WAS_STANDBY:
                    set_note(self._request, f"ended {session}")
