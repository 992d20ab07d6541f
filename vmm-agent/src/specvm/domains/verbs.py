# SPDX-License-Identifier: GPL-2.0-or-later
"""The public `enable`, `disable` and `check`. libvirt is loaded only when one is called."""

import os
from collections.abc import Sequence
from pathlib import Path

from specvm.domains.types import Change, Finding, Options
from specvm.errors import DomainError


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
    history_limit: int | None = None,
    mem_merge: bool | None = None,
    dry_run: bool = False,
) -> Change:
    """Make a domain speculative from its next start, or change its options.

    An option that is None stays as it is. After an error, nothing has changed.
    """
    from specvm.domains import enable as implementation
    from specvm.virt import connection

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
        history_limit=history_limit,
        mem_merge=mem_merge,
    )
    with connection.open_domain(_require_name(domain), uri) as found:
        return implementation.enable(found, options, dry_run)


def disable(
    domain: str, *, uri: str | None = None, forget: bool = False, dry_run: bool = False
) -> Change:
    """Drain or recover the journal, and give the domain its former XML.

    Its restore points go too. If some were kept by name, that takes `forget`.
    """
    from specvm.domains import enable as implementation
    from specvm.virt import connection

    with connection.open_domain(_require_name(domain), uri) as found:
        return implementation.disable(found, forget, dry_run)


def check(domain: str | os.PathLike[str], *, uri: str | None = None) -> list[Finding]:
    """What keeps a domain from speculating. A path, or a string with a slash, is its XML file."""
    from specvm.domains import enable as implementation
    from specvm.domains.check import check_file
    from specvm.virt import connection

    if not isinstance(domain, str) or "/" in domain:
        return check_file(Path(domain))
    with connection.open_domain(domain, uri) as found:
        return implementation.findings(found)


def _require_name(domain: str) -> str:
    if "/" in domain:
        raise DomainError(
            f"{domain}: this takes a libvirt domain, not a path. Use 'virsh define' on an XML "
            "file first; give a bare QEMU '-object speculation,id=spec'."
        )
    return domain
