# SPDX-License-Identifier: GPL-2.0-or-later
"""Which domains a host has."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import libvirt

from specvm.errors import DomainError, MonitorError
from specvm.virt.connection import disconnect, explained, open_connection, within

T = TypeVar("T")


def domain_names(uri: str | None, timeout: float) -> list[str]:
    return list(look_at_domains(uri, timeout, lambda _: True))


def look_at_domains(
    uri: str | None, timeout: float, look: Callable[[libvirt.virDomain], T | None]
) -> dict[str, T]:
    """What `look` finds, in the order of the names."""
    connection = open_connection(uri, timeout)
    what = f"cannot list the domains of {uri or 'libvirt'}"

    def ask() -> dict[str, T]:
        found = {}
        try:
            with explained(what, "See whether libvirtd runs.", MonitorError):
                domains = sorted(connection.listAllDomains(), key=lambda each: str(each.name()))
            for domain in domains:
                # It may have gone since it was listed.
                with suppress(libvirt.libvirtError, DomainError):
                    if finding := look(domain):
                        found[domain.name()] = finding
            return found
        finally:
            disconnect(connection)

    try:
        return within(timeout, ask)
    except TimeoutError:
        raise MonitorError(f"{what}: no answer in {timeout:g} s. See libvirtd's log.") from None
