# SPDX-License-Identifier: GPL-2.0-or-later
"""One connection of the system's ssh client, and the sessions that share it."""

import os
import re
import select
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from specvm.errors import GuestError
from specvm.guest.agent import PATIENCE
from specvm.guest.command import Listener
from specvm.guest.lookout import LONGEST_PAUSE

FAILED = 255

Watch = Callable[[], object]

# The login shell may be of any kind, so it gets none of the user's text. That follows as a line
# of input, once we know that the session has begun inside the speculation.
_AWAIT_ORDER = """/bin/sh -c 'echo specvm-ready $SSH_CONNECTION; IFS= read -r l && eval "$l"'"""
_READY = re.compile(rb"specvm-ready([^\n]*)\n")
_MOST_CHATTER = 64 << 10
_CONNECT_TIMEOUT = 10
# The first value of an option counts, so these outrank the user's.
_MASTER_OPTIONS = (
    "ControlMaster=yes",
    "ControlPersist=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    # These also draw a reset from a guest that has rebooted.
    "ServerAliveInterval=1",
    f"ServerAliveCountMax={PATIENCE}",
)


class BrokenError(GuestError):
    """The connection has ended, or was never made. The message is ssh's last word."""


def destination(address: str) -> list[str]:
    """ssh's arguments for [USER@]HOST[:PORT]."""
    host = r"\[([\w:.%]+)\]|(\w[\w.-]*)"
    found = re.fullmatch(rf"(?:ssh://)?(?:(\S+)@)?(?:{host})(?::(\d{{1,5}}))?", address.strip())
    if not found or not 0 < int(found[4] or 22) < 1 << 16:
        raise ValueError(
            f"{address!r} is no address for ssh. Write [USER@]HOST[:PORT], with IPv6 in [ ]"
        )
    user = ["-l", found[1]] if found[1] else []
    port = ["-p", found[4]] if found[4] else []
    return [*user, *port, "--", found[2] or found[3]]


class _Client:
    """A process of ssh whose session awaits its order."""

    def __init__(self, arguments: Sequence[str]) -> None:
        words, pipe = ["ssh", "-T", *arguments, _AWAIT_ORDER], subprocess.PIPE
        try:
            self._process = process = subprocess.Popen(words, 0, None, pipe, pipe, pipe)
        except FileNotFoundError:
            raise BrokenError("there is no 'ssh' here; install OpenSSH's client") from None
        assert process.stdin and process.stdout and process.stderr
        self._input, self._outputs = process.stdin, (process.stdout, process.stderr)
        self._open = list(self._outputs)
        self._unsent = memoryview(b"")
        os.set_blocking(self._input.fileno(), False)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def await_ready(self, watch: Watch) -> list[str]:
        """The words of SSH_CONNECTION. What the login prints before them is dropped."""
        out, err = bytearray(), bytearray()
        while not (ready := _READY.search(out)):
            if not self._open:
                lines = (out.strip() or err).decode(errors="replace").strip().splitlines()
                raise BrokenError(lines[-1].rstrip(".") if lines else "the connection ended")
            del out[:-_MOST_CHATTER], err[:-_MOST_CHATTER]
            self._step(watch, out.extend, err.extend)
        return ready[1].decode(errors="replace").split()

    def order(self, data: bytes, watch: Watch, on_stdout: Listener, on_stderr: Listener) -> int:
        self._unsent = memoryview(data)
        while self._open:
            self._step(watch, on_stdout, on_stderr)
        return self._process.wait()

    def _step(self, watch: Watch, *listeners: Listener) -> None:
        sending = [self._input] if self._unsent else []
        readable, writable, _ = select.select(self._open, sending, [], LONGEST_PAUSE)
        pieces = {each: os.read(each.fileno(), 1 << 20) for each in readable}
        watch()
        for output, data in pieces.items():
            if data:
                listeners[self._outputs.index(output)](data)
            else:
                self._open.remove(output)
        if writable:
            try:
                self._unsent = self._unsent[os.write(self._input.fileno(), self._unsent) :]
            except BrokenPipeError:
                self._unsent = memoryview(b"")
            if not self._unsent:
                self._input.close()


class Connection:
    """`ends` has the words of SSH_CONNECTION: the flow as the guest sees it."""

    def __init__(self, target: Sequence[str], options: Sequence[str], watch: Watch) -> None:
        with ExitStack() as stack:
            # Not in TMPDIR, which may be too long for a socket.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="specvm-", dir="/tmp"))
            socket = ["-S", f"{folder}/ssh"]
            settings = (*_MASTER_OPTIONS, *options, f"ConnectTimeout={_CONNECT_TIMEOUT}")
            # Its session gets no order, and so ends when this process does.
            master = _Client([*socket, *(f"-o{each}" for each in settings), *target])
            self.ends = stack.enter_context(closing(master)).await_ready(watch)
            self.close = stack.pop_all().close
        # Without the master, ssh would make a connection of its own.
        self._shared = [*socket, "-F", os.devnull, "-oProxyCommand=false", "-q", "guest"]

    def run(
        self,
        words: Sequence[str],
        input: bytes | None,
        watch: Watch,
        on_stdout: Listener,
        on_stderr: Listener,
        on_start: Watch = lambda: None,
    ) -> int:
        """`watch` can prevent the start. The status FAILED may be ssh's own."""
        quoted = shlex.join(words).replace("\n", "'\"$n\"'")
        # IFS ends in a newline. The shell stays, because ssh does not tell which signal came.
        order = f"n=${{IFS#??}}; exec 3>&2 2>/dev/null; (exec 2>&3 3>&-; exec {quoted}); exit $?\n"
        with closing(_Client(self._shared)) as client:
            client.await_ready(watch)
            on_start()
            return client.order(order.encode() + (input or b""), watch, on_stdout, on_stderr)

    def attach(self, path: str, watch: Watch) -> int:
        """Run the guest's script at `path` on a terminal that is joined to ours."""
        with subprocess.Popen(["ssh", "-tt", "-enone", *self._shared, "/bin/sh", path]) as process:
            try:
                while True:
                    try:
                        return process.wait(LONGEST_PAUSE)
                    except subprocess.TimeoutExpired:
                        watch()
            finally:
                process.kill()
