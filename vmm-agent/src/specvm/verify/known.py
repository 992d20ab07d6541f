# SPDX-License-Identifier: GPL-2.0-or-later
"""The bytes of streams and disks that a follower must know later. Nothing is dropped for room.

They are in a temporary database of SQLite's: a cache of fixed size, and beyond that a file
without a name. A `State` holds only a place in the log of changes, which a rollback undoes.
"""

import hashlib
import itertools
import os
import shutil
import sqlite3
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from specvm.errors import VerifierError
from specvm.verify.verifier import State

CACHE_BYTES = 16 << 20

_PAGE_BYTES = 4096
_NONCE_BYTES = 8
_NOTE = -1 << 63  # the start of a space's note
_SCHEMA = f"""
    PRAGMA page_size = {_PAGE_BYTES};
    PRAGMA cache_size = {CACHE_BYTES // _PAGE_BYTES};
    PRAGMA journal_mode = OFF;
    PRAGMA secure_delete = OFF;
    CREATE TABLE known (space, start, data, expiry, PRIMARY KEY (space, start)) WITHOUT ROWID;
    CREATE INDEX expiring ON known (expiry) WHERE expiry IS NOT NULL;
    CREATE TABLE undo (change INTEGER PRIMARY KEY, space, start, data, expiry);
    CREATE TRIGGER added AFTER INSERT ON known BEGIN
        INSERT INTO undo (space, start) VALUES (new.space, new.start);
    END;
    CREATE TRIGGER removed AFTER DELETE ON known BEGIN
        INSERT INTO undo VALUES (NULL, old.space, old.start, old.data, old.expiry);
    END;
"""
# Beside min(), SQLite gives the other columns of the same row.
_UNDO = (
    "DELETE FROM known WHERE (space, start) IN (SELECT space, start FROM undo WHERE change > ?)",
    """INSERT INTO known SELECT space, start, data, expiry FROM (
           SELECT *, min(change) FROM undo WHERE change > ? GROUP BY space, start
       ) WHERE data IS NOT NULL""",
    "DELETE FROM undo WHERE change > ?",
)


class Stretch(NamedTuple):
    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def ends(self, length: int) -> list["Stretch"]:
        """Its first and last `length` bytes."""
        if len(self.data) <= 2 * length:
            return [self]
        tail = Stretch(self.end - length, self.data[-length:])
        return [Stretch(self.start, self.data[:length]), tail]


def overlay(stretches: list[Stretch]) -> Stretch:
    """Together they have no gap. Later ones cover earlier ones."""
    start = min(each.start for each in stretches)
    data = bytearray(max(each.end for each in stretches) - start)
    for each in stretches:
        data[each.start - start : each.end - start] = each.data
    return Stretch(start, bytes(data))


class Known:
    """Stretches that do not overlap and have up to 2 * `context` bytes, in named spaces."""

    def __init__(self, context: int) -> None:
        self.context = context
        self._key = os.urandom(32)
        self._nonces = itertools.count()
        self._versions: weakref.WeakSet[_Version] = weakref.WeakSet()
        self._database = sqlite3.connect("")
        weakref.finalize(self, self._database.close)
        self._database.executescript(_SCHEMA)
        self._execute = self._database.execute
        pages = shutil.disk_usage(_scratch_folder()).free // 2 // _PAGE_BYTES
        self._execute(f"PRAGMA max_page_count = {max(pages, 1)}")

    def space(self, name: object) -> bytes:
        return hashlib.blake2b(repr(name).encode(), digest_size=16, key=self._key).digest()

    def touching(self, space: bytes, start: int, end: int) -> list[Stretch]:
        """Those that overlap or adjoin that range, in order."""
        rows = self._execute(
            "SELECT start, data FROM known WHERE space = ? AND start BETWEEN ? AND ? "
            "AND start + length(data) >= ? ORDER BY start",
            (space, start - 2 * self.context, end, start + _NONCE_BYTES),
        )
        return [Stretch(at, self._decrypt(data)) for at, data in rows]

    def replace(self, space: bytes, old: list[Stretch], new: Iterable[Stretch]) -> None:
        """`old` are neighbours, in order."""
        if old:
            self.forget(space, old[0].start, old[-1].start)
        for start, data in new:
            self._insert(space, start, data, None)

    def forget(self, space: bytes, first: int = _NOTE + 1, last: int = -_NOTE - 1) -> None:
        """The stretches that start from `first` to `last`."""
        self._execute(
            "DELETE FROM known WHERE space = ? AND start BETWEEN ? AND ?", (space, first, last)
        )

    def note(self, space: bytes) -> bytes | None:
        found = self._execute(
            "SELECT data FROM known WHERE space = ? AND start = ?", (space, _NOTE)
        ).fetchone()
        return self._decrypt(found[0]) if found else None

    def set_note(self, space: bytes, note: bytes, lifetime: int | None) -> None:
        """Unless it gets another note within `lifetime` seconds, the space is emptied."""
        self.forget(space, _NOTE, _NOTE)
        self._insert(space, _NOTE, note, lifetime and int(time.monotonic()) + lifetime)

    def expire(self) -> None:
        self._execute(
            "DELETE FROM known WHERE space IN (SELECT space FROM known WHERE expiry < ?)",
            (time.monotonic(),),
        )

    def save(self) -> "_Version":
        (newest,) = self._execute("SELECT coalesce(max(change), 0) FROM undo").fetchone()
        self._versions.add(version := _Version(self, newest))
        # The newest change stays, so that the next one gets a higher number.
        oldest = min(each.change for each in self._versions)
        self._execute("DELETE FROM undo WHERE change < ?", (oldest,))
        self._database.commit()
        return version

    def go_back(self, version: "_Version") -> None:
        for statement in _UNDO:
            self._execute(statement, (version.change,))

    def _insert(self, space: bytes, start: int, data: bytes, expiry: int | None) -> None:
        nonce = next(self._nonces).to_bytes(_NONCE_BYTES)
        row = space, start, nonce + self._mask(nonce, data), expiry
        self._execute("INSERT INTO known VALUES (?, ?, ?, ?)", row)

    def _decrypt(self, stored: bytes) -> bytes:
        return self._mask(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:])

    def _mask(self, nonce: bytes, data: bytes) -> bytes:
        """The guest's disk may be encrypted, so the host's gets none of it in the clear."""
        stream = hashlib.shake_256(self._key + nonce).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))


@dataclass(frozen=True, eq=False)
class _Version:
    known: Known
    change: int


def _scratch_folder() -> str:
    """Where SQLite puts its temporary files."""
    folders = (*map(os.environ.get, ("SQLITE_TMPDIR", "TMPDIR")), "/var/tmp", "/usr/tmp", "/tmp")
    return next((each for each in folders if each and os.access(each, os.W_OK | os.X_OK)), ".")


@contextmanager
def known_in(state: State, owner: Hashable, context: int) -> Iterator[Known]:
    """What `owner` knew in `state`, which gets the block's changes. Later states are void."""
    try:
        if version := state.get((owner, context)):
            known = version.known
            known.go_back(version)
        else:
            known = Known(max(context, 1))
        yield known
        state[owner, context] = known.save()
    except sqlite3.OperationalError as error:
        raise VerifierError(
            f"cannot keep what it knows of streams and disks in {_scratch_folder()}: {error}. "
            "It takes up to half of the free space there. Make room, or set TMPDIR"
        ) from error
