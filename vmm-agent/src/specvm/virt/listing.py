# SPDX-License-Identifier: GPL-2.0-or-later
"""Which domains a host has."""

from collections.abc import Callable
from contextlib import suppress

import libvirt

from specvm.errors import DomainError, MonitorError
from specvm.virt.connection import disconnect, explained, open_connection, within
from specvm.virt.settings import runs_speculatively


def domain_names(uri: str | None, timeout: float) -> list[str]:
    return _names(uri, timeout, lambda _: True)


def running_speculative_domains(uri: str | None, timeout: float) -> list[str]:
    """By their XML: a QMP command would mark every other domain as tainted."""
    return _names(uri, timeout, _runs_speculatively)


def _runs_speculatively(domain: libvirt.virDomain) -> bool:
    # It may have gone since it was listed.
    with suppress(libvirt.libvirtError, DomainError):
        return runs_speculatively(domain)
    return False


def _names(
    uri: str | None, timeout: float, wanted: Callable[[libvirt.virDomain], bool]
) -> list[str]:
    connection = open_connection(uri, timeout)
    what = f"cannot list the domains of {uri or 'libvirt'}"

    def ask() -> list[str]:
        try:
            with explained(what, "See whether libvirtd runs.", MonitorError):
                return sorted(each.name() for each in connection.listAllDomains() if wanted(each))
        finally:
            disconnect(connection)

    try:
        return within(timeout, ask)
    except TimeoutError:
        raise MonitorError(f"{what}: no answer in {timeout:g} s. See libvirtd's log.") from None
