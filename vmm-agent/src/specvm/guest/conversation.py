# SPDX-License-Identifier: GPL-2.0-or-later
"""Requests to the guest's agent, with an eye on the VM that has to answer them."""

import time
from contextlib import closing, suppress
from typing import Any

from specvm.errors import GuestError
from specvm.guest.agent import (
    Agent,
    LibvirtAgent,
    LostError,
    RefusedError,
    SilentError,
    SocketAgent,
)
from specvm.guest.lookout import LONGEST_PAUSE, Lookout, query_status, run_state
from specvm.guest.obstacles import Obstacle, why_not_running
from specvm.guest.port import WAY_BY_SSH, Port
from specvm.qemu.monitor import Monitor
from specvm.status import Status

# Seconds after which a request that can be done without counts as lost.
DOUBT = 4


def find_port(monitor: Monitor, status: Status, *, speculating: bool) -> Port:
    """The agent's port, if a command can use it now."""
    if problem := why_not_running(status, run_state(monitor)):
        raise GuestError(f"{monitor.name}: {problem}")
    port = Port(monitor)
    allowed = {each.name for each in status.channels if each.allow or each.action == "allow"}
    if speculating and port.chardev not in allowed:
        problem = (
            "the guest agent's channel is gated, so a rollback would repeat a command. Restart "
            f"the VM with allow={port.chardev} in its speculation object, or after 'specvm enable'."
        )
    elif not port.is_open_in_guest():
        problem = (
            "qemu-guest-agent does not run in the guest. Install it there, and start it. "
            f"{WAY_BY_SSH}."
        )
    else:
        return port
    raise GuestError(f"{monitor.name}: {problem}")


def ping(monitor: Monitor) -> None:
    """Outside a speculation, the reply passes the gate as any other output does."""
    port = find_port(monitor, query_status(monitor), speculating=True)
    Conversation(Lookout(monitor), port).ping()


class Conversation:
    """Requests to the agent, which end early if the VM cannot answer them."""

    def __init__(self, lookout: Lookout, port: Port) -> None:
        self._lookout = lookout
        self._port = port
        lookout.channel = port.chardev

    def ping(self) -> None:
        with closing(self._open()) as self._agent:
            self._agent.doubt = DOUBT
            self._await_answer()

    def _open(self) -> Agent:
        monitor = self._lookout.monitor
        if (domain := getattr(monitor, "domain", None)) is not None:
            return LibvirtAgent(monitor.name, self._watch, domain)
        return SocketAgent(monitor.name, self._watch, self._port.connect())

    def _watch(self) -> Obstacle | None:
        return self._lookout.watch()

    def _await_way(self) -> None:
        """A request that a rollback swallows would keep libvirt's line to the agent busy."""
        while (obstacle := self._watch()) and obstacle.lasting:
            time.sleep(LONGEST_PAUSE)

    def _await_answer(self) -> None:
        """libvirt hears late of an agent's restart, and only at the commit of a speculation's."""
        since = time.monotonic()
        while True:
            with suppress(LostError):
                self._call("guest-ping", {})
                return
            self._watch()
            try:
                self._agent.require_patience(since)
            except SilentError:
                self._lookout.explain_silence()
                raise
            time.sleep(LONGEST_PAUSE)

    def _call(self, command: str, arguments: dict[str, object], kind: type[Any] = dict) -> Any:
        try:
            return self._agent.call(command, arguments, kind)
        except RefusedError:
            # After a rollback, the agent knows neither our files nor our process.
            self._lookout.look()
            raise
        except SilentError:
            self._lookout.explain_silence()
            raise
