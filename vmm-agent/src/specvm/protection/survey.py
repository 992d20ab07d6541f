# SPDX-License-Identifier: GPL-2.0-or-later
"""The domains that `protect` has set up, for callers that have no QEMU to start from."""

from contextlib import closing

import libvirt

from specvm.errors import Error
from specvm.protection.coverage import observe, read_coverage
from specvm.protection.peer import Side
from specvm.protection.record import end_protection, read_record
from specvm.replication.session import query
from specvm.status import Coverage
from specvm.virt.connection import explained, open_domain, open_host_of


def coverage(uri: str | None = None) -> dict[str, Coverage]:
    """By name, every domain of the host that `protect` has set up, also if it is shut off."""
    with open_host_of("libvirt", uri) as connection:
        domains = sorted(connection.listAllDomains(), key=lambda each: str(each.name()))
        return {each.name(): found for each in domains if (found := coverage_of(each))}


def coverage_of(domain: libvirt.virDomain) -> Coverage | None:
    with explained(domain.name()):
        if read_record(domain) is None:
            return None
        try:
            if domain.isActive():
                uri = domain.connect().getURI()
                with closing(Side(domain.UUIDString(), uri, domain.name())) as side:
                    return read_coverage(domain, query(side))
        except Error:
            if domain.isActive():
                raise
        return read_coverage(domain, None)


def exposure_while_shut_off(domain: libvirt.virDomain) -> Coverage | None:
    found = None if domain.isActive() else read_coverage(domain, None)
    return found if found and found.state == "exposed" else None


def unprotect_shut_off(name: str, uri: str | None) -> tuple[str, ...]:
    """Only ends the exposure: without its QEMU, nobody can tell whose disks are the newer."""
    with open_domain(name, uri) as domain:
        if (record := read_record(domain)) is None:
            return ()
        end_protection(domain)
        observe(domain, None)
    return (
        f"It is shut off, so only this host knows. Its other side at {record.peer} is as it was.",
    )
