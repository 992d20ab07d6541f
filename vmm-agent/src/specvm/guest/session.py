# SPDX-License-Identifier: GPL-2.0-or-later
"""Processes that the agent starts for one call of ours.

A speculation can fail at any moment, so a look at the status cannot prove that the next
request arrives inside it. Hence three steps: make a folder in the guest, see that nothing
has rolled back, and act through a script that needs that folder. A rollback after the first
step takes the folder with it.
"""

import base64
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple, TypeVar

from specvm.errors import GuestError
from specvm.guest.agent import LostError, RefusedError
from specvm.guest.conversation import DOUBT, Conversation, find_port
from specvm.guest.lookout import LONGEST_PAUSE, Guard
from specvm.guest.obstacles import Obstacle
from specvm.guest.port import WAY_BY_SSH
from specvm.guest.reseed import reseed
from specvm.guest.shell import new_name, sh

T = TypeVar("T")

SHORTEST_PAUSE = 0.002
LEAVE_REBOOT = "To span a reboot, leave it to --reboot"

# Seconds for each step of tidying up after an error.
_GRACE = 1

_PLACES = ("/run", "/tmp")
# Exits with the number of the place that it chose. Any user may reopen /dev/stdout.
_PREPARE = """
umask 0; name=$1; shift; place=100
for top; do
    if mkdir -m 700 "$top/$name"; then
        cd "$top/$name" && echo >out && true >out && true >err && true >in && exit $place
        rm -r "$top/$name"
    fi
    place=$((place + 1))
done
exit 1
"""
_APPEND = 'cat >>"$1/$2" || { rm -r "$1"; exit 1; }'


class Answer(NamedTuple):
    status: int
    out: bytes
    err: bytes


class Session(Conversation):
    def __init__(self, guard: Guard) -> None:
        port = find_port(guard.monitor, guard.before, speculating=bool(guard.before.open))
        super().__init__(guard, port)
        self._guard = guard

    @contextmanager
    def _connected(self) -> Iterator[None]:
        with closing(self._open()) as self._agent:
            self._await_way()
            known = self._agent.member(self._call("guest-info", {}), "supported_commands", list)
            self._usable = [
                each.get("name") for each in known if isinstance(each, dict) and each.get("enabled")
            ]
            if "guest-exec" not in self._usable:
                raise self._guard.error(
                    "the guest's agent refused guest-exec as disabled",
                    "Thaw the guest if it is frozen, or see the agent's --block-rpcs and "
                    f"--allow-rpcs. {WAY_BY_SSH}",
                )
            yield

    def _watch(self) -> Obstacle | None:
        obstacle = super()._watch()
        if not self._port.is_open_in_guest():
            raise self._guard.error("the guest's agent went away", "See whether it runs", LostError)
        return obstacle

    def _can_read_files(self) -> bool:
        return all(f"guest-file-{verb}" in self._usable for verb in ("open", "read", "close"))

    def _surviving(self, step: Callable[[], T]) -> T:
        """Take a step that may be repeated, again after each restart of the agent."""
        self._agent.doubt = self._agent.doubt or DOUBT
        with suppress(LostError):
            return step()
        while True:
            self._await_port()
            with suppress(LostError):
                self._await_answer()
                return step()

    def _await_port(self) -> None:
        since = time.monotonic()
        while True:
            self._guard.watch()
            if self._port.is_open_in_guest():
                return
            if not self._port.has_driver():
                self._guard.look()  # a rollback may reset it too
                raise self._guard.error("the guest rebooted", LEAVE_REBOOT)
            self._guard.require_patience(since, "the guest's agent")
            time.sleep(LONGEST_PAUSE)

    def _tidy(self, *steps: Callable[[], object]) -> None:
        """After an error, which is the one to tell of."""
        for step in steps:
            self._guard.limit(_GRACE)
            with suppress(GuestError):
                self._watch()
                step()

    def _spawn(self, words: Sequence[str], input: bytes | None, capture: bool = False) -> int:
        arguments: dict[str, object] = {"path": words[0], "arg": list(words[1:])}
        arguments["capture-output"] = capture
        if input:
            arguments["input-data"] = base64.b64encode(input).decode()
        return self._agent.member(self._call("guest-exec", arguments), "pid", int)

    def _end_of(self, pid: int) -> object | None:
        """None while it runs. The agent tells of an end only once."""
        state: object = self._call("guest-exec-status", {"pid": pid})
        return state if self._agent.member(state, "exited", bool) else None

    def _await_end(self, pid: int, poll: Callable[[], bool] = lambda: False) -> object:
        """`poll` tells whether it found anything."""
        pause = SHORTEST_PAUSE
        while (end := self._end_of(pid)) is None:
            pause = SHORTEST_PAUSE if poll() else min(pause * 1.5, LONGEST_PAUSE)
            time.sleep(pause)
            self._await_way()
        self._guard.look()
        return end

    def _help(self, words: Sequence[str], input: bytes | None = None) -> int | None:
        """The exit status of a helper of ours, or None if the guest cannot start it."""
        try:
            pid = self._spawn(words, input)
        except RefusedError:
            return None
        return self._agent.member(self._await_end(pid), "exitcode", int, 1)

    def _ask(self, words: Sequence[str], input: bytes | None = None) -> Answer:
        """Verifiers take the answer for a command's output, so ask nothing in the midst of one."""
        return self._answer(self._await_end(self._spawn(words, input, capture=True)))

    def _answer(self, end: object) -> Answer:
        status = self._agent.member(end, "exitcode", int, 1)
        return Answer(status, self._decode(end, "out-data"), self._decode(end, "err-data"))

    def _decode(self, reply: object, name: str) -> bytes:
        try:
            return base64.b64decode(self._agent.member(reply, name, str, ""), validate=True)
        except ValueError:
            raise self._agent.nonsense() from None

    def _system(self) -> dict[str, object]:
        try:
            return dict(self._call("guest-get-osinfo", {}))
        except RefusedError:
            return {"machine": "x86_64"}

    def _reseed(self) -> None:
        reseed(self._guard, self._system, self._help, "its agent")

    def _prepare(self) -> str | None:
        """The folder, or None in a guest without a shell or a place for it."""
        name = new_name()
        place = (self._help(sh(_PREPARE, name, *_PLACES)) or 0) - 100
        return f"{_PLACES[place]}/{name}" if place in range(len(_PLACES)) else None

    def _require_folder(self) -> str:
        if folder := self._prepare():
            return folder
        raise self._guard.error(
            "the guest has no /bin/sh, or no room in /run and /tmp", "This needs both, and Linux"
        )

    def _upload(self, folder: str, name: str, data: bytes) -> None:
        for start in range(0, len(data), self._agent.most_sent):
            piece = data[start : start + self._agent.most_sent]
            if self._help(sh(_APPEND, folder, name), piece) != 0:
                cause = f"the guest could not write {folder}/{name}"
                raise self._guard.error(cause, "Make room there")

    def _remove(self, folder: str) -> None:
        self._help(["rm", "-rf", folder])
