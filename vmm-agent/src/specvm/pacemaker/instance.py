# SPDX-License-Identifier: GPL-2.0-or-later
"""The actions on one instance of the clone. Each may be repeated after an error.

An instance's role is the cluster's word, and is kept in a file: an unpromoted one may have no
QEMU, and an arbiter may let a standby take over before it is promoted. The scores follow the
guest, and so bring the roles in line with it.
"""

import json
import logging
import signal
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import libvirt

from specvm.errors import Error, ReplicationError, SupersededError
from specvm.pacemaker.cluster import set_score
from specvm.pacemaker.copies import STANDBY_KINDS, Kind
from specvm.pacemaker.job import Job
from specvm.pacemaker.request import Code, RefusalError, Request
from specvm.pacemaker.side import Side
from specvm.protection import role_changes
from specvm.protection.protect import protect
from specvm.protection.record import update_record
from specvm.protection.types import ProtectOptions

_log = logging.getLogger("specvm")

# A primary and its standby are as good as each other, and of equals the promoted one stays.
_FIT = "100"
_HAS_GUEST = "110"
_IN_DOUBT = "90"
# No constraint outweighs it.
_NEVER = "-INFINITY"

# Shares of an action's timeout, after which it waits no more for a sync, and for a shutdown.
_SYNC_SHARE = 0.4
_SHUTDOWN_SHARE = 0.8
_POLL_INTERVAL = 0.2
# A guest that is still booting misses its power button.
_PRESS_INTERVAL = 5.0


@dataclass(frozen=True)
class Marker:
    """`doubted` is a session; see side.py."""

    promoted: bool = False
    doubted: str | None = None
    objection: str | None = None


class Instance:
    def __init__(self, request: Request, connection: libvirt.virConnect) -> None:
        self._request = request
        self._connection = connection
        self._path = request.marker
        self._job = Job(request)
        self._marker: Marker | None = None
        with suppress(FileNotFoundError):
            self._marker = Marker(**json.loads(self._path.read_text()))
        self._look()

    def start(self) -> Code:
        if self._marker is None:
            self._assume(promoted=False)
        self._score()
        return Code.SUCCESS

    def monitor(self) -> Code:
        side = self._side
        if self._request.is_probe or self._marker is None:
            if self._marker is None and not side.is_active():
                return Code.NOT_RUNNING
            runs = side.ours.kind is Kind.GUEST and not side.is_paused()
            self._assume(promoted=runs or self._is_promoted)
        else:
            self._look_after()
        self._score()
        if not self._is_promoted:
            return Code.SUCCESS
        if self._side.ours.kind is not Kind.GUEST:
            raise RefusalError(Code.FAILED_PROMOTED, f"{self._name}: the guest is not on this node")
        return Code.PROMOTED

    def promote(self) -> Code:
        if self._marker is None:
            raise RefusalError(Code.FAILED, f"{self._name}: start the instance first")
        if objection := self._score():
            raise ReplicationError(f"{self._name} cannot run here: {objection}.")
        if self._side.ours.kind is Kind.STANDBY:
            self._side.take_over()
            _log.info("%s: took over", self._name)
        elif not self._side.is_active():
            # Paused, it is none of a supervisor's business.
            self._side.domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
        side = self._look()
        if side.ours.state in ("lost", "unconfirmed"):
            self._go_on_alone()
        if side.is_paused():
            side.domain.resume()
        if not self._is_promoted:
            self._assume(promoted=True)
        self._score()
        self._keep_protected()
        return Code.SUCCESS

    def demote(self) -> Code:
        """The cluster promotes the other node only afterwards, so the guest goes ahead of that."""
        if self._marker is None and not self._side.is_active():
            return Code.NOT_RUNNING
        side, request = self._side, self._request
        if side.ours.state == "protected" and request.promoting - {request.node}:
            try:
                with side.monitor() as ours:
                    done = role_changes.switchover(
                        ours, side.record, back=False, progress=None, for_good=False
                    )
                _log.info("%s: switched over to %s", self._name, done.primary)
            except Error as error:
                _log.warning("%s It is paused for a takeover instead.", error)
            self._look()
        if request.node in request.stopping:
            self._prepare_stop()
        if self._side.ours.kind is Kind.GUEST and not self._side.is_paused():
            self._side.domain.suspend()
        self._mark(promoted=False)
        self._score()
        return Code.SUCCESS

    def stop(self) -> Code:
        self._prepare_stop()
        self._job.cancel()
        self._side.destroy()
        set_score(self._request, None)
        self._path.unlink(missing_ok=True)
        return Code.SUCCESS

    def notify(self) -> Code:
        request = self._request
        stopping = request.stopping - {request.node}
        if self._marker is None:
            return Code.SUCCESS
        if request.notification == "post-start":
            self._keep_protected()
        elif request.notification == "post-stop" and stopping:
            self._part_from_standby()
            self._score()
        # A node that is yet to be fenced may fence us instead, and would need its standby.
        elif request.notification == "pre-stop" and self._standby_stops():
            self._part_from_standby()
        return Code.SUCCESS

    def protect(self) -> Code:
        """The job."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            if self._side.ours.session and not self._side.ours.waits:
                self._go_on_alone()
            with self._side.monitor() as ours:
                done = protect(ours, ProtectOptions(on_loss="wait", renew=False), None)
        except Error as error:
            self._job.note_failure()
            raise RefusalError(Code.FAILED, f"{error} The agent tries again.") from error
        except KeyboardInterrupt:
            return Code.FAILED
        _log.info("%s: protected again by %s", self._name, done.peer)
        return Code.SUCCESS

    @property
    def _name(self) -> str:
        return self._request.domain

    @property
    def _is_promoted(self) -> bool:
        return bool(self._marker and self._marker.promoted)

    @property
    def _is_doubted(self) -> bool:
        return not self._marker or self._marker.doubted == (self._side.ours.session or "")

    @property
    def _is_trusted(self) -> bool:
        return not self._is_doubted and (self._is_promoted or self._side.ours.kind is Kind.STANDBY)

    def _look(self) -> Side:
        self._side = Side(self._request, self._connection)
        return self._side

    def _mark(self, **changes: object) -> None:
        self._marker = replace(self._marker or Marker(), **changes)  # type: ignore[arg-type]
        self._path.parent.mkdir(exist_ok=True)
        draft = self._path.with_suffix(".new")
        draft.write_text(json.dumps(asdict(self._marker)))
        draft.replace(self._path)

    def _assume(self, *, promoted: bool) -> None:
        """A standby's doubt lasts until a later monitor: by then its primary can see it."""
        is_sure = promoted and self._side.is_confirmed()
        self._mark(promoted=promoted, doubted=None if is_sure else self._side.ours.session)

    def _score(self) -> str | None:
        """Returns the objection, if there is one."""
        objection = self._side.objection(trusted=self._is_trusted)
        kind, score = self._side.ours.kind, _FIT
        if objection:
            score = _NEVER
        elif kind is Kind.GUEST and not self._is_promoted:
            score = _HAS_GUEST
        elif kind is Kind.STANDBY and self._is_doubted:
            score = _IN_DOUBT
        set_score(self._request, score)
        if self._marker and objection != self._marker.objection:
            _log.info(
                "%s: %s",
                self._name,
                f"not to be promoted: {objection}" if objection else "may be promoted",
            )
            self._mark(objection=objection)
        return objection

    def _look_after(self) -> None:
        """What fails here is no failure of the instance, which would end the guest."""
        side = self._side
        try:
            if self._is_doubted and side.is_confirmed():
                self._mark(doubted=None)
            if side.ours.state == "lost" and self._is_promoted:
                self._go_on_alone()
            elif side.ours.kind in STANDBY_KINDS and not side.ours.is_linked:
                side.give_way()
            if not self._job.has_just_failed():
                self._keep_protected()
        except SupersededError as error:
            _log.warning("%s", error)
            side.destroy()
            self._look()
        except Error as error:
            _log.warning("%s", error)

    def _go_on_alone(self) -> None:
        self._side.go_on_alone(trusted=self._is_trusted)
        _log.warning("%s: goes on alone, unprotected", self._name)
        self._look()

    def _keep_protected(self) -> None:
        side = self._side
        if side.ours.kind is not Kind.GUEST or not side.record.peer or side.record.asynchronous:
            return
        # A supervisor would also start a standby where the cluster has stopped the instance.
        if side.record.renew:
            update_record(side.domain, renew=False)
        if not side.ours.waits and side.view.partner:
            self._job.start()

    def _standby_stops(self) -> bool:
        if not self._request.stopping - {self._request.node}:
            return False
        return any(e.is_online and e.node in self._request.stopping for e in self._side.view.others)

    def _part_from_standby(self) -> None:
        self._job.cancel()
        if self._look().ours.kind is Kind.GUEST and self._side.ours.session:
            self._go_on_alone()

    def _prepare_stop(self) -> None:
        """Shut the guest down, unless it can live on in its standby."""
        if self._side.ours.kind is not Kind.GUEST:
            return
        is_last = self._standby_stops()
        if not is_last and self._side.ours.state in ("off", "syncing"):
            self._keep_protected()
            while self._job.is_running() and self._request.has_time(_SYNC_SHARE):
                time.sleep(_POLL_INTERVAL)
        self._job.cancel()
        ours = self._look().ours
        lives_on = ours.state == "protected" and ours.waits and not is_last
        # One that is lost may have gone on there, and cannot power off here.
        if ours.kind is Kind.GUEST and ours.state != "lost" and not lives_on:
            self._shut_down()

    def _shut_down(self) -> None:
        side, next_press = self._side, 0.0
        while side.is_active() and self._request.has_time(_SHUTDOWN_SHARE):
            if time.monotonic() > next_press:
                next_press = time.monotonic() + _PRESS_INTERVAL
                with suppress(libvirt.libvirtError):  # it has just ended
                    if side.is_paused():
                        side.domain.resume()
                    side.domain.shutdown()
            time.sleep(_POLL_INTERVAL)
        if side.is_active():
            _log.warning("%s: the guest has not shut down in time, and is cut off", self._name)
            side.destroy()
        self._look()
