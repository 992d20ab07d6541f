# SPDX-License-Identifier: GPL-2.0-or-later
"""The changes to a domain's XML that make it speculative, and their reverse."""

import difflib
import re

from lxml import etree
from lxml.builder import E

from specvm.domains import undo
from specvm.errors import DomainError
from specvm.qemu.options import format_option
from specvm.virt.document import Element, attribute, child, clone, serialize
from specvm.virt.settings import (
    TRUE,
    find_option,
    options,
    set_option,
    write_settings,
)

HINT_DEVICE = "specvm-pci"

_AGENT_PORT = "org.qemu.guest_agent.0"
_AGENT_ALIAS = "ua-specvm-agent"
# libvirt hands out slots from below, and does not know of the hint device.
_HINT_SLOTS = range(0x1E, 2, -1)


def allow_guest_agent(root: Element) -> tuple[str, bool]:
    """Return the id of the agent's chardev, and whether its channel had to be added.

    libvirt's own ids go by position, so `allow` could come to mean another channel.
    """
    channel = root.find(f"devices/channel/target[@name='{_AGENT_PORT}']/..")
    added = channel is None
    if channel is None:
        channel = E.channel(E.target(type="virtio", name=_AGENT_PORT), type="unix")
        child(root, "devices").append(channel)
    if not attribute(channel, "alias", "name").startswith("ua-"):
        child(channel, "alias").set("name", _AGENT_ALIAS)
    return f"char{attribute(channel, 'alias', 'name')}", added


def channel_ids(root: Element) -> dict[str, str]:
    """For each name that `allow` takes from a person, QEMU's id of that channel."""
    ids = {"display": "display"} if root.find("devices/graphics") is not None else {}
    for tag, stem, prefix in (
        ("interface", "net", "host"),
        ("serial", "serial", "char"),
        ("parallel", "parallel", "char"),
        ("console", "console", "char"),
        ("channel", "channel", "char"),
    ):
        for index, device in enumerate(root.iterfind(f"devices/{tag}")):
            if tag == "console" and attribute(device, "target", "type") != "virtio":
                continue  # only another name of the first serial port
            alias = attribute(device, "alias", "name", f"{stem}{index}")
            ids |= {alias: prefix + alias, prefix + alias: prefix + alias}
    return ids


def set_hint_device(root: Element, wanted: bool) -> bool:
    """Returns whether that was a change."""
    if wanted == (find_option(root, "-device", HINT_DEVICE) is not None):
        return False
    value = None
    if wanted:
        bus = "pcie.0" if "q35" in attribute(root, "os/type", "machine") else "pci.0"
        place = [("id", "specvm-hints"), ("bus", bus), ("addr", f"{_free_slot(root):#x}")]
        value = format_option(HINT_DEVICE, place)
    set_option(root, "-device", HINT_DEVICE, value)
    return True


def has_predictions(root: Element) -> bool:
    return dict(find_option(root, "-device", HINT_DEVICE) or ()).get("predictions") in TRUE


def set_predictions(root: Element, wanted: bool) -> bool:
    """Returns whether that was a change."""
    if wanted == has_predictions(root):
        return False
    if (pairs := find_option(root, "-device", HINT_DEVICE)) is None:
        raise DomainError(
            f"{root.findtext('name')}: predictions need the hint device. Leave out --no-hints."
        )
    pairs = [pair for pair in pairs if pair[0] != "predictions"] + [("predictions", "on")] * wanted
    set_option(root, "-device", HINT_DEVICE, format_option(HINT_DEVICE, pairs))
    return True


def _free_slot(root: Element) -> int:
    taken = {
        int(address.get("slot", "0"), 0)
        for address in root.iterfind("devices/*/address[@type='pci']")
        if not int(address.get("bus", "0"), 0)
    }
    for _, _, pairs in options(root, "-device"):
        if slot := re.match(r"(?:0x)?([0-9a-f]+)", dict(pairs).get("addr", ""), re.IGNORECASE):
            taken.add(int(slot[1], 16))
    for free in _HINT_SLOTS:
        if free not in taken:
            return free
    raise DomainError(
        f"{root.findtext('name')}: no PCI slot is free for the hint device. Use --no-hints."
    )


def plain(root: Element, system_emulator: str | None) -> Element:
    """The XML of a speculative domain as it was before."""
    original = clone(root)
    if undo.has_record(original):
        undo.revert(original)
    elif system_emulator:
        child(child(original, "devices"), "emulator").text = system_emulator
    set_hint_device(original, False)
    write_settings(original, None)
    return original


def difference(before: Element, after: Element) -> str:
    """A unified diff for people: without passwords, and without the record for `disable`."""

    def lines(root: Element) -> list[str]:
        shown = clone(root)
        undo.drop_record(shown)
        for secret in shown.iterfind(".//*[@passwd]"):
            secret.set("passwd", "...")
        etree.cleanup_namespaces(shown)
        return serialize(shown).splitlines()

    name = before.findtext("name", "")
    return "\n".join(difflib.unified_diff(lines(before), lines(after), name, name, lineterm=""))
