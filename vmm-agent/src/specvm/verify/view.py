# SPDX-License-Identifier: GPL-2.0-or-later
"""The view of one interval, as `verify/view.h` lays it out."""

import mmap
import os
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

Kind = Literal["memory", "write", "packet", "bytes"]

_MAGIC = b"SPECVIEW"
_VERSION = 1
_HEAD = struct.Struct("<8sIIQQ")
_RECORD = struct.Struct("<QQQII")
_KINDS: dict[int, Kind] = {1: "memory", 2: "write", 3: "packet", 4: "bytes"}
_ERASURE = 5


@dataclass(frozen=True, slots=True)
class Region:
    """Bytes at `address` in the RAM block or disk `name`; or output on that channel.

    `data` is QEMU's own memory, and only valid until the verifier returns.
    """

    kind: Kind
    name: str
    address: int
    data: memoryview

    def place(self, offset: int = 0) -> str:
        """Where `data[offset]` is, for a finding."""
        if self.kind in ("packet", "bytes"):
            return f"output on {self.name}"
        what = "memory" if self.kind == "memory" else "a write to"
        return f"{what} {self.name} at {self.address + offset:#x}"


@dataclass(frozen=True, slots=True)
class Erasure:
    """A range of the disk `name` that the guest has zeroed or discarded."""

    name: str
    address: int
    length: int


class Epoch:
    """What the VM has changed and said between two checkpoints. Ids rise, with gaps."""

    def __init__(self, id: int, fd: int) -> None:
        head = os.pread(fd, _HEAD.size, 0).ljust(_HEAD.size, b"\0")
        magic, version, count, index, size = _HEAD.unpack(head)
        names = index + count * _RECORD.size
        if (magic, version) != (_MAGIC, _VERSION) or not 0 < names <= size <= os.fstat(fd).st_size:
            raise ValueError("this is no view of an interval, or one of a newer specvm")
        self.id = id
        self.raw = memoryview(mmap.mmap(fd, size, prot=mmap.PROT_READ))
        self._index = self.raw[index:names]
        self._names = str(self.raw[names:], errors="replace").split("\0")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The `epoch.view` of saved evidence. Its id is 0."""
        with Path(path).open("rb") as file:
            return cls(0, file.fileno())

    @cached_property
    def memory(self) -> list[Region]:
        """Runs of changed pages as they were at the end, with 256 bytes of their neighbours."""
        return self._regions("memory")

    @cached_property
    def writes(self) -> list[Region]:
        """All data for the disks, in order. A write that goes on from the last is joined to it."""
        return self._regions("write")

    @cached_property
    def erasures(self) -> list[Erasure]:
        return [
            Erasure(self._names[name], address, length)
            for _, length, address, kind, name in _RECORD.iter_unpack(self._index)
            if kind == _ERASURE
        ]

    @cached_property
    def output(self) -> list[Region]:
        """Ethernet frames and parts of streams, in order."""
        return self._regions("packet", "bytes")

    def _regions(self, *kinds: Kind) -> list[Region]:
        return [
            Region(_KINDS[kind], self._names[name], address, self.raw[place : place + length])
            for place, length, address, kind, name in _RECORD.iter_unpack(self._index)
            if _KINDS.get(kind) in kinds
        ]
