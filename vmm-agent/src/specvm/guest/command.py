# SPDX-License-Identifier: GPL-2.0-or-later
"""One command in the guest: at most once, and only inside the speculation that it is meant for.

A speculation can fail at any moment, so a look at the status cannot prove that the next
request arrives inside it. Hence three steps: make a folder in the guest, see that nothing
has rolled back, and start the command through a script that needs that folder.
A rollback after the first step takes the folder with it.

The folder's two files take the output, because the agent hands over what it captures
itself only at the end, and in one reply that libvirt may choke on. Input and words that are
too large for one request go there too.
"""

import base64
import json
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from specvm.errors import CommandError, GuestError
from specvm.guest import reseed
from specvm.guest.agent import PATIENCE, OversizeError, RefusedError
from specvm.guest.conversation import (
    LONGEST_PAUSE,
    Conversation,
    find_port,
    query_status,
    run_state,
)
from specvm.guest.obstacles import Obstacle, find_finding
from specvm.qemu.monitor import Monitor
from specvm.status import Status

Listener = Callable[[bytes], object]

MOST_INPUT = 1 << 20
MOST_CHARACTERS = 128 << 10
MOST_KEPT = 16 << 20
# A reply does not say which file its data is from. The agent echoes one of these first, so
# that verifiers can put the output and the error output together again, each by itself.
OUTPUT_MARKS = (0x73_7065_6376_6D01, 0x73_7065_6376_6D02)

# With its NUL: Linux's MAX_ARG_STRLEN.
_LONGEST_WORD = 128 << 10
# In base64, this still fits into one of libvirt's requests.
_MOST_SENT = 128 << 10
_CHUNK = 256 << 10
_SHORTEST_PAUSE = 0.002

_PLACES = ("/run", "/tmp")
# Exits with the number of the place that it chose.
_PREPARE = """
umask 077; name=$1; shift; place=100
for top; do
    if mkdir "$top/$name"; then
        cd "$top/$name" && echo >out && true >out && true >err && exit $place
        rm -r "$top/$name"
    fi
    place=$((place + 1))
done
exit 1
"""
_APPEND = 'cat >>"$1/$2" || { rm -r "$1"; exit 1; }'
_READ = 'tail -c "+$2" "$1" | head -c "$3"'
_HAS_ROOM = 'true >"$1" || exit 0; echo >"$1"; status=$?; rm "$1"; exit $status'

# How many rollbacks there had been when a connection last reseeded its guest.
_reseeded_after: WeakKeyDictionary[Monitor, int] = WeakKeyDictionary()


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
        self.size = 0
        self.truncated = False

    def add(self, data: bytes) -> None:
        room = MOST_KEPT - len(self.kept)
        self.kept += data[:room]
        self.size += len(data)
        self.truncated |= len(data) > room
        if data and self._listener:
            self._listener(data)


def check_command(command: Sequence[str], input: bytes | None) -> None:
    if isinstance(command, str | bytes) or not command or not command[0]:
        raise ValueError('a command is a list of words, such as ["sh", "-c", "ls /etc"]')
    for word in command:
        if not isinstance(word, str) or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in word):
            raise ValueError(f"the guest's agent takes only UTF-8 text without NUL, not {word!r}")
        if len(word.encode()) >= _LONGEST_WORD:
            raise ValueError("a word must be shorter than 128 KiB. Pass it as input")
    if sum(map(len, command)) > MOST_CHARACTERS:
        raise ValueError("a command can have 128 Ki characters at most. Pass the rest as input")
    if input is not None and not isinstance(input, bytes | bytearray):
        raise TypeError(f"a command's input is bytes, not {type(input).__name__}")
    if input and len(input) > MOST_INPUT:
        raise ValueError("a command's input can be 1 MiB at most")


def _new_name() -> str:
    return f"specvm-{secrets.token_hex(8)}"


def ping(monitor: Monitor) -> None:
    """Outside a speculation, the reply passes the gate as any other output does."""
    Conversation(monitor, find_port(monitor, query_status(monitor), speculating=True)).ping()


class Command(Conversation):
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
        self._started = self._is_verified = False
        self._before = before = query_status(monitor)
        if ended := set(inside) - {each.id for each in before.open}:
            raise self._error(f"speculation {min(ended)} has ended", "Give it a later deadline")
        super().__init__(monitor, find_port(monitor, before, speculating=bool(before.open)))

    def run(self, command: Sequence[str], input: bytes | None) -> Completed:
        with closing(self._open()) as self._agent:
            self._await_way()
            self._learn_requests()
            self._reseed()
            if folder := self._prepare():
                end = self._run_from(folder, command, input)
            else:
                end = self._run_plainly(command, input)
            signal = self._agent.member(end, "signal", int, 0)
            code = -signal or self._agent.member(end, "exitcode", int)
        for name, output in zip(("out", "err"), self._outputs, strict=True):
            output.add(self._decode(end, f"{name}-data"))
            output.truncated |= self._agent.member(end, f"{name}-truncated", bool, False)
        out, err = self._outputs
        return Completed(code, bytes(out.kept), bytes(err.kept), out.truncated or err.truncated)

    def _error(self, cause: str, fix: str) -> GuestError:
        when = " while the command ran" if self._started else ", so the command was not started"
        return super()._error(cause + when, fix)

    def _look(self) -> Status:
        """Raise unless all that the agent has said so far is still true."""
        now = super()._look()
        self._is_verified = now.verification is not None
        if now.rollback.count != self._before.rollback.count:
            if finding := find_finding(run_state(self._monitor), self._before, now):
                raise self._error(finding.cause, finding.fix)
            raise self._error("the VM rolled back", "If a deadline passed, give a later one")
        if "power-event" in now.waiting:
            raise self._error("the guest powered off or panicked", "See its console")
        return now

    def _watch(self) -> Obstacle | None:
        obstacle = super()._watch()
        if not self._port.is_open_in_guest():
            raise self._error("the guest's agent went away", "Do not stop it, reboot or power off")
        if self._cancel and self._cancel.is_set():
            raise self._error("the call was cancelled", "Fail the speculation to end it")
        if self._timeout is not None and time.monotonic() - self._began > self._timeout:
            raise self._error(f"{self._timeout:g} s passed", "Give it more time")
        return obstacle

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
                self._look()
                return state
            pause = _SHORTEST_PAUSE if busy else min(pause * 1.5, LONGEST_PAUSE)
            time.sleep(pause)
            self._await_way()

    def _help(self, words: Sequence[str], input: bytes | None = None) -> int | None:
        """The exit status of a helper of ours, or None if the guest cannot start it."""
        try:
            pid = self._spawn(words, input)
        except RefusedError:
            return None
        return self._agent.member(self._await_end(pid), "exitcode", int, 1)

    def _system(self) -> dict[str, object]:
        try:
            return dict(self._call("guest-get-osinfo", {}))
        except RefusedError:
            return {"machine": "x86_64"}

    def _reseed(self) -> None:
        """Also without a rollback in this QEMU: the guest may have come from another."""
        rollbacks = self._before.rollback.count
        if _reseeded_after.get(self._monitor) == rollbacks:
            return
        system = self._system()
        abi = system.get("id") != "mswindows" and reseed.ABIS.get(str(system.get("machine")))
        if abi:
            fresh = reseed.reseed(abi, _new_name(), self._help)
            fix = "Let its agent run a program from /dev, /run or /tmp that uses /dev/urandom"
        else:
            fresh = self._has_generation_id()
            fix = "Restart the VM with -device vmgenid, or after 'specvm enable'"
        if rollbacks and not fresh:
            raise self._error("the guest would repeat random numbers from before a rollback", fix)
        _reseeded_after[self._monitor] = rollbacks

    def _has_generation_id(self) -> bool:
        try:
            return bool(self._monitor.execute("query-vm-generation-id", None))
        except CommandError:
            return False

    def _learn_requests(self) -> None:
        known = self._agent.member(self._call("guest-info", {}), "supported_commands", list)
        self._usable = [
            each.get("name") for each in known if isinstance(each, dict) and each.get("enabled")
        ]
        if "guest-exec" not in self._usable:
            raise self._error(
                "the guest's agent refused guest-exec as disabled",
                "Thaw the guest if it is frozen, or see the agent's --block-rpcs and --allow-rpcs",
            )

    def _prepare(self) -> str | None:
        """The folder, or None in a guest without a shell or a place for it."""
        name = _new_name()
        place = (self._help(["/bin/sh", "-c", _PREPARE, "specvm", name, *_PLACES]) or 0) - 100
        return f"{_PLACES[place]}/{name}" if place in range(len(_PLACES)) else None

    def _upload(self, folder: str, name: str, data: bytes) -> None:
        for start in range(0, len(data) or 1, _MOST_SENT):
            piece = data[start : start + _MOST_SENT]
            if self._help(["/bin/sh", "-c", _APPEND, "specvm", folder, name], piece) != 0:
                raise self._error(f"the guest could not write {folder}/{name}", "Make room there")

    def _run_from(self, folder: str, command: Sequence[str], input: bytes | None) -> object:
        steps = []
        if len(json.dumps(list(command))) + len(input or b"") > _MOST_SENT:
            self._upload(folder, "in", input or b"")
            self._upload(folder, "words", f'set -- "$1" {shlex.join(command)}'.encode())
            steps += ['exec <"$1/in"', '. "$1/words"']
            command, input = (), None
        paths = (f"{folder}/out", f"{folder}/err")
        handles = self._open_all(paths)
        if handles:
            readers = [partial(self._read_handle, handle) for handle in handles]
        else:
            readers = [partial(self._read_path, path) for path in paths]
        steps.append('exec >"$1/out" 2>"$1/err" || exit')
        script = " && ".join(steps) + ('; rm -r "$1"' if handles else "") + '; shift; exec "$@"'

        self._await_way()
        self._started = True
        pid = self._spawn(["/bin/sh", "-c", script, "specvm", folder, *command], input)
        end = self._await_end(pid, lambda: sum(map(self._read_on, readers, self._outputs)) > 0)
        overflowed = self._has_filled(place := folder.rpartition("/")[0])
        self._close(handles)
        if not handles:
            self._help(["rm", "-r", folder])
        if overflowed:
            raise self._error(
                f"output filled the guest's {place}", "Send less, or send it to a file"
            )
        return end

    def _open_all(self, paths: Sequence[str]) -> list[int]:
        """Or none. The agent also refuses while its own /run is full."""
        handles: list[int] = []
        if all(f"guest-file-{verb}" in self._usable for verb in ("open", "read", "close")):
            with suppress(RefusedError):
                for path in paths:
                    handles.append(self._call("guest-file-open", {"path": path}, int))
                return handles
        self._close(handles)
        return []

    def _close(self, handles: list[int]) -> None:
        for handle in handles:
            with suppress(RefusedError):
                self._call("guest-file-close", {"handle": handle})

    def _has_filled(self, place: str) -> bool:
        """Then writes have failed, the command's and those of the guest's services."""
        if sum(output.size for output in self._outputs) < _CHUNK:
            return False
        return bool(self._help(["/bin/sh", "-c", _HAS_ROOM, "specvm", f"{place}/{_new_name()}"]))

    def _read_handle(self, handle: int, _: _Output) -> bytes:
        reply = self._call("guest-file-read", {"handle": handle, "count": _CHUNK})
        return self._decode(reply, "buf-b64")

    def _read_path(self, path: str, output: _Output) -> bytes:
        """Unlike a handle, this depends on files that the command may remove."""
        words = ["/bin/sh", "-c", _READ, "specvm", path, str(output.size + 1), str(_CHUNK)]
        with suppress(RefusedError):
            end = self._await_end(self._spawn(words, None, capture=True))
            if not self._decode(end, "err-data"):
                return self._decode(end, "out-data")
        output.truncated = True
        return b""

    def _read_on(self, read: Callable[[_Output], bytes], output: _Output) -> int:
        if self._is_verified:
            self._call("guest-sync", {"id": OUTPUT_MARKS[self._outputs.index(output)]}, int)
        total = 0
        while True:
            if data := read(output):
                self._look()
                output.add(data)
                total += len(data)
            if len(data) < _CHUNK:
                return total
            self._await_way()

    def _run_plainly(self, command: Sequence[str], input: bytes | None) -> object:
        """As on Windows. Without the folder, only time keeps the start before a deadline."""
        self._await_way()
        if any(each.time_left < PATIENCE for each in self._look().open):
            raise self._error("the deadline is too near", f"This guest needs {PATIENCE} s to spare")
        self._started = True
        try:
            pid = self._spawn(command, input, capture=True)
        except OversizeError:
            self._started = False
            raise self._error(
                "libvirt cannot send that much at once, and the guest has no shell to join pieces",
                "Keep the words and the input under 128 KiB",
            ) from None
        return self._await_end(pid)

    def _decode(self, reply: object, name: str) -> bytes:
        try:
            return base64.b64decode(self._agent.member(reply, name, str, ""), validate=True)
        except ValueError:
            raise self._agent.nonsense() from None
