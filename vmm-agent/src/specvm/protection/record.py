# SPDX-License-Identifier: GPL-2.0-or-later
"""What a domain's <metadata> says of its protection.

Nothing in it lets a VM run: without it, a side that is in doubt waits for a person.
It is here, and not in QEMU, because a supervisor must not take the name of an arbiter
from a less privileged process.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import libvirt
from lxml import etree

from specvm.arbiter import Arbiter, open_arbiter
from specvm.errors import DomainError
from specvm.replication.session import OnLoss
from specvm.virt.document import LEDGER, PROTECTION, Element, child, parse, remove, write_metadata

_PREFIX = "protection"
_TEXTS = ("peer", "address", "arbiter", "home", "switchover")
_FLAGS = ("asynchronous", "renew", "ended", "resume", "away")


@dataclass(frozen=True)
class Record:
    """`peer` is the other host's URI as this host reaches it, and `address` its end of the link.

    `own_domain` and `own_files` are what `protect` has made on this host, and may remove.
    """

    peer: str | None = None
    address: str | None = None
    arbiter: str | None = None
    on_loss: OnLoss = "continue"
    link_timeout: float | None = None
    own_domain: bool = False
    own_files: tuple[str, ...] = ()
    renew: bool = False
    asynchronous: bool = False
    max_bandwidth: int | None = None
    # A person has ended the protection, and kept the record.
    ended: bool = False
    # The other host has left for a reboot: protect it once more when that is back.
    resume: bool = False
    # This host is going down, and takes no standby.
    away: bool = False
    # The name of the host from which the VM was evacuated.
    home: str | None = None
    # The session whose takeover is a planned one.
    switchover: str | None = None

    @property
    def renews(self) -> bool:
        return (self.renew or self.resume) and not self.ended

    def open_arbiter(self) -> Arbiter | None:
        return open_arbiter(self.arbiter) if self.arbiter else None


@dataclass(frozen=True)
class Ledger:
    """What has happened to the VM. `since` and `error` are set while it is exposed.

    `counted` is the last session whose takeover is in one of the counts.
    """

    since: float | None = None
    error: str | None = None
    failovers: int = 0
    switchovers: int = 0
    counted: str | None = None


def _read(domain: libvirt.virDomain, namespace: str) -> Element | None:
    try:
        element = parse(domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, namespace))
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN_METADATA:
            return None
        raise
    # A clone has its original's <metadata>.
    return element if element.get("domain") == domain.UUIDString() else None


def read_record(domain: libvirt.virDomain) -> Record | None:
    if (element := _read(domain, PROTECTION)) is None:
        return None
    try:
        link_timeout = float(element.get("link-timeout", 0)) or None
        max_bandwidth = int(element.get("max-bandwidth", 0)) or None
    except ValueError:
        raise DomainError(
            f"{domain.name()}: link-timeout or max-bandwidth in its <metadata> is no number. "
            "Mend it with 'virsh metadata'."
        ) from None
    plain: dict[str, Any] = {name: element.get(name) for name in _TEXTS}
    plain |= {name: element.get(name) == "yes" for name in _FLAGS}
    return Record(
        on_loss="wait" if element.get("on-loss") == "wait" else "continue",
        link_timeout=link_timeout,
        max_bandwidth=max_bandwidth,
        own_domain=element.find("own-domain") is not None,
        own_files=tuple(each.get("path", "") for each in element.iterfind("own-file")),
        **plain,
    )


def write_record(domain: libvirt.virDomain, record: Record | None) -> None:
    element = _element(record, domain.UUIDString(), "") if record else None
    write_metadata(domain, _PREFIX, PROTECTION, element)
    if record is None:
        write_ledger(domain, None)


def update_record(domain: libvirt.virDomain, **changes: Any) -> None:
    """If it has one."""
    if (record := read_record(domain)) and (changed := replace(record, **changes)) != record:
        write_record(domain, changed)


def end_protection(domain: libvirt.virDomain) -> None:
    update_record(domain, ended=True, renew=False, resume=False, home=None)


def put_record(root: Element, record: Record) -> None:
    """The same for a domain that is yet to be created."""
    for old in root.findall(f"metadata/{{{PROTECTION}}}*"):
        remove(old)
    element = _element(record, root.findtext("uuid", ""), f"{{{PROTECTION}}}")
    child(root, "metadata").append(element)


def _element(record: Record, uuid: str, namespace: str) -> Element:
    element = etree.Element(f"{namespace}pair", nsmap={_PREFIX: PROTECTION} if namespace else None)
    element.set("domain", uuid)
    for name in _TEXTS:
        if value := getattr(record, name):
            element.set(name, value)
    element.set("on-loss", record.on_loss)
    if record.max_bandwidth:
        element.set("max-bandwidth", str(record.max_bandwidth))
    if record.link_timeout:
        element.set("link-timeout", f"{record.link_timeout:g}")
    for name in _FLAGS:
        if getattr(record, name):
            element.set(name, "yes")
    if record.own_domain:
        etree.SubElement(element, f"{namespace}own-domain")
    for path in record.own_files:
        etree.SubElement(element, f"{namespace}own-file", path=path)
    return element


def read_ledger(domain: libvirt.virDomain) -> Ledger:
    """Nothing is decided by it, so a damaged one starts anew."""
    if (element := _read(domain, LEDGER)) is None:
        return Ledger()
    try:
        since = float(element.get("since", "nan"))
        return Ledger(
            since=since if math.isfinite(since) else None,
            error=element.get("error"),
            failovers=int(element.get("failovers", 0)),
            switchovers=int(element.get("switchovers", 0)),
            counted=element.get("counted"),
        )
    except ValueError:
        return Ledger()


def write_ledger(domain: libvirt.virDomain, ledger: Ledger | None) -> None:
    values = {name: str(value) for name, value in asdict(ledger or Ledger()).items() if value}
    element = etree.Element("ledger", values, domain=domain.UUIDString()) if values else None
    write_metadata(domain, "ledger", LEDGER, element)
