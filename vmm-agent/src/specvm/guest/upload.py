# SPDX-License-Identifier: GPL-2.0-or-later
"""A copy into the guest.

All goes into a hidden folder beside its target first, and is renamed at the end. A rollback
takes that folder with it. Small files travel in archives, since each request costs a process.
"""

import gzip
import os
import shlex
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from specvm.errors import CopyError
from specvm.guest.agent import RefusedError
from specvm.guest.lookout import Guard
from specvm.guest.session import Session
from specvm.guest.shell import complaint, new_name, sh
from specvm.guest.tally import KEPT_MODE, SPECIAL, Tally

# Bytes that are compressed at a time.
_BLOCK = 2 << 20

# Makes the hidden folder $4, and prints where it is and where the copy will go.
_BEGIN = """
target=$1
[ ! -d "$target" ] || target=${target%/}/$2
[ ! -h "$target" ] || target=$(readlink -f "$target") || exit
if [ -d "$target" ]; then top=$target
elif [ "$3" = file ] && [ -z "${target##*/}" ]; then top=$target
else target=${target%/}; top=${target%/*}/; fi
[ -d "$top" ] || { echo "there is no folder $top" >&2; exit 1; }
mkdir -m 700 "${top%/}/$4" && printf '%s\\0%s' "${top%/}/$4" "$target"
"""
# With $3 = check, it only finds what is in the way. Two renames, because the first may cross
# into another file system, and copy. A file that is replaced keeps its owner.
_FINISH = """
refuse() { printf '%s\\n' "$1" >&2; exit 1; }
merge() {
    if [ -d "$1" ] && [ ! -h "$1" ] && { [ -e "$2" ] || [ -h "$2" ]; }; then
        [ -d "$2" ] && [ ! -h "$2" ] || refuse "$2 is not a folder"
        for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            [ ! -e "$each" ] && [ ! -h "$each" ] || merge "$each" "$2/${each##*/}" "$3"
        done
    elif [ -e "$2" ] && [ ! -f "$2" ] && [ ! -h "$2" ]; then refuse "$2 is not a file"
    elif [ "$3" = move ]; then
        near=${2%/*}/${stage##*/}-new
        [ ! -f "$2" ] || [ -h "$2" ] || { [ -O "$2" ] && [ -G "$2" ]; } ||
            chown -h "$(stat -c %u:%g "$2")" "$1" || exit
        mv -T "$1" "$near" && mv -fT "$near" "$2" || { rm -rf "$near"; exit 1; }
    fi
}
stage=$1
trap 'rm -rf "$stage"' EXIT
merge "$1/new" "$2" check
sync -f "$1" 2>/dev/null || sync
merge "$1/new" "$2" move
"""
_IN_STAGE = 'cd "$1" && umask 0 && {}'


def _walk(
    path: Path, name: str, info: os.stat_result
) -> Iterator[tuple[Path, str, os.stat_result]]:
    yield path, name, info
    if stat.S_ISDIR(info.st_mode):
        for child in sorted(path.iterdir()):
            yield from _walk(child, f"{name}/{child.name}", child.lstat())


class Upload(Session):
    def __init__(self, guard: Guard, tally: Tally) -> None:
        super().__init__(guard)
        self._tally = tally
        self._batch = bytearray()

    def run(self, source: str, destination: str, name: str) -> None:
        self._destination = destination
        info = os.stat(source)  # noqa: PTH116 - a Path would take "" for "."
        is_folder = stat.S_ISDIR(info.st_mode)
        with self._connected():
            kind = "folder" if is_folder else "file"
            places = self._do(sh(_BEGIN, destination, name, kind, f".{new_name()}"))
            self._stage, _, target = places.decode(errors="replace").partition("\0")
            try:
                if is_folder:
                    self._send_folder(Path(source), info)
                else:
                    self._send_file(Path(source), "new", info)
                self._await_way()
            except BaseException:
                self._tidy(lambda: self._remove(self._stage))
                raise
            # It tidies up by itself: a removal of ours could cut into its renames.
            self._do(sh(_FINISH, self._stage, target))

    def _do(self, words: list[str], input: bytes | None = None) -> bytes:
        try:
            answer = self._ask(words, input)
        except RefusedError as error:
            raise CopyError(f"{error} A copy needs /bin/sh in the guest.") from None
        if answer.status:
            raise CopyError(
                f"{self._agent.name}: cannot copy to {self._destination}: "
                f"{complaint(answer.err)}. Check that in the guest."
            )
        return answer.out

    def _in_stage(self, script: str, input: bytes | None) -> None:
        self._await_way()
        self._do(sh(_IN_STAGE.format(script), self._stage), input)

    def _send_folder(self, top: Path, top_info: os.stat_result) -> None:
        for path, name, info in _walk(top, "new", top_info):
            entry, data = tarfile.TarInfo(name), b""
            entry.mode = info.st_mode & KEPT_MODE
            if stat.S_ISDIR(info.st_mode):
                entry.type = tarfile.DIRTYPE
            elif stat.S_ISLNK(info.st_mode):
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115
            elif not stat.S_ISREG(info.st_mode):
                self._tally.skip(str(path), SPECIAL)
                continue
            elif info.st_size > _BLOCK // 2:
                self._send_batch()  # which has its folder
                self._send_file(path, name, info)
                continue
            else:
                data = path.read_bytes()
                entry.size = len(data)
            self._batch += entry.tobuf(tarfile.GNU_FORMAT) + data
            self._batch += bytes(-len(data) % tarfile.BLOCKSIZE)
            self._tally.files += not entry.isdir()
            self._tally.add(len(data))
            if len(self._batch) > _BLOCK:
                self._send_batch()
        self._send_batch()

    def _send_batch(self) -> None:
        if self._batch:
            self._send(bytes(self._batch) + bytes(2 * tarfile.BLOCKSIZE), "tar -xmf -")
            self._batch.clear()

    def _send_file(self, path: Path, name: str, info: os.stat_result) -> None:
        with path.open("rb") as file:
            while block := file.read(_BLOCK):
                self._send(block, "cat >>file")
                self._tally.add(len(block))
        # As input, since the name need not be UTF-8.
        script = (
            f"true >>file && chmod {info.st_mode & KEPT_MODE:o} file && mv file {shlex.quote(name)}"
        )
        self._in_stage("exec /bin/sh", os.fsencode(script))
        self._tally.files += 1

    def _send(self, data: bytes, reader: str) -> None:
        """Run `reader` with that input. The agent is far slower than gzip."""
        packed = gzip.compress(data, 1)
        if len(packed) < 0.8 * len(data):
            data, reader = packed, f"gzip -dc >plain && {reader} <plain"
        size = self._agent.most_sent
        *first, last = (data[start : start + size] for start in range(0, len(data), size))
        for piece in first:
            self._in_stage("exec cat >>pieces", piece)
        self._in_stage(f"cat >>pieces && {{ {reader}; }} <pieces && true >pieces", last)
