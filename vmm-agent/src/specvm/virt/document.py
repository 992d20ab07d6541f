# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain's XML as a tree. What we do not understand stays as it is."""

import copy
from collections.abc import Sequence
from typing import TypeAlias

import libvirt
from lxml import etree

from specvm.errors import DomainError
from specvm.locations import FORK_FOLDER_SUFFIX

Element: TypeAlias = etree._Element

QEMU = "http://libvirt.org/schemas/domain/qemu/1.0"
SPECVM = "urn:specvm:domain:1"
# Of what protection/record.py keeps in <metadata>.
PROTECTION = "urn:specvm:protection:1"
LEDGER = "urn:specvm:ledger:1"

_COMMAND_LINE = f"{{{QEMU}}}commandline"
_ARGUMENT = f"{{{QEMU}}}arg"


def parse(text: str | bytes, source: str = "libvirt's XML") -> Element:
    parser = etree.XMLParser(remove_blank_text=True, resolve_entities=False, no_network=True)
    try:
        return etree.fromstring(text.encode() if isinstance(text, str) else text, parser)
    except etree.XMLSyntaxError as error:
        raise DomainError(f"{source} is not well-formed XML: {error.msg}. Mend that.") from None


def serialize(element: Element) -> str:
    return etree.tostring(element, encoding="unicode", pretty_print=True, with_tail=False)


def clone(element: Element) -> Element:
    return copy.deepcopy(element)


def definition(domain: libvirt.virDomain) -> Element:
    """What the domain's next start will use, passwords included."""
    return parse(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE))


def write_metadata(
    domain: libvirt.virDomain, prefix: str, namespace: str, element: Element | None
) -> None:
    flags = libvirt.VIR_DOMAIN_AFFECT_LIVE if domain.isActive() else 0
    flags |= libvirt.VIR_DOMAIN_AFFECT_CONFIG if domain.isPersistent() else 0
    text = None if element is None else serialize(element)
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, text, prefix, namespace, flags)
    # Autostart may have come in between, with a copy of the old definition.
    if not flags & libvirt.VIR_DOMAIN_AFFECT_LIVE and domain.isActive():
        write_metadata(domain, prefix, namespace, element)


def child(parent: Element, tag: str) -> Element:
    """The first child with that tag, which is added if there is none."""
    found = parent.find(tag)
    return etree.SubElement(parent, tag) if found is None else found


def attribute(element: Element, path: str, name: str, default: str = "") -> str:
    """An attribute of the first element at `path`."""
    found = element.find(path)
    return default if found is None else found.get(name, default)


def remove(element: Element) -> None:
    if (parent := element.getparent()) is not None:
        parent.remove(element)


def arguments(root: Element) -> list[str]:
    """What <qemu:commandline> adds to QEMU's command line."""
    return [each.get("value", "") for each in root.iterfind(f"{_COMMAND_LINE}/{_ARGUMENT}")]


def set_arguments(root: Element, words: Sequence[str]) -> None:
    command_line = root.find(_COMMAND_LINE)
    if command_line is None:
        command_line = etree.SubElement(root, _COMMAND_LINE, nsmap={"qemu": QEMU})
    for old in command_line.findall(_ARGUMENT):
        command_line.remove(old)
    for index, word in enumerate(words):
        command_line.insert(index, etree.Element(_ARGUMENT, value=word))
    if not len(command_line):
        root.remove(command_line)
    # libvirt looks for the declaration on the root.
    kept = [prefix for each in root.iter(etree.Element) for prefix in each.nsmap if prefix]
    etree.cleanup_namespaces(root, top_nsmap={"qemu": QEMU}, keep_ns_prefixes=kept)


def fork_folder(root: Element) -> str | None:
    """The folder that was made for the domain, if that is a fork."""
    folder = attribute(root, f"{_COMMAND_LINE}/{{{QEMU}}}env[@name='TMPDIR']", "value")
    is_own = folder.endswith(f"/libvirt-{root.findtext('uuid')}{FORK_FOLDER_SUFFIX}")
    return folder if is_own else None


def writable_disks(root: Element) -> list[Element]:
    """The <disk> elements that go through the journal."""
    return [
        disk
        for disk in root.iterfind("devices/disk")
        if disk.find("readonly") is None
        and disk.get("device") != "cdrom"
        and disk.find("source") is not None
    ]
