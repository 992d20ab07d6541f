# SPDX-License-Identifier: GPL-2.0-or-later
"""A pseudo-terminal in the guest, joined to our own terminal through the agent."""

import os
import select
import sys
import termios
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from specvm.guest import program
from specvm.guest.command import check_command
from specvm.guest.lookout import RUNNING, Guard
from specvm.guest.pipe import Pipe
from specvm.guest.session import SHORTEST_PAUSE
from specvm.guest.setting import Setting
from specvm.guest.shell import complaint, sh

_TIOCSPTLCK = 0x40045431
_MOST_KEYS = 4096
# Seconds until output that no key has caused is seen.
_LONGEST_PAUSE = 0.1

# $1 is empty unless the caller has chosen a folder.
_LOGIN = """
name=$(id -un 2>/dev/null)
entry=$(getent passwd "$name" 2>/dev/null || grep "^$name:" /etc/passwd 2>/dev/null)
shell=${entry##*:} entry=${entry%:*}
case $shell in "" | */nologin | */false) shell=/bin/sh ;; esac
export SHELL="$shell"
[ -z "$entry" ] || export HOME="${entry##*:}" USER="$name" LOGNAME="$name"
[ -n "$1" ] || cd 2>/dev/null
exec "$shell" -l
"""
# Its input is a program that unlocks descriptor 3. Only a failure to set up has error output.
_OPEN = f"""
folder=$1 rows=$2 columns=$3 owner=$4; shift 4
exec 3<>/dev/ptmx || exit
for place in {" ".join(f"{place}/" for place in program.PLACES)}; do
    unlock=$place${{folder##*/}}-pty
    (umask 077; cat "$folder/in" >"$unlock") && chmod 700 "$unlock" && "$unlock"
    status=$?
    rm -f "$unlock"
    [ $status != 0 ] || break
done 2>/dev/null
while read -r key value; do
    [ "$key" != tty-index: ] || tty=/dev/pts/$value
done </proc/$$/fdinfo/3
exec 4<>"$tty" && stty rows "$rows" cols "$columns" <&4 && ln -s "$tty" "$folder/tty" || exit
exec 2>/dev/null
[ -z "$owner" ] || chown -- "$owner" "$tty"
# Not cat: while it waits in sendfile(), nobody can read the pipe.
dd bs=64k <&3 4>&- & screen=$!
cat <&5 >&3 4>&- & keys=$!
setsid /bin/sh -c 'exec <>"$0" >&0 2>&0; exec "$@"' "$tty" "$@" 3>&- 4>&- 5>&-
status=$?
exec 3>&- 4>&-
kill $keys
# A process that was left behind may keep the terminal open.
(sleep 2; kill $screen) >/dev/null & timer=$!
wait $screen
kill $timer
exit $status
"""
_TYPE = 'exec cat 1<>"$1/keys"'
_RESIZE = 'exec stty rows "$2" cols "$3" <"$1/tty"'


def terminal_words(command: Sequence[str], setting: Setting) -> list[str]:
    """What to run on the guest's terminal."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ValueError("a terminal in the guest needs one here, as standard input and output")
    setting.env.setdefault("TERM", os.environ.get("TERM", "vt100"))
    command = command or sh(_LOGIN, setting.cwd or "")
    check_command(command, None, setting)
    return setting.apply(command)


@contextmanager
def borrowed_terminal() -> Iterator[None]:
    """Restores its modes, and drops unread keys: they must not answer a question of ours."""
    before = termios.tcgetattr(sys.stdin)
    try:
        yield
    finally:
        with suppress(termios.error):  # after a hang-up
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _window() -> tuple[str, str]:
    columns, rows = os.get_terminal_size(sys.stdout.fileno())
    return str(rows), str(columns)


class Terminal(Pipe):
    def __init__(self, guard: Guard) -> None:
        super().__init__(guard)
        self._size = _window()

    def run(self, words: Sequence[str], setting: Setting) -> int:
        guard = self._guard
        with self._connected():
            self._reseed()
            setting.check(guard, self._help)
            if not (abi := program.find_abi(self._system())):
                raise guard.error("only Linux gets a terminal through its agent", "Give --ssh")
            folder = self._require_folder()
            self._upload(folder, "in", program.build(abi, ("ioctl", 3, _TIOCSPTLCK, bytes(4))))
            self._await_way()
            guard.when = RUNNING
            with borrowed_terminal():
                tty.setraw(sys.stdin, termios.TCSADRAIN)
                self._start(folder, sh(_OPEN, folder, *self._size, setting.user or "", *words))
                try:
                    self._surviving(self._relay)
                except OSError:
                    raise guard.error("our own terminal was closed", "Keep it open") from None
            end = self._surviving(self._ending)
            self._surviving(lambda: self._remove(folder))
        if end.err:
            guard.when = ""
            raise guard.error(
                f"the guest could not make a terminal: {complaint(end.err)}",
                "It needs /dev/pts mounted, and a folder that allows programs",
            )
        return end.status

    def _relay(self) -> None:
        """A restart of the agent may lose the keys and output that are under way."""
        reader, writer, pause = self._request_piece("bs=64k"), None, SHORTEST_PAUSE
        while True:
            # One writer at a time keeps the keys in order.
            has_keys = select.select([] if writer else [sys.stdin], [], [], pause)[0]
            self._resize()
            if has_keys:
                writer, pause = self._type(), SHORTEST_PAUSE
            else:
                pause = min(pause * 1.3, _LONGEST_PAUSE)
            if writer and self._end_of(writer):
                writer = None
            end = self._end_of(reader)
            self._await_way()
            if end:
                if not (data := self._piece(end)):
                    return
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
                reader, pause = self._request_piece("bs=64k"), SHORTEST_PAUSE

    def _resize(self) -> None:
        size = _window()
        if size != self._size and self._help(sh(_RESIZE, self._folder, *size)) == 0:
            self._size = size

    def _type(self) -> int:
        if not (keys := os.read(sys.stdin.fileno(), _MOST_KEYS)):
            raise OSError
        return self._spawn(sh(_TYPE, self._folder), keys)
