# SPDX-License-Identifier: GPL-2.0-or-later
"""One command in the guest: at most once, and only inside the speculation that it is meant for.

A speculation can fail at any moment, so a look at the status cannot prove that the next
request arrives inside it. Hence three steps: make a folder in the guest, see that nothing
has rolled back, and start the command through a script that needs that folder and removes
it. A rollback after the first step takes the folder with it.

The folder's two files take the output, because the agent hands over what it captures
itself only at the end.
"""

import base64
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from specvm.errors import GuestError
from specvm.guest.agent import PATIENCE, Agent, LibvirtAgent, RefusedError, SocketAgent
from specvm.guest.port import Port
from specvm.monitor import Monitor
from specvm.status import Status, parse_status

Listener = Callable[[bytes], object]

# What fits into one of libvirt's messages, with room to spare.
MOST_INPUT = 1 << 20
MOST_KEPT = 16 << 20

_CHUNK = 256 << 10
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25

_PLACES = ("/run", "/tmp")
# Exits with the number of the place that it chose.
_PREPARE = """
umask 077; name=$1; shift; place=100
for top; do
    mkdir "$top/$name" && cd "$top/$name" && : >out && : >err && exit $place
    place=$((place + 1))
done
exit 1
"""
_START = 'exec >"$1/out" 2>"$1/err" || exit; rm -r "$1"; shift; exec "$@"'


@dataclass(frozen=True)
class Completed:
    """A command that has ended. Signal N gives the `returncode` -N, as in `subprocess`.

    Each output keeps its first 16 MiB; `truncated` tells whether there was more.
    """

    returncode: int
    stdout: bytes
    stderr: bytes
    truncated: bool


class _Output:
    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self.kept = bytearray()
        self.truncated = False

    def add(self, data: bytes) -> None:
        room = MOST_KEPT - len(self.kept)
        self.kept += data[:room]
        self.truncated |= len(data) > room
        if data and self._listener:
            self._listener(data)


def check_command(command: Sequence[str], input: bytes | None) -> None:
    if isinstance(command, str | bytes) or not command or not command[0]:
        raise ValueError('a command is a list of words, such as ["sh", "-c", "ls /etc"]')
    for word in command:
        if not isinstance(word, str) or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in word):
            raise ValueError(f"the guest's agent takes only UTF-8 text without NUL, not {word!r}")
    if sum(map(len, command)) > MOST_INPUT // 8:
        raise ValueError("a command can have 128 Ki characters at most. Pass the rest as input")
    if input and len(input) > MOST_INPUT:
        raise ValueError("a command's input can be 1 MiB at most")


def _find_port(monitor: Monitor, *, speculating: bool) -> Port:
    """The agent's port, if a command can use it now."""
    port = Port(monitor)
    channels = _status(monitor).channels
    allowed = {channel.name for channel in channels if channel.allow or channel.action == "allow"}
    state = monitor.execute("query-status", None)["status"]
    if speculating and port.chardev not in allowed:
        problem = (
            "the guest agent's channel is gated, so a rollback would repeat a command. Restart "
            f"the VM with allow={port.chardev} in its speculation object, or after 'specvm enable'."
        )
    elif state != "running":
        problem = f"the guest cannot run a command in state '{state}'. Resume it."
    elif not port.is_open_in_guest():
        problem = "qemu-guest-agent does not run in the guest. Install it there, and start it."
    else:
        return port
    raise GuestError(f"{monitor.name}: {problem}")


def _status(monitor: Monitor) -> Status:
    return parse_status(monitor.execute("query-speculation", None))


def ping(monitor: Monitor) -> None:
    """Outside a speculation, the reply passes the gate as any other output does."""
    port = _find_port(monitor, speculating=True)
    with closing(_open_agent(monitor, port, lambda: None)) as agent:
        agent.call("guest-ping", {}, dict)


def _open_agent(monitor: Monitor, port: Port, watch: Callable[[], None]) -> Agent:
    if (domain := getattr(monitor, "domain", None)) is not None:
        return LibvirtAgent(monitor.name, watch, domain)
    return SocketAgent(monitor.name, watch, port.connect())


class Command:
    """`inside` names the speculations that must be open for it."""

    def __init__(
        self,
        monitor: Monitor,
        inside: Collection[int],
        timeout: float | None,
        cancel: threading.Event | None,
        on_stdout: Listener | None,
        on_stderr: Listener | None,
    ) -> None:
        self._monitor = monitor
        self._timeout = timeout
        self._cancel = cancel
        self._outputs = (_Output(on_stdout), _Output(on_stderr))
        self._began = time.monotonic()
        self._started = False
        self._before = _status(monitor)
        if ended := set(inside) - {each.id for each in self._before.open}:
            raise self._error(f"speculation {min(ended)} has ended", "Give it a later deadline")
        self._port = _find_port(monitor, speculating=bool(self._before.open))

    def run(self, command: Sequence[str], input: bytes | None) -> Completed:
        with closing(_open_agent(self._monitor, self._port, self._watch)) as self._agent:
            if folder := self._prepare():
                end = self._run_with_files(folder, command, input)
            else:
                end = self._run_plainly(command, input)
            signal = self._agent.member(end, "signal", int, 0)
            code = -signal or self._agent.member(end, "exitcode", int)
        out, err = self._outputs
        return Completed(code, bytes(out.kept), bytes(err.kept), out.truncated or err.truncated)

    def _error(self, cause: str, fix: str) -> GuestError:
        when = " while the command ran" if self._started else ", so the command was not started"
        return GuestError(f"{self._monitor.name}: {cause}{when}. {fix}.")

    def _check_history(self) -> Status:
        """Raise unless all that the agent has said so far is still true."""
        now = _status(self._monitor)
        if now.rollback.count != self._before.rollback.count:
            raise self._error("the VM rolled back", "If a deadline passed, give a later one")
        return now

    def _watch(self) -> None:
        if "power-event" in self._check_history().waiting:
            raise self._error("the guest powered off or panicked", "See its console")
        if not self._port.is_open_in_guest():
            raise self._error("the guest's agent went away", "Do not stop it, reboot or power off")
        if self._cancel and self._cancel.is_set():
            raise self._error("the call was cancelled", "Fail the speculation to end it")
        if self._timeout is not None and time.monotonic() - self._began > self._timeout:
            raise self._error(f"{self._timeout:g} s passed", "Give it more time")

    def _call(self, command: str, arguments: dict[str, object], kind: type[Any] = dict) -> Any:
        try:
            return self._agent.call(command, arguments, kind)
        except RefusedError:
            # After a rollback, the agent knows neither our files nor our process.
            self._check_history()
            raise

    def _spawn(self, words: Sequence[str], input: bytes | None, capture: bool = False) -> int:
        arguments: dict[str, object] = {"path": words[0], "arg": list(words[1:])}
        arguments["capture-output"] = capture
        if input:
            arguments["input-data"] = base64.b64encode(input).decode()
        return self._agent.member(self._call("guest-exec", arguments), "pid", int)

    def _await_end(self, pid: int, poll: Callable[[], bool] = lambda: False) -> object:
        """`poll` runs once more after the end, and tells whether it found anything."""
        pause = _SHORTEST_PAUSE
        while True:
            state = self._call("guest-exec-status", {"pid": pid})
            busy = poll()
            if self._agent.member(state, "exited", bool):
                self._check_history()
                return state
            self._watch()
            pause = _SHORTEST_PAUSE if busy else min(pause * 1.5, _LONGEST_PAUSE)
            time.sleep(pause)

    def _prepare(self) -> str | None:
        """The folder, or None in a guest without a shell, a place for it or the agent's files."""
        name = f"specvm-{secrets.token_hex(8)}"
        known = self._agent.member(self._call("guest-info", {}), "supported_commands", list)
        usable = [
            each.get("name") for each in known if isinstance(each, dict) and each.get("enabled")
        ]
        if not all(f"guest-file-{verb}" in usable for verb in ("open", "read", "close")):
            return None
        try:
            pid = self._spawn(["/bin/sh", "-c", _PREPARE, "specvm", name, *_PLACES], None)
        except RefusedError:
            return None
        place = self._agent.member(self._await_end(pid), "exitcode", int, 1) - 100
        return f"{_PLACES[place]}/{name}" if place in range(len(_PLACES)) else None

    def _run_with_files(self, folder: str, command: Sequence[str], input: bytes | None) -> object:
        paths = (f"{folder}/out", f"{folder}/err")
        handles = [self._call("guest-file-open", {"path": path}, int) for path in paths]

        def poll() -> bool:
            return sum(map(self._read_on, handles, self._outputs)) > 0

        self._watch()
        self._started = True
        pid = self._spawn(["/bin/sh", "-c", _START, "specvm", folder, *command], input)
        end = self._await_end(pid, poll)
        for handle in handles:
            with suppress(RefusedError):
                self._call("guest-file-close", {"handle": handle})
        return end

    def _read_on(self, handle: int, output: _Output) -> int:
        total = 0
        while True:
            reply = self._call("guest-file-read", {"handle": handle, "count": _CHUNK})
            if data := self._decode(reply, "buf-b64"):
                self._check_history()
                output.add(data)
                total += len(data)
            if len(data) < _CHUNK:
                return total
            self._watch()

    def _run_plainly(self, command: Sequence[str], input: bytes | None) -> object:
        """As on Windows. Without the folder, only time keeps the start before a deadline."""
        if any(each.time_left < PATIENCE for each in self._check_history().open):
            raise self._error("the deadline is too near", f"This guest needs {PATIENCE} s to spare")
        self._watch()
        self._started = True
        end = self._await_end(self._spawn(command, input, capture=True))
        for name, output in zip(("out", "err"), self._outputs, strict=True):
            output.add(self._decode(end, f"{name}-data"))
            output.truncated |= self._agent.member(end, f"{name}-truncated", bool, False)
        return end

    def _decode(self, reply: object, name: str) -> bytes:
        try:
            return base64.b64decode(self._agent.member(reply, name, str, ""), validate=True)
        except ValueError:
            raise self._agent.nonsense() from None
