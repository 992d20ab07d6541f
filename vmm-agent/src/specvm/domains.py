# SPDX-License-Identifier: GPL-2.0-or-later
"""Make a libvirt domain speculative, check whether it can be, and undo it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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

    xsync: bool | None
    rollback: bool | None
    hints: bool | None
    allow: Sequence[str] | None
    early_replica: Sequence[int] | None
    early_explicit: Sequence[int] | None
    journal: str | None
    journal_size: int | None
    held_limit: int | None
    layer_limit: int | None
    emulator: str | None
    ram_backend: str | None = None
    predictions: bool | None = None

    def __post_init__(self) -> None:
        if self.ram_backend not in (None, *RAM_BACKENDS):
            raise DomainError(f"{self.ram_backend!r} is no RAM backend. Give portable or module.")
        for name, path in (("journal", self.journal), ("emulator", self.emulator)):
            if path is not None and not (path.startswith("/") and path.isprintable()):
                raise DomainError(f"the {name} {path!r} is no absolute path on the host. Give one.")
        for name, size, smallest in (
            ("journal size", self.journal_size, _SMALLEST_JOURNAL),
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


def enable(
    domain: str,
    *,
    uri: str | None = None,
    xsync: bool | None = None,
    rollback: bool | None = None,
    hints: bool | None = None,
    allow: Sequence[str] | None = None,
    early_replica: Sequence[int] | None = None,
    early_explicit: Sequence[int] | None = None,
    journal: str | None = None,
    journal_size: int | None = None,
    held_limit: int | None = None,
    layer_limit: int | None = None,
    emulator: str | None = None,
    ram_backend: str | None = None,
    predictions: bool | None = None,
    dry_run: bool = False,
) -> Change:
    """Make a domain speculative from its next start, or change its options.

    An option that is None stays as it is. After an error, nothing has changed.
    """
    from specvm.virt import connection
    from specvm.virt import enable as implementation

    options = Options(
        xsync=xsync,
        rollback=rollback,
        hints=hints,
        allow=allow,
        early_replica=early_replica,
        early_explicit=early_explicit,
        journal=journal,
        journal_size=journal_size,
        held_limit=held_limit,
        layer_limit=layer_limit,
        emulator=emulator,
        ram_backend=ram_backend,
        predictions=predictions,
    )
    with connection.open_domain(_require_name(domain), uri) as found:
        return implementation.enable(found, options, dry_run)


def disable(domain: str, *, uri: str | None = None, dry_run: bool = False) -> Change:
    """Drain or recover the journal, and give the domain its former XML."""
    from specvm.virt import connection
    from specvm.virt import enable as implementation

    with connection.open_domain(_require_name(domain), uri) as found:
        return implementation.disable(found, dry_run)


def check(domain: str | os.PathLike[str], *, uri: str | None = None) -> list[Finding]:
    """What keeps a domain from speculating. A path, or a string with a slash, is its XML file."""
    from specvm.virt import check as implementation
    from specvm.virt import connection

    if not isinstance(domain, str) or "/" in domain:
        return implementation.check_file(Path(domain))
    with connection.open_domain(domain, uri) as found:
        return implementation.check_domain(found)


def _require_name(domain: str) -> str:
    if "/" in domain:
        raise DomainError(
            f"{domain}: this takes a libvirt domain, not a path. Use 'virsh define' on an XML "
            "file first; give a bare QEMU '-object speculation,id=spec'."
        )
    return domain
