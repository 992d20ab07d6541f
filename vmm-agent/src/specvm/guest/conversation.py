# SPDX-License-Identifier: GPL-2.0-or-later
"""Requests to the guest's agent, with an eye on the VM that has to answer them."""

import time
from contextlib import closing
from typing import Any

from specvm.errors import GuestError
from specvm.guest.agent import Agent, LibvirtAgent, RefusedError, SilentError, SocketAgent
from specvm.guest.obstacles import Obstacle, Progress, find_obstacle, way_to_run, why_not_running
from specvm.guest.port import Port
from specvm.qemu.monitor import Monitor
from specvm.status import Status, parse_status

# Seconds between two looks at the VM.
LONGEST_PAUSE = 0.25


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
        problem = "qemu-guest-agent does not run in the guest. Install it there, and start it."
    else:
        return port
    raise GuestError(f"{monitor.name}: {problem}")


def run_state(monitor: Monitor) -> str:
    return str(monitor.execute("query-status", None)["status"])


def query_status(monitor: Monitor) -> Status:
    return parse_status(monitor.execute("query-speculation", None))


class Conversation:
    """Requests to the agent, which end early if the VM cannot answer them."""

    def __init__(self, monitor: Monitor, port: Port) -> None:
        self._monitor = monitor
        self._port = port
        self._progress = Progress()

    def ping(self) -> None:
        with closing(self._open()) as self._agent:
            self._call("guest-ping", {})

    def _open(self) -> Agent:
        if (domain := getattr(self._monitor, "domain", None)) is not None:
            return LibvirtAgent(self._monitor.name, self._watch, domain)
        return SocketAgent(self._monitor.name, self._watch, self._port.connect())

    def _error(self, cause: str, fix: str) -> GuestError:
        return GuestError(f"{self._monitor.name}: {cause}. {fix}.")

    def _look(self) -> Status:
        return query_status(self._monitor)

    def _watch(self) -> Obstacle | None:
        now = self._look()
        obstacle = find_obstacle(self._monitor, now, self._port.chardev)
        if self._progress.has_stopped(now, obstacle) and obstacle:
            raise self._error(obstacle.cause, obstacle.fix)
        return obstacle

    def _await_way(self) -> None:
        """A request that a rollback swallows would keep libvirt's line to the agent busy."""
        while (obstacle := self._watch()) and obstacle.lasting:
            time.sleep(LONGEST_PAUSE)

    def _call(self, command: str, arguments: dict[str, object], kind: type[Any] = dict) -> Any:
        try:
            return self._agent.call(command, arguments, kind)
        except RefusedError:
            # After a rollback, the agent knows neither our files nor our process.
            self._look()
            raise
        except SilentError:
            if obstacle := self._watch():
                raise self._error(obstacle.cause, obstacle.fix) from None
            if (state := run_state(self._monitor)) != "running":
                raise self._error(f"the VM stopped in state '{state}'", way_to_run(state)) from None
            raise
