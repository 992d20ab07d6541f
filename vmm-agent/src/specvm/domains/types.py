# SPDX-License-Identifier: GPL-2.0-or-later
"""What `enable`, `disable` and `check` take and return."""

from collections.abc import Sequence
from dataclasses import dataclass

from specvm.errors import DomainError

RAM_BACKENDS = ("portable", "module")

_SMALLEST_LIMIT = 64 << 10
_SMALLEST_JOURNAL = 1 << 20
_LARGEST_SIZE = 16 << 40


@dataclass(frozen=True)
class Finding:
    """`blocking` if the domain cannot speculate as it is; `automatic` if `enable` fixes it."""

    device: str
    reason: str
    fix: str
    blocking: bool
    automatic: bool


@dataclass(frozen=True)
class Change:
    """`needs_restart` if the domain has to be shut down and started to run on the new XML."""

    domain: str
    changed: bool
    notes: tuple[str, ...]
    diff: str
    needs_restart: bool


@dataclass(frozen=True)
class Options:
    """Those of `enable`. None keeps what the domain has, or takes the default."""

    xsync: bool | None = None
    rollback: bool | None = None
    hints: bool | None = None
    allow: Sequence[str] | None = None
    early_replica: Sequence[int] | None = None
    early_explicit: Sequence[int] | None = None
    journal: str | None = None
    journal_size: int | None = None
    held_limit: int | None = None
    layer_limit: int | None = None
    emulator: str | None = None
    ram_backend: str | None = None
    predictions: bool | None = None
    history_limit: int | None = None
    mem_merge: bool | None = None

    def __post_init__(self) -> None:
        if self.ram_backend not in (None, *RAM_BACKENDS):
            raise DomainError(f"{self.ram_backend!r} is no RAM backend. Give portable or module.")
        for name, path in (("journal", self.journal), ("emulator", self.emulator)):
            if path is not None and not (path.startswith("/") and path.isprintable()):
                raise DomainError(f"the {name} {path!r} is no absolute path on the host. Give one.")
        for name, size, smallest in (
            ("journal size", self.journal_size, _SMALLEST_JOURNAL),
            ("history limit", self.history_limit, _SMALLEST_JOURNAL),
            ("held limit", self.held_limit, _SMALLEST_LIMIT),
            ("layer limit", self.layer_limit, _SMALLEST_LIMIT),
        ):
            if size is not None and not smallest <= size <= _LARGEST_SIZE:
                raise DomainError(
                    f"a {name} of {size} bytes is out of range. Give {smallest >> 10}K to 16T."
                )
        for port in (*(self.early_replica or ()), *(self.early_explicit or ())):
            if not 0 < port < 65536:
                raise DomainError(f"{port} is no TCP port. Give one from 1 to 65535.")
