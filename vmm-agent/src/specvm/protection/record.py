# SPDX-License-Identifier: GPL-2.0-or-later
"""What a domain's <metadata> says of its protection.

Nothing in it lets a VM run: without it, a side that is in doubt waits for a person.
It is here, and not in QEMU, because a supervisor must not take the name of an arbiter
from a less privileged process.
"""

from dataclasses import dataclass, replace

import libvirt
from lxml import etree

from specvm.arbiter import Arbiter, open_arbiter
from specvm.errors import DomainError
from specvm.replication.session import OnLoss
from specvm.virt.document import Element, child, parse, remove, serialize

NAMESPACE = "urn:specvm:protection:1"
_PREFIX = "protection"
_TEXTS = ("peer", "address", "arbiter")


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

    def open_arbiter(self) -> Arbiter | None:
        return open_arbiter(self.arbiter) if self.arbiter else None


def read_record(domain: libvirt.virDomain) -> Record | None:
    try:
        element = parse(domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, NAMESPACE))
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN_METADATA:
            return None
        raise
    # A clone has its original's <metadata>.
    if element.get("domain") != domain.UUIDString():
        return None
    try:
        link_timeout = float(element.get("link-timeout", 0)) or None
    except ValueError:
        raise DomainError(
            f"{domain.name()}: link-timeout in its <metadata> is not a number of seconds. "
            "Mend it with 'virsh metadata'."
        ) from None
    return Record(
        peer=element.get("peer"),
        address=element.get("address"),
        arbiter=element.get("arbiter"),
        on_loss="wait" if element.get("on-loss") == "wait" else "continue",
        link_timeout=link_timeout,
        own_domain=element.find("own-domain") is not None,
        own_files=tuple(each.get("path", "") for each in element.iterfind("own-file")),
        renew=element.get("renew") == "yes",
    )


def write_record(domain: libvirt.virDomain, record: Record | None) -> None:
    flags = libvirt.VIR_DOMAIN_AFFECT_LIVE if domain.isActive() else 0
    flags |= libvirt.VIR_DOMAIN_AFFECT_CONFIG if domain.isPersistent() else 0
    text = serialize(_element(record, domain.UUIDString(), "")) if record else None
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, text, _PREFIX, NAMESPACE, flags)


def set_renewal(domain: libvirt.virDomain, renew: bool) -> None:
    if (record := read_record(domain)) and record.renew != renew:
        write_record(domain, replace(record, renew=renew))


def put_record(root: Element, record: Record) -> None:
    """The same for a domain that is yet to be created."""
    for old in root.findall(f"metadata/{{{NAMESPACE}}}*"):
        remove(old)
    element = _element(record, root.findtext("uuid", ""), f"{{{NAMESPACE}}}")
    child(root, "metadata").append(element)


def _element(record: Record, uuid: str, namespace: str) -> Element:
    element = etree.Element(f"{namespace}pair", nsmap={_PREFIX: NAMESPACE} if namespace else None)
    element.set("domain", uuid)
    for name in _TEXTS:
        if value := getattr(record, name):
            element.set(name, value)
    element.set("on-loss", record.on_loss)
    if record.link_timeout:
        element.set("link-timeout", f"{record.link_timeout:g}")
    if record.renew:
        element.set("renew", "yes")
    if record.own_domain:
        etree.SubElement(element, f"{namespace}own-domain")
    for path in record.own_files:
        etree.SubElement(element, f"{namespace}own-file", path=path)
    return element
