# SPDX-License-Identifier: GPL-2.0-or-later
"""A copy out of the guest. It is not compressed, so that verifiers can read it."""

import io
import re

from specvm.errors import CopyError
from specvm.guest.arrival import Arrival, BadArchiveError
from specvm.guest.lookout import Guard
from specvm.guest.pipe import Pipe
from specvm.guest.shell import complaint, sh
from specvm.guest.tally import Tally

# In base64, this still fits into one of libvirt's replies.
_PIECE = 2 << 20

_DESCRIBE = """
if [ -d "$1" ]; then printf 'folder '
elif [ -f "$1" ]; then printf 'file '
elif [ -e "$1" ]; then echo "it is neither a file nor a folder" >&2; exit 1
else echo "there is no such file or folder" >&2; exit 1; fi
exec stat -Lc %a "$1"
"""
_PACK = 'cd "$1" && exec tar -cf - .'


class Download(Pipe):
    def __init__(self, guard: Guard, tally: Tally) -> None:
        super().__init__(guard)
        self._tally = tally
        self._unread = io.BytesIO()
        self._has_ended = False

    def run(self, source: str, destination: str, name: str) -> None:
        self._source = source
        with self._connected():
            folder = self._require_folder()
            try:
                self._copy(folder, destination, name)
            except BadArchiveError as error:
                raise self._failure(f"the guest sent {error}", "Do not trust it") from None
            finally:
                self._tidy(lambda: self._remove(folder))

    def _copy(self, folder: str, destination: str, name: str) -> None:
        answer = self._ask(sh(_DESCRIBE, self._source))
        if not (found := re.fullmatch(rb"(file|folder) ([0-7]{1,4})\n", answer.out)):
            raise self._failure(complaint(answer.err))
        is_folder, mode = found[1] == b"folder", int(found[2], 8)
        with Arrival(destination, name, is_folder, self._tally) as arrival:
            self._start(folder, sh(_PACK, self._source) if is_folder else ["cat", self._source])
            self._agent.doubt = None  # a piece that is lost cannot be asked for again
            if is_folder:
                arrival.unpack(self._read, mode, self._source)
            else:
                arrival.write(self._read, mode)
            while self._read(_PIECE):  # up to the exit status
                pass

    def _read(self, size: int) -> bytes:
        """Up to `size` bytes, and nothing only after an end that was a success."""
        if (data := self._unread.read(size)) or self._has_ended:
            return data
        piece = self._next_piece()
        self._unread, self._has_ended = io.BytesIO(piece), len(piece) < _PIECE
        if self._has_ended and (end := self._ending()).status:
            raise self._failure(complaint(end.err))
        return self._unread.read(size)

    def _next_piece(self) -> bytes:
        """By way of a file if we can: the agent reads one twice as fast as a process's output."""
        self._await_way()
        options, path = [f"bs={_PIECE}", "iflag=fullblock"], f"{self._folder}/out"
        if not self._can_read_files():
            return self._piece(self._await_end(self._request_piece(*options)))
        self._piece(self._await_end(self._request_piece(*options, f"of={path}")))
        handle = self._call("guest-file-open", {"path": path}, int)
        reply = self._call("guest-file-read", {"handle": handle, "count": _PIECE})
        self._call("guest-file-close", {"handle": handle})
        self._guard.look()
        return self._decode(reply, "buf-b64")

    def _failure(self, why: str, fix: str = "Check that in the guest") -> CopyError:
        return CopyError(f"{self._agent.name}: cannot copy {self._source}: {why}. {fix}.")
