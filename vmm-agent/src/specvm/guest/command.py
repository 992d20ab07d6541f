# SPDX-License-Identifier: GPL-2.0-or-later
"""One command in the guest: at most once, and only inside the speculation that it is meant for.

It starts from a session's folder. Two files there take the output, because the agent hands
over what it captures itself only at the end, and in one reply that libvirt may choke on.
The input and the exit status go through files too, so that a new agent can carry on.
"""

import json
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from specvm.errors import GuestError, GuestTimeoutError
from specvm.guest.agent import PATIENCE, ForgottenError, OversizeError, RefusedError
from specvm.guest.lookout import RUNNING, CancelledError, Guard
from specvm.guest.session import LEAVE_REBOOT, Session
from specvm.guest.setting import Setting
from specvm.guest.shell import BOOT_ID, LEAVE_AGENT, check_text, sh

Listener = Callable[[bytes], object]

MOST_INPUT = 1 << 20
MOST_CHARACTERS = 128 << 10
MOST_KEPT = 16 << 20
# A reply does not say which file its data is from. The agent echoes one of these first, so
# that verifiers can put the output and the error output together again, each by itself.
OUTPUT_MARKS = (0x73_7065_6376_6D01, 0x73_7065_6376_6D02)

# With its NUL: Linux's MAX_ARG_STRLEN.
_LONGEST_WORD = 128 << 10
_CHUNK = 256 << 10
_FILES = ("out", "err")

# Ends as the command did, and leaves in "end" how to do that again. A shell tells signal N
# from the status 128 + N only by a remark on its error output; bash, only outside POSIX mode.
_RUN = f"""
exec <"$1/in" 3>"$1/out" 4>"$1/err" || exit
{LEAVE_AGENT}
[ ! -e "$1/words" ] || . "$1/words"
read -r boot <{BOOT_ID}
echo "$$ $boot" >"$1/pid"
[ -z "$BASH" ] || set +o posix
exec 2>"$1/remark"
(shift; exec >&3 2>&4 3>&- 4>&-; exec "$@")
code=$?
end="exit $code"
[ $code -le 128 ] || [ ! -s "$1/remark" ] || end="kill -$((code - 128)) \\$\\$"
echo "$end" >"$1/end"
ulimit -c 0; eval "$end"; exit $code
"""
_HAS_STARTED = f"""
[ -s "$1/pid" ] || sleep 1
read -r pid boot <"$1/pid" || exit
read -r now <{BOOT_ID}
[ "$boot" = "$now" ]
"""
# Stands in for _RUN as the child of a new agent.
_FOLLOW = f"""
{LEAVE_AGENT}
read -r pid boot <"$1/pid"
while [ ! -s "$1/end" ] && kill -0 "$pid"; do sleep 0.1 || sleep 1; done
ulimit -c 0
[ ! -s "$1/end" ] || . "$1/end"
kill -9 $$
"""
_READ = 'tail -c "+$2" "$1" | head -c "$3"'
_HAS_ROOM = 'true >"$1" || exit 0; echo >"$1"; status=$?; rm "$1"; exit $status'


@dataclass(frozen=True)
class Completed:
    """A command that has ended. Signal N gives the `returncode` -N, as in `subprocess`.

    SIGINT and SIGPIPE give 128 + N, as does any signal under ssh or su. Each output keeps its
    first 16 MiB; `truncated` tells whether there was more.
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


class Outputs:
    """Both of a command's. A GuestError that leaves the block takes them along."""

    def __init__(self, on_stdout: Listener | None, on_stderr: Listener | None) -> None:
        self.out, self.err = _Output(on_stdout), _Output(on_stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, GuestError):
            error.stdout, error.stderr = bytes(self.out.kept), bytes(self.err.kept)

    def completed(self, returncode: int) -> Completed:
        truncated = self.out.truncated or self.err.truncated
        return Completed(returncode, bytes(self.out.kept), bytes(self.err.kept), truncated)


def check_command(command: Sequence[str], input: bytes | None, setting: Setting) -> None:
    if isinstance(command, str | bytes) or not command or not command[0]:
        raise ValueError('a command is a list of words, such as ["sh", "-c", "ls /etc"]')
    words = setting.apply(command)
    if any(len(check_text(word).encode()) >= _LONGEST_WORD for word in words):
        raise ValueError("a word or the variables must be shorter than 128 KiB. Pass it as input")
    if sum(map(len, words)) > MOST_CHARACTERS:
        raise ValueError("a command can have 128 Ki characters at most. Pass the rest as input")
    if input is not None and not isinstance(input, bytes | bytearray):
        raise TypeError(f"a command's input is bytes, not {type(input).__name__}")
    if input and len(input) > MOST_INPUT:
        raise ValueError("a command's input can be 1 MiB at most")


class Command(Session):
    def __init__(self, guard: Guard, outputs: Outputs) -> None:
        super().__init__(guard)
        self._outputs = outputs
        self._both = (outputs.out, outputs.err)
        self._handles: list[int] = []
        self._was_sent = False

    def run(self, command: Sequence[str], input: bytes | None, setting: Setting) -> Completed:
        with self._connected():
            self._reseed()
            setting.check(self._guard, self._help)
            if folder := self._prepare():
                self._folder = folder
                end = self._run_from_folder(setting.apply(command), input)
            else:
                end = self._run_plainly(setting.apply(command), input)
            signal = self._agent.member(end, "signal", int, 0)
            code = -signal or self._agent.member(end, "exitcode", int)
        for name, output in zip(_FILES, self._both, strict=True):
            output.add(self._decode(end, f"{name}-data"))
            output.truncated |= self._agent.member(end, f"{name}-truncated", bool, False)
        return self._outputs.completed(code)

    def _run_from_folder(self, command: Sequence[str], input: bytes | None) -> object:
        try:
            self._upload(self._folder, "in", input or b"")
            if len(json.dumps(command)) > self._agent.most_sent:
                self._upload(self._folder, "words", f'set -- "$1" {shlex.join(command)}'.encode())
                command = ()
            self._open_outputs()
            self._await_way()
            end = self._surviving(lambda: self._follow(command))
            overflowed = self._surviving(self._has_filled)
            self._surviving(self._clear_away)
        except (GuestTimeoutError, CancelledError):
            self._tidy(self._open_outputs, self._read_rest, self._clear_away)
            raise
        if overflowed:
            cause = f"output filled the guest's {self._folder.rpartition('/')[0]}"
            raise self._guard.error(cause, "Send less, or send it to a file")
        return end

    def _follow(self, command: Sequence[str]) -> object:
        """Only the first call starts the command, even if that got no reply."""
        if not self._was_sent:
            self._was_sent, self._guard.when = True, RUNNING
            pid = self._spawn(sh(_RUN, self._folder, *command), None)
        elif self._help(sh(_HAS_STARTED, self._folder)) == 0:
            self._open_outputs()
            pid = self._spawn(sh(_FOLLOW, self._folder), None)
        else:
            raise self._guard.error("the guest rebooted or lost track of it", LEAVE_REBOOT)
        end = self._await_end(pid, lambda: self._read_on() > 0)
        self._read_rest()
        return end

    def _open_outputs(self) -> None:
        """Where we left off, or not at all. The agent also refuses while its own /run is full."""
        self._close_outputs()
        if self._can_read_files():
            with suppress(RefusedError):
                for name, output in zip(_FILES, self._both, strict=True):
                    handle = self._call("guest-file-open", {"path": f"{self._folder}/{name}"}, int)
                    self._handles.append(handle)
                    if output.size:
                        place = {"handle": handle, "offset": output.size, "whence": 0}
                        self._call("guest-file-seek", place)
                return
        self._close_outputs()

    def _close_outputs(self) -> None:
        while self._handles:
            with suppress(RefusedError):
                self._call("guest-file-close", {"handle": self._handles.pop()})

    def _clear_away(self) -> None:
        self._close_outputs()
        self._remove(self._folder)

    def _has_filled(self) -> bool:
        """Then writes have failed, the command's and those of the guest's services."""
        if sum(output.size for output in self._both) < _CHUNK:
            return False
        return bool(self._help(sh(_HAS_ROOM, f"{self._folder}-room")))

    def _read_on(self) -> int:
        """Take a piece of each output, and return the size of the larger."""
        sizes = []
        for index, output in enumerate(self._both):
            if self._guard.latest.verification:
                self._call("guest-sync", {"id": OUTPUT_MARKS[index]}, int)
            if data := self._read_handle(index) if self._handles else self._read_path(index):
                self._guard.look()
                output.add(data)
            sizes.append(len(data))
        return max(sizes)

    def _read_rest(self) -> None:
        while self._read_on() >= _CHUNK:
            self._await_way()

    def _read_handle(self, index: int) -> bytes:
        reply = self._call("guest-file-read", {"handle": self._handles[index], "count": _CHUNK})
        return self._decode(reply, "buf-b64")

    def _read_path(self, index: int) -> bytes:
        """Unlike a handle, this depends on files that the command may remove."""
        output = self._both[index]
        words = sh(_READ, f"{self._folder}/{_FILES[index]}", str(output.size + 1), str(_CHUNK))
        try:
            answer = self._ask(words)
        except ForgottenError:
            raise
        except RefusedError:
            answer = None
        if answer and not answer.err:
            return answer.out
        output.truncated = True
        return b""

    def _run_plainly(self, command: Sequence[str], input: bytes | None) -> object:
        """As on Windows. Without the folder, only time keeps the start before a deadline."""
        guard = self._guard
        self._await_way()
        if any(each.time_left < PATIENCE for each in guard.look().open):
            raise guard.error("the deadline is too near", f"This guest needs {PATIENCE} s to spare")
        not_started, guard.when = guard.when, RUNNING
        try:
            pid = self._spawn(command, input, capture=True)
        except OversizeError:
            guard.when = not_started
            raise guard.error(
                "libvirt cannot send that much at once, and the guest has no shell to join pieces",
                "Keep the words and the input under 128 KiB",
            ) from None
        return self._await_end(pid)
