# SPDX-License-Identifier: GPL-2.0-or-later
"""What in a domain's XML cannot be gated or rolled back, and the fix for it.

This only tells early, and in libvirt's terms. QEMU decides (admit.c), also at hotplug.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from lxml import etree

from specvm.domains import machines
from specvm.virt.document import Element, attribute, child, remove
from specvm.virt.settings import Settings, options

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
}
# Devices that a guest can do without, so `enable` removes them.
_REMOVED = {
    "redirdev": f"is USB redirection, which talks to real devices {_PAST_GATE}",
    "smartcard": f"talks to a card {_PAST_GATE}",
}
# Devices that pass whatever their model. One that is named nowhere here is refused.
_HARMLESS = ("emulator", "hub", "lease", "memballoon", "panic", "redirfilter", "rng")
# Video cards whose guests also drive a standard VGA, so `enable` puts that in their place.
_REPLACED = {
    "qxl": f"draws {_PAST_GATE}",
    "cirrus": "does not save all its state",
    "vmvga": _UNKNOWN,
}

# For each kind of device: where the XML says which it is, and the supported values. The first
# is the one to suggest, and a device that leaves the choice to libvirt passes.
_UART_BACKENDS = "pty unix tcp udp file pipe null stdio vc spicevmc spiceport"
_VIRTIO = "virtio virtio-transitional virtio-non-transitional"
_STORAGE = "file block network volume"
_FORMATS = "qcow2 raw luks"
_PROTOCOLS = "nbd rbd iscsi"
_CHOICES = {
    "disk": [
        (".", "type", _STORAGE),
        (".", "device", "disk cdrom floppy"),
        ("target", "bus", "virtio scsi sata ide fdc nvme"),
        ("driver", "type", _FORMATS),
        (".//source", "protocol", _PROTOCOLS),
        (".//encryption", "engine", "qemu"),
        (".//backingStore", "type", _STORAGE),
        (".//backingStore/format", "type", _FORMATS),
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
        ("model", "type", f"vga virtio bochs none {' '.join(_REPLACED)}"),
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


def problems(root: Element, settings: Settings) -> list[Problem]:
    found = [*_machine_problems(root), *_memory_problems(root, settings)]
    for device in root.findall("devices/*"):
        found += _device_problems(root, device)
    return [*found, *_implied_problems(root)]


def unjudged_devices(root: Element) -> list[str]:
    """The types that <qemu:commandline> adds."""
    return [kind for _, kind, _ in options(root, "-device") if kind != "specvm-pci"]


def _machine_problems(root: Element) -> Iterator[Problem]:
    if (kind := root.get("type")) not in ("kvm", "qemu"):
        yield Problem(f"domain type '{kind}'", "is not QEMU's", "Use type='kvm'")
    if (arch := attribute(root, "os/type", "arch", "x86_64")) not in ("x86_64", "i686"):
        yield Problem(f"architecture '{arch}'", "is not supported", "Use an x86-64 guest")
    elif (machine := attribute(root, "os/type", "machine", "pc")) not in machines.KNOWN:
        name, nearest = f"machine '{machine}'", machines.nearest(machine)
        if nearest is None:
            yield Problem(name, "is not supported", "Use machine='q35'")
        else:
            mend = partial(child(child(root, "os"), "type").set, "machine", nearest)
            yield Problem(name, "is unknown to specvm's QEMU", f"Use machine='{nearest}'", mend)
    if root.find("launchSecurity") is not None:
        yield Problem("launchSecurity", "hides the guest's state from QEMU", "Remove it")
    is_old = attribute(root, "os/type", "machine").endswith(machines.WITHOUT_GENERATION_ID)
    if root.find("genid") is None and root.find("features/acpi") is not None and not is_old:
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


def _memory_problems(root: Element, settings: Settings) -> Iterator[Problem]:
    def has(path: str) -> bool:
        return root.find(path) is not None

    def access(mode: str) -> bool:
        places = (
            "memoryBacking/access[@mode",
            "cpu/numa/cell[@memAccess",
            "devices/memory[@access",
        )
        return any(has(f"{place}='{mode}']") for place in places)

    rollback = settings.rollback or settings.uses_module
    if settings.uses_module and (
        has("memoryBacking/hugepages") or has("devices/memory/source/pagesize")
    ):
        yield Problem("huge pages", "cannot be the module's RAM", "Use --ram-backend portable")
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


def _implied_problems(root: Element) -> Iterator[Problem]:
    """Devices that libvirt adds as it defines the domain."""
    if root.find("devices/graphics") is not None and root.find("devices/video") is None:
        yield Problem(
            "graphics",
            f"has no <video>, so libvirt adds model 'cirrus', which {_REPLACED['cirrus']}",
            "Add <video><model type='vga'/></video>",
            lambda: _replace_video(child(child(root, "devices"), "video"), "vga"),
        )
    present = {each.get("index", "0") for each in root.iterfind("devices/controller[@type='scsi']")}
    for index in sorted(_scsi_controllers_in_use(root) - present):
        reason = "is missing, so libvirt adds model 'lsilogic', which is not supported"
        fix = f"Add <controller type='scsi' index='{index}' model='virtio-scsi'/>"
        yield Problem(f"scsi controller {index}", reason, fix)


def _scsi_controllers_in_use(root: Element) -> set[str]:
    def is_scsi(disk: Element) -> bool:
        implied = "scsi" if attribute(disk, "target", "dev").startswith("sd") else ""
        return attribute(disk, "target", "bus", implied) == "scsi"

    disks = filter(is_scsi, root.iterfind("devices/disk"))
    return {attribute(disk, "address", "controller", "0") for disk in disks}


def _device_problems(root: Element, device: Element) -> Iterator[Problem]:
    tag, name = str(device.tag), _name(device)
    if tag in _REMOVED:
        yield Problem(name, _REMOVED[tag], f"Remove the <{tag}>", partial(remove, device))
    elif tag not in _CHOICES and tag not in _HARMLESS:
        yield Problem(name, *_REFUSED.get(tag, (_UNKNOWN, f"Remove the <{tag}>")))
    elif problem := _choice_problem(device, name):
        if tag == "controller" and _is_spare(root, device):
            problem = replace(problem, fix="Remove it", mend=partial(remove, device))
        yield problem
    else:
        yield from _special_problems(root, device, name)


def _is_spare(root: Element, controller: Element) -> bool:
    """Whether nothing that stays is plugged into it."""
    if controller.get("type") == "scsi":
        return controller.get("index", "0") not in _scsi_controllers_in_use(root)
    return controller.get("type") == "ccid"


def _choice_problem(device: Element, name: str) -> Problem | None:
    tag = str(device.tag)
    choices = _CHOICES.get(tag, [])
    if tag == "controller" and (models := _CONTROLLER_MODELS.get(device.get("type", ""))):
        choices = [(".", "model", models)]
    for path, key, supported in choices:
        for element in device.iterfind(path):
            default = "lsilogic" if (tag, device.get("type")) == ("controller", "scsi") else ""
            value = element.get(key, default)
            if value and value not in supported.split():
                what = f"{name}: {key if path == '.' else f'{element.tag!s} {key}'} '{value}'"
                fix = f"Use <{element.tag!s} {key}='{supported.split()[0]}'/>"
                return Problem(what, "is not supported", fix)
    return None


def _special_problems(root: Element, device: Element, name: str) -> Iterator[Problem]:
    match device.tag:
        case "video" if (old := attribute(device, "model", "type", "cirrus")) in _REPLACED:
            primary = root.find("devices/video/model[@primary='yes']/..")
            is_primary = device is (root.find("devices/video") if primary is None else primary)
            # Only virtio can be a further card.
            model = "vga" if is_primary else "virtio"
            fix, mend = f"Use <model type='{model}'/>", partial(_replace_video, device, model)
            yield Problem(f"{name}: model '{old}'", _REPLACED[old], fix, mend)
        case "disk" if device.find("shareable") is not None and device.find("readonly") is None:
            reason = "is shareable, but others would not see the writes in the journal"
            yield Problem(name, reason, "Remove <shareable/>, or add <readonly/>")
        case "disk" if device.find("transient") is not None:
            reason = "is transient, so after a crash the journal would miss its image"
            yield Problem(name, reason, "Remove <transient/>, and fail a speculation instead")
        case "interface" if device.find("teaming") is not None:
            yield Problem(name, "lets the guest plug in another NIC", "Remove <teaming>")


def _replace_video(video: Element, kind: str) -> None:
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
