# SPDX-License-Identifier: GPL-2.0-or-later
"""A process in the guest whose output waits until we take it, so that none piles up there.

The agent cannot read a pipe without losing data. So one `dd` after another reads a piece,
through /proc, from a process that does nothing but keep the pipe open.
"""

from collections.abc import Sequence

from specvm.guest.session import Answer, Session
from specvm.guest.shell import LEAVE_AGENT, complaint, sh

# What is written to "keys" reaches the process's descriptor 5.
_START = f"""
folder=$1; shift
mkfifo "$folder/keys" && exec 5<>"$folder/keys" || exit
{LEAVE_AGENT}
{{ "$@" <"$folder/in" 2>"$folder/err"; echo $? >"$folder/end"; }} | {{
    read -r pid rest </proc/self/stat && ln -s "/proc/$pid/fd/0" "$folder/pipe" || exit
    while [ -d "$folder" ]; do sleep 1; done
}}
"""
_AWAIT_START = 'until [ -h "$1/pipe" ]; do kill -0 "$2" || exit; sleep 0.01; done'
_END = 'head -c 4096 "$1/err" >&2; read -r status <"$1/end" && exit "$status"'


class Pipe(Session):
    def _start(self, folder: str, words: Sequence[str]) -> None:
        self._folder = folder
        pid = self._spawn(sh(_START, folder, *words), None)
        if self._surviving(lambda: self._help(sh(_AWAIT_START, folder, str(pid)))) != 0:
            raise self._guard.error("the guest could not make a pipe", "It needs mkfifo and /proc")

    def _request_piece(self, *options: str) -> int:
        """The reader's pid."""
        words = ["dd", f"if={self._folder}/pipe", "count=1", "status=none", *options]
        return self._spawn(words, None, capture=True)

    def _piece(self, end: object) -> bytes:
        """What a reader has got: nothing once the process has ended."""
        answer = self._answer(end)
        if answer.status:
            cause = f"the guest could not pass on its output ({complaint(answer.err)})"
            raise self._guard.error(cause, f"Keep {self._folder}, and 2 MiB free there")
        return answer.out

    def _ending(self) -> Answer:
        """The process's exit status, and the start of its error output."""
        return self._ask(sh(_END, self._folder))
