# SPDX-License-Identifier: GPL-2.0-or-later
"""What in a domain's XML cannot be gated or rolled back, and the fix for it.

This only tells early, and in libvirt's terms. QEMU decides (admit.c), also at hotplug.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from lxml import etree

from specvm.virt.document import Element, attribute, child, remove

_PAST_GATE = "past the output gate"
_UNKNOWN = "cannot be gated or rolled back"


@dataclass(frozen=True)
class Problem:
    """`mend` makes the fix, if that is harmless. The domain starts without one that is minor."""

    device: str
    reason: str
    fix: str
    mend: Callable[[], object] | None = None
    minor: bool = False
    outcome: str = ""  # what to say after `mend`, if the rest of the fix is up to the guest


# Devices that are refused whatever their model.
_REFUSED = {
    "hostdev": ("is real hardware, which cannot be held or rolled back", "Use an emulated device"),
    "filesystem": ("shares files with the host past the journal", "Use a disk"),
    "vsock": (f"sends {_PAST_GATE}", "Use a virtio <channel>"),
    "shmem": (f"shares memory {_PAST_GATE}", "Remove the <shmem>"),
    "smartcard": (f"talks to a card {_PAST_GATE}", "Remove the <smartcard>"),
    "iommu": (_UNKNOWN, "Remove the <iommu>"),
    "crypto": (_UNKNOWN, "Remove the <crypto>"),
    "pstore": (_UNKNOWN, "Remove the <pstore>"),
}

# For each kind of device: where the XML says which it is, and the supported values. The first
# is the one to suggest, and a device that leaves the choice to libvirt passes.
_UART_BACKENDS = "pty unix tcp udp file pipe null stdio vc spicevmc spiceport"
_VIRTIO = "virtio virtio-transitional virtio-non-transitional"
_CHOICES = {
    "disk": [
        (".", "type", "file block network volume"),
        (".", "device", "disk cdrom floppy"),
        ("target", "bus", "virtio scsi sata ide fdc nvme"),
        ("driver", "type", "qcow2 raw luks"),
        ("source", "protocol", "nbd"),
    ],
    "interface": [
        (".", "type", "bridge network direct ethernet user server client mcast udp null"),
        ("model", "type", f"{_VIRTIO} e1000 e1000e igb rtl8139"),
    ],
    "serial": [
        (".", "type", _UART_BACKENDS),
        ("target", "type", "isa-serial pci-serial isa-debug"),
    ],
    "parallel": [(".", "type", _UART_BACKENDS)],
    "channel": [(".", "type", _UART_BACKENDS), ("target", "type", "virtio")],
    "console": [(".", "type", _UART_BACKENDS)],
    "input": [(".", "bus", "usb ps2 virtio"), (".", "type", "tablet mouse keyboard")],
    "memory": [(".", "model", "dimm")],
    "graphics": [(".", "type", "spice vnc"), ("gl", "enable", "no")],
    "video": [
        ("model", "type", "vga virtio bochs none qxl"),
        ("model", "blob", "off"),
        ("model/acceleration", "accel3d", "no"),
        ("driver", "name", "qemu"),
    ],
    "sound": [(".", "model", "ich9 ich6 ac97")],
    "audio": [(".", "type", "spice none file")],
    "tpm": [("backend", "type", "emulator external"), (".", "model", "tpm-crb tpm-tis")],
    "watchdog": [(".", "model", "i6300esb itco")],
    "controller": [(".", "type", "pci usb sata scsi ide fdc nvme virtio-serial isa")],
}
_CONTROLLER_MODELS = {
    "scsi": "virtio-scsi virtio-transitional virtio-non-transitional",
    "usb": "qemu-xhci nec-xhci ehci ich9-ehci1 ich9-uhci1 ich9-uhci2 ich9-uhci3 piix3-uhci "
    "piix4-uhci none",
    "pci": "pcie-root-port pcie-root pci-root pci-bridge pcie-to-pci-bridge dmi-to-pci-bridge",
}


def problems(root: Element, rollback: bool = True) -> list[Problem]:
    found = [*_machine_problems(root), *_memory_problems(root, rollback)]
    for device in root.findall("devices/*"):
        found += _device_problems(root, device)
    return found


def _machine_problems(root: Element) -> Iterator[Problem]:
    if (kind := root.get("type")) not in ("kvm", "qemu"):
        yield Problem(f"domain type '{kind}'", "is not QEMU's", "Use type='kvm'")
    if (arch := attribute(root, "os/type", "arch", "x86_64")) not in ("x86_64", "i686"):
        yield Problem(f"architecture '{arch}'", "is not supported", "Use an x86-64 guest")
    elif not (machine := attribute(root, "os/type", "machine", "pc")).startswith(("pc", "q35")):
        yield Problem(f"machine '{machine}'", "is not supported", "Use machine='q35'")
    if root.find("launchSecurity") is not None:
        yield Problem("launchSecurity", "hides the guest's state from QEMU", "Remove it")
    if root.find("genid") is None and root.find("features/acpi") is not None:
        yield Problem(
            "generation ID",
            "is missing, so the guest's services cannot know to reseed after a rollback",
            "Add <genid/>",
            lambda: root.insert(2, etree.Element("genid")),
            minor=True,
            outcome="Added a generation ID. With a vmgenid driver, which Debian 12's cloud kernel "
            "lacks, the guest reseeds its random numbers just after a rollback. 'specvm try' "
            "reseeds any Linux by itself.",
        )


def _memory_problems(root: Element, rollback: bool) -> Iterator[Problem]:
    def has(path: str) -> bool:
        return root.find(path) is not None

    def access(mode: str) -> bool:
        places = (
            "memoryBacking/access[@mode",
            "cpu/numa/cell[@memAccess",
            "devices/memory[@access",
        )
        return any(has(f"{place}='{mode}']") for place in places)

    pages = root.findall("memoryBacking/hugepages/page")
    is_all_huge = has("memoryBacking/hugepages") and (
        not all(page.get("nodeset") for page in pages)
        or len(pages) in (0, len(root.findall("cpu/numa/cell")))
    )
    source = attribute(root, "memoryBacking/source", "type")
    unsaved, fix = "cannot be rolled back", "Remove it, or use --no-rollback"
    if access("shared"):
        yield Problem("shared memory", f"can be read {_PAST_GATE}", "Remove the mode 'shared'")
    elif rollback and not is_all_huge and source in ("file", "memfd"):
        yield Problem(f"memoryBacking source '{source}'", unsaved, fix)
    elif rollback and not is_all_huge and access("private"):
        yield Problem("memory access 'private'", f"puts RAM in a file, which {unsaved}", fix)
    elif source == "memfd" and not has("memoryBacking/access[@mode='private']"):
        yield Problem(
            "memoryBacking source 'memfd'",
            f"is shared by default, and can be read {_PAST_GATE}",
            "Add <access mode='private'/>",
            lambda: child(child(root, "memoryBacking"), "access").set("mode", "private"),
        )
    if rollback and has("memoryBacking/locked"):
        yield Problem("memoryBacking locked", unsaved, fix)


def _device_problems(root: Element, device: Element) -> Iterator[Problem]:
    tag, name = str(device.tag), _name(device)
    if tag in _REFUSED:
        yield Problem(name, *_REFUSED[tag])
        return
    choices = _CHOICES.get(tag, [])
    if tag == "controller" and (models := _CONTROLLER_MODELS.get(device.get("type", ""))):
        choices = [(".", "model", models)]
    for path, key, supported in choices:
        value = attribute(device, path, key)
        if value and value not in supported.split():
            element = tag if path == "." else path.rpartition("/")[2]
            what = f"{name}: {key if path == '.' else f'{element} {key}'} '{value}'"
            yield Problem(
                what, "is not supported", f"Use <{element} {key}='{supported.split()[0]}'/>"
            )
            return
    yield from _special_problems(root, device, name)


def _special_problems(root: Element, device: Element, name: str) -> Iterator[Problem]:
    match device.tag:
        case "redirdev":
            reason = f"is USB redirection, which talks to real devices {_PAST_GATE}"
            yield Problem(name, reason, "Remove the <redirdev>", partial(remove, device))
        case "video" if attribute(device, "model", "type") == "qxl":
            primary = root.find("devices/video/model[@primary='yes']/..")
            is_primary = device is (root.find("devices/video") if primary is None else primary)
            # Only virtio can be a further card.
            model = "vga" if is_primary else "virtio"
            fix, mend = f"Use <model type='{model}'/>", partial(_replace_qxl, device, model)
            yield Problem(f"{name}: model 'qxl'", f"draws {_PAST_GATE}", fix, mend)
        case "disk" if device.find("shareable") is not None and device.find("readonly") is None:
            reason = "is shareable, but others would not see the writes in the journal"
            yield Problem(name, reason, "Remove <shareable/>, or add <readonly/>")
        case "disk" if device.find("transient") is not None:
            reason = "is transient, so after a crash the journal would miss its image"
            yield Problem(name, reason, "Remove <transient/>, and fail a speculation instead")
        case "interface" if device.find("teaming") is not None:
            yield Problem(name, "lets the guest plug in another NIC", "Remove <teaming>")


def _replace_qxl(video: Element, kind: str) -> None:
    model = child(video, "model")
    model.set("type", kind)
    framebuffer = model.get("vgamem")
    for key in ("ram", "vram", "vram64", "vgamem"):
        if key in model.attrib:
            del model.attrib[key]
    if kind == "vga":
        model.set("heads", "1")
        model.set("vram", framebuffer or "16384")


def _name(device: Element) -> str:
    """As virsh's commands know it, or else by its number among several."""
    if device.tag == "controller":
        return f"{device.get('type')} controller {device.get('index', '0')}"
    label = (
        attribute(device, "mac", "address")
        or attribute(device, "target", "dev")
        or attribute(device, "target", "name")
        or attribute(device, "target", "dir")
    )
    parent = device.getparent()
    siblings = [] if parent is None else parent.findall(str(device.tag))
    if not label and len(siblings) > 1:
        label = str(siblings.index(device))
    return f"{device.tag!s} {label}".rstrip()
