# SPDX-License-Identifier: GPL-2.0-or-later
"""The verifier that keeps given secrets from getting out."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

from specvm.verify.seams import write_seams
from specvm.verify.secret_files import read_secrets, spellings
from specvm.verify.streams import Piece, StreamKey, reassemble
from specvm.verify.verifier import (
    Finding,
    Hold,
    Options,
    State,
    Verifier,
    check_places,
    expand_home,
    split_scan_options,
)
from specvm.verify.view import Epoch, Region

MIN_LENGTH = 6
MAX_LENGTH = 4096
MAX_SECRETS = 1024

_MOST_FILE_BYTES = 2 * MAX_SECRETS * MAX_LENGTH
_DEFAULT_PLACES = ("output", "disks")
# A stream that ends in this much of a secret is held. With less, chance would stall the VM.
_HELD_PREFIX = 4
# With more, a hold no longer ends early when its stream goes on.
_MAX_HELD_STREAMS = 256
# As many as QEMU can have open. Older ones have passed.
_MAX_HELD_INTERVALS = 1024
# The least that counts as half of a secret.
_MIN_HALF = 8
_BATCH_BYTES = 256 << 10

_Part = TypeVar("_Part", Piece, Region)


class _Held(NamedTuple):
    """The intervals that have added to the start of a secret, and whether that may ever leave."""

    intervals: tuple[int, ...] = ()
    otherwise: Finding | None = None

    def holds(self) -> Iterator[Hold]:
        return (Hold(id, self.otherwise) for id in self.intervals)


class Secrets(Verifier):
    """Looks for each of `secrets`, byte for byte. A finding names only its key.

    A tuple has several forms of one secret.
    """

    def __init__(
        self,
        secrets: Mapping[str, bytes | tuple[bytes, ...]],
        *,
        scan: Collection[str] = _DEFAULT_PLACES,
    ) -> None:
        if not 0 < len(secrets) <= MAX_SECRETS:
            raise ValueError(f"give from 1 to {MAX_SECRETS} secrets, not {len(secrets)}")
        self._secrets: list[tuple[str, bytes]] = []
        for label, forms in secrets.items():
            for secret in forms if isinstance(forms, tuple) else (forms,):
                if not MIN_LENGTH <= len(secret) <= MAX_LENGTH:
                    raise ValueError(f"{label} must have from {MIN_LENGTH} to {MAX_LENGTH} bytes")
                self._secrets += [(label, spelling) for spelling in spellings(secret)]
        self._places = check_places(scan)
        self._context = max(len(secret) for _, secret in self._secrets) - 1

    @classmethod
    def from_files(
        cls, *files: str | os.PathLike[str], scan: Collection[str] = _DEFAULT_PLACES
    ) -> Self:
        """Each line that is not blank is a secret, and so is a value in it, as in NAME=VALUE."""
        secrets = {
            f"the secret in line {number} of {file}": secret
            for file in files
            for number, secret in read_secrets(expand_home(file), _MOST_FILE_BYTES, MAX_LENGTH)
        }
        return cls(secrets, scan=scan)

    @classmethod
    def from_options(cls, options: Options) -> Self:
        files, places = split_scan_options("secrets", options, cls.main_option, _DEFAULT_PLACES)
        return cls.from_files(*files, scan=places)

    def check(self, epoch: Epoch) -> Iterator[Finding]:
        if "memory" in self._places:
            yield from self._search_regions(epoch.memory)
        if "disks" in self._places:
            yield from self._search_regions(epoch.writes)

    def follow(self, epoch: Epoch, state: State) -> Iterator[Finding | Hold]:
        if "disks" in self._places:
            yield from self._search_regions(write_seams(epoch, state, self._context))
        if "output" in self._places:
            held: dict[StreamKey, _Held] = dict(state.get(_Held, {}))
            for pieces in _batches(reassemble(epoch, state, self._context)):
                for label, index, _ in self._search([piece.data for piece in pieces]):
                    yield Finding(label, str(pieces[index].stream))
                yield from self._search_starts(pieces)
                self._note_ends(epoch.id, pieces, held)
            # Whole frames too, for their headers and for other protocols.
            yield from self._search_regions(epoch.output)
            yield from _keep_holds(held, state)

    def _search(self, parts: Sequence[bytes | memoryview]) -> Iterator[tuple[str, int, int]]:
        """The label, the index of the part and the offset, for the first place of each secret."""
        # One search of all parts is much cheaper than one of each, and nearly always in vain.
        joined = b"\n".join(parts)
        for label, secret in self._secrets:
            for index, part in enumerate(parts if secret in joined else ()):
                if (offset := bytes(part).find(secret)) >= 0:
                    yield label, index, offset
                    break

    def _search_regions(self, regions: Iterable[Region]) -> Iterator[Finding]:
        for batch in _batches(regions):
            for label, index, offset in self._search([region.data for region in batch]):
                yield Finding(label, batch[index].place(offset))

    def _search_starts(self, pieces: Sequence[Piece]) -> Iterator[Finding]:
        """The first part may have left under another controller, or be yet to come."""
        for piece in pieces:
            for label, secret in self._secrets if piece.begins_midway else ():
                if _begins_with_end(piece.data, secret):
                    yield Finding(label, str(piece.stream))

    def _note_ends(self, id: int, pieces: Sequence[Piece], held: dict[StreamKey, _Held]) -> None:
        for piece in (each for each in pieces if each.is_last):
            intervals = (*held.pop(piece.stream, _Held()).intervals, id)[-_MAX_HELD_INTERVALS:]
            for label, secret in self._secrets:
                if not _ends_with_start(piece.data, secret, _HELD_PREFIX):
                    continue
                if _ends_with_start(piece.data, secret, _half(secret)):
                    held[piece.stream] = _Held(
                        intervals, Finding(f"half of {label}", str(piece.stream))
                    )
                    break
                held[piece.stream] = _Held(intervals)


def _keep_holds(held: dict[StreamKey, _Held], state: State) -> set[Hold]:
    """Returns all holds. Those of the streams that `held` has no room for last their time."""
    lasting: dict[int, Hold] = dict(state.get(Hold, {}))
    for stream in list(held)[:-_MAX_HELD_STREAMS]:
        for hold in held.pop(stream).holds():
            if hold.otherwise or hold.epoch not in lasting:
                lasting[hold.epoch] = hold
    state[_Held], state[Hold] = held, dict(sorted(lasting.items())[-_MAX_HELD_INTERVALS:])
    return {*state[Hold].values(), *(hold for each in held.values() for hold in each.holds())}


def _batches(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part.data) + 1
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _half(secret: bytes) -> int:
    return max(len(secret) // 2, _MIN_HALF)


def _ends_with_start(data: bytes, secret: bytes, least: int) -> bool:
    at = max(len(data) - len(secret), -1)
    while (at := data.find(secret[:least], at + 1)) >= 0:
        if secret.startswith(data[at:]):
            return True
    return False


def _begins_with_end(data: bytes, secret: bytes) -> bool:
    return _ends_with_start(data[: len(secret)][::-1], secret[::-1], _half(secret))
