# SPDX-License-Identifier: GPL-2.0-or-later
"""What the calls on restore points return. Times are in seconds, and sizes in bytes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from specvm.errors import Error

if TYPE_CHECKING:
    from specvm.guest.command import Completed


@dataclass(frozen=True)
class Point:
    """`kind` says what has made it, and `problem` why it cannot be used, if that is known."""

    name: str
    kind: Literal["keep", "try", "rewind", "periodic", "fork"]
    note: str
    time: float
    size: int
    problem: str | None


@dataclass(frozen=True)
class Schedule:
    """Up to `count` periodic points stay, for up to `age`. `error` is that of the last one."""

    interval: float
    count: int
    age: float | None
    error: str | None


@dataclass(frozen=True)
class History:
    """`points` has the oldest first. Without a `path`, they end with QEMU."""

    points: tuple[Point, ...]
    size: int
    limit: int
    path: str | None
    encrypted: bool
    undo: str | None
    schedule: Schedule | None


@dataclass(frozen=True)
class Rewound:
    """The VM is at `point`, and the state that it has left is the point `kept`.

    Unless it is `reseeded`, the guest may repeat random numbers until a command runs in it.
    """

    point: str
    kept: str
    reseeded: bool


@dataclass(frozen=True)
class Raced:
    """`winner` is the index of the command whose fork has become the VM, if there is one.

    `results` has an error for a command that was cut short.
    """

    winner: int | None
    results: "tuple[Completed | Error, ...]"
