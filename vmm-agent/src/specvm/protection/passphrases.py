# SPDX-License-Identifier: GPL-2.0-or-later
"""libvirt's secrets of encrypted disks and TPMs. Each goes from one host's store to the other's.

The standby has the primary's own, so that the passphrase which the operator has kept still
opens the disks after a failover.
"""

from collections.abc import Iterable

import libvirt
from lxml.builder import E

from specvm.errors import DomainError
from specvm.virt.document import Element, child, definition, parse, serialize

# The description of a secret that may be deleted with its last domain.
_COPY = "Copied here by specvm protect"


def secret_of(disk: Element) -> Element | None:
    """The reference to it. A disk counts as encrypted if any image of its chain is."""
    return disk.find(".//encryption/secret")


def tpm_secrets(root: Element) -> list[Element]:
    """References in the form that disks have."""
    found = root.iterfind("devices/tpm/backend/encryption[@secret]")
    return [E.secret(uuid=each.get("secret")) for each in found]


def encrypts_writes(disk: Element) -> bool:
    return any(disk.find(path) is not None for path in ("encryption", "source/encryption"))


def provide(
    ours: libvirt.virConnect, theirs: libvirt.virConnect, reference: Element, what: str
) -> str:
    """See that the other host has the secret, and return its UUID there."""
    if (existing := _find(theirs, reference)) is not None:
        return str(existing.UUIDString())
    original = _find(ours, reference)
    xml = None if original is None else parse(original.XMLDesc())
    if original is None or xml is None or xml.get("private") == "yes":
        why = "is private or gone"
    elif not (ours.isSecure() and theirs.isSecure()):
        why = "would cross the network in plain text"
    else:
        # An ephemeral one stays so, and is then in no file there either.
        child(xml, "description").text = _COPY
        passphrase = original.value()
        copy = theirs.secretDefineXML(serialize(xml))
        try:
            copy.setValue(passphrase)
        except BaseException:
            copy.undefine()
            raise
        return str(copy.UUIDString())
    raise DomainError(
        f"{what} is encrypted, and its secret {_name(reference)} {why}. Give "
        f"{theirs.getURI()} that secret too, with 'virsh secret-define' and 'secret-set-value'."
    )


def drop_copies(connection: libvirt.virConnect, uuids: Iterable[str]) -> None:
    """Delete those that `provide` has made, unless a domain needs them."""
    if not (unneeded := set(uuids)):
        return
    for domain in connection.listAllDomains():
        for root in (definition(domain), parse(domain.XMLDesc())):
            unneeded -= used_by(connection, root)
    for uuid in unneeded:
        secret = connection.secretLookupByUUIDString(uuid)
        if parse(secret.XMLDesc()).findtext("description") == _COPY:
            secret.undefine()


def used_by(connection: libvirt.virConnect, root: Element) -> set[str]:
    references = [*root.iterfind(".//encryption/secret"), *tpm_secrets(root)]
    found = (_find(connection, each) for each in references)
    return {secret.UUIDString() for secret in found if secret is not None}


def _name(reference: Element) -> str:
    return reference.get("uuid") or reference.get("usage", "")


def _find(connection: libvirt.virConnect, reference: Element) -> libvirt.virSecret | None:
    try:
        if reference.get("uuid"):
            return connection.secretLookupByUUIDString(_name(reference))
        return connection.secretLookupByUsage(
            libvirt.VIR_SECRET_USAGE_TYPE_VOLUME, _name(reference)
        )
    except libvirt.libvirtError as error:
        if error.get_error_code() != libvirt.VIR_ERR_NO_SECRET:
            raise
        return None
