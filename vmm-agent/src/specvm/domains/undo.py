# SPDX-License-Identifier: GPL-2.0-or-later
"""The record from which `disable` gives back the XML as it was before `enable`.

It lists the elements that differ, not the whole XML: later edits survive, and no password
gets into <metadata>, which every client may read. Nothing that keeps a VM safe is in it.
"""

import base64
import binascii
from itertools import zip_longest

from lxml import etree

from specvm.errors import DomainError
from specvm.virt.document import QEMU, SPECVM, Element, child, clone, parse, remove

_RECORD = f"{{{SPECVM}}}undo"
# Their children are recorded one by one.
_PARENTS = ("devices", "os")
_NOT_RECORDED = (*_PARENTS, "metadata", f"{{{QEMU}}}commandline")


def has_record(root: Element) -> bool:
    return root.find(f"metadata/{_RECORD}") is not None


def drop_record(root: Element) -> None:
    for record in root.findall(f"metadata/{_RECORD}"):
        remove(record)
    for metadata in root.findall("metadata"):
        if not len(metadata):
            remove(metadata)


def write_record(root: Element, original: Element) -> None:
    """Note in `root` how it differs from `original`."""
    changes = etree.Element("changes")
    for parent in (".", *_PARENTS):
        before, after = _units(original, parent), _units(root, parent)
        gone = [unit for text, unit in before.items() if text not in after]
        new = [unit for text, unit in after.items() if text not in before]
        for tag in dict.fromkeys(unit.tag for unit in gone + new):
            pairs = zip_longest(*([u for u in side if u.tag == tag] for side in (gone, new)))
            for pair in pairs:
                change = etree.SubElement(changes, "change", parent=parent)
                for side, unit in zip(("before", "after"), pair, strict=True):
                    if unit is not None:
                        etree.SubElement(change, side).append(clone(unit))
                if pair[0] is not None and tag == "controller":
                    change.set("place", str(original.findall("devices/controller").index(pair[0])))
    for old in root.findall(f"metadata/{_RECORD}"):
        remove(old)
    record = etree.SubElement(child(root, "metadata"), _RECORD, nsmap={"specvm": SPECVM})
    # Encoded, so that tools that search the XML for a device do not find a former one.
    record.text = base64.b64encode(etree.tostring(changes)).decode()


def revert(root: Element) -> None:
    """Take back each recorded change, unless that element has been edited since."""
    places = []
    for change in _read_record(root):
        parent = child(root, tag) if (tag := change.get("parent")) in _PARENTS else root
        before, after = change.find("before/*"), change.find("after/*")
        present = {_text(unit): unit for unit in parent.iterfind("*")}
        if after is None:
            if before is not None and _text(before) not in present:
                parent.append(_without_taken_address(before, parent))
        elif (current := present.get(_text(after))) is not None:
            if before is None:
                parent.remove(current)
            else:
                parent.replace(current, before)
        place = change.get("place", "")
        if before is not None and before.getparent() is parent and place.isdecimal():
            places.append((before, int(place)))
    # libvirt sorts all other devices by their kind.
    for unit, number in places:
        others = [each for each in root.iterfind("devices/controller") if each is not unit]
        if number < len(others):
            others[number].addprevious(unit)
        elif others:
            others[-1].addnext(unit)
    drop_record(root)


def _read_record(root: Element) -> list[Element]:
    text = root.findtext(f"metadata/{_RECORD}")
    try:
        return parse(base64.b64decode(text)).findall("change") if text else []
    except (binascii.Error, ValueError, DomainError):
        raise DomainError(
            f"{root.findtext('name')}: <specvm:undo> in its metadata is damaged. Remove that "
            "with 'virsh edit'; devices that were replaced will then stay so."
        ) from None


def _text(unit: Element) -> bytes:
    return etree.tostring(unit, method="c14n", exclusive=True)


def _units(root: Element, parent: str) -> dict[bytes, Element]:
    units = root.findall(f"{parent}/*")
    return {_text(unit): unit for unit in units if unit.tag not in _NOT_RECORDED}


def _without_taken_address(device: Element, devices: Element) -> Element:
    taken = {_text(address) for address in devices.iterfind("*/address")}
    for address in device.findall("address"):
        if _text(address) in taken:
            remove(address)
    return device
