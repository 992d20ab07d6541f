# SPDX-License-Identifier: GPL-2.0-or-later
"""The VM's hardware, as QEMU's command line. Every path in it is absolute, and stays valid."""

import json
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from specvm.cloud.folder import MONITORS, Folder, Record, write
from specvm.cloud.seed import MAC_ADDRESS
from specvm.cloud.settings import Forward
from specvm.errors import Error
from specvm.guest.port import PORT_NAME
from specvm.locations import find_qemu
from specvm.qemu.bare import SANDBOX
from specvm.qemu.options import escape

DISK_NODE = "disk"

_LOOPBACK = "127.0.0.1"
# Where a distribution describes its firmware, as in QEMU's docs/interop/firmware.json.
_DESCRIPTIONS = Path("/usr/share/qemu/firmware")


def why_not_kvm() -> str | None:
    from specvm.doctor.host import examine_kernel

    kvm = next(each for each in examine_kernel(Path("/")) if each.check == "kvm")
    return None if kvm.level == "ok" else f"{kvm.message}. {kvm.fix}"


def _uefi_files() -> Iterator[tuple[bytes, bytes]]:
    for path in sorted(_DESCRIPTIONS.glob("*.json")):
        with suppress(OSError, ValueError, LookupError):
            about = json.loads(path.read_bytes())
            files = [about["mapping"][part] for part in ("executable", "nvram-template")]
            if (
                any(target["architecture"] == "x86_64" for target in about["targets"])
                and not {"secure-boot", "requires-smm"} & set(about["features"])
                and all(file["format"] == "raw" for file in files)
            ):
                code, variables = (Path(file["filename"]).read_bytes() for file in files)
                yield code, variables


def copy_uefi(folder: Folder) -> None:
    """The code too, since that of a later package may not fit the variables."""
    if not folder.uefi_variables.exists():
        if not (files := next(_uefi_files(), None)):
            raise Error(f"{folder.name}: this host has no UEFI firmware. Install ovmf.")
        write(folder.uefi_code, files[0])
        write(folder.uefi_variables, files[1])


def check_free(forward: Forward) -> Forward:
    """For the host's port 0, it picks one."""
    is_tcp = forward.protocol == "tcp"
    with socket.socket(type=socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_tcp)
        try:
            probe.bind((_LOOPBACK, forward.host))
        except OSError as error:
            raise Error(
                f"cannot listen on {_LOOPBACK}:{forward.host}: {error.strerror}. "
                "Forward another port of the host, from 1024 up."
            ) from None
        return Forward(forward.protocol, probe.getsockname()[1], forward.guest)


def _node(name: str, format: str, path: Path, **options: object) -> list[str]:
    file = {"driver": "file", "filename": str(path)}
    return ["-blockdev", json.dumps({"node-name": name, "driver": format, "file": file, **options})]


def _disks(folder: Folder, image_format: str, uefi: bool) -> list[str]:
    read_only: dict[str, object] = {"read-only": True}
    # Whatever the image's header may say by now.
    alone = {"backing": None} if image_format == "qcow2" else {}
    words = _node("image", image_format, folder.image, **read_only, **alone)
    words += _node(DISK_NODE, "qcow2", folder.disk, backing="image", discard="unmap")
    words += ["-device", f"virtio-blk-pci,id=root,drive={DISK_NODE},bootindex=0"]
    # Not a CD-ROM, for which a cloud kernel may have no driver.
    words += _node("seed", "raw", folder.seed, **read_only)
    words += ["-device", "virtio-blk-pci,id=cidata,drive=seed"]
    if uefi:
        words += _node("uefi-code", "raw", folder.uefi_code, **read_only)
        words += _node("uefi-variables", "raw", folder.uefi_variables)
        words += ["-machine", "pflash0=uefi-code,pflash1=uefi-variables"]
    return words


def console_option(folder: Folder) -> str:
    """No other QEMU has this word."""
    return f"file,id=console,path={escape(folder.console)}"


def command_line(
    folder: Folder, record: Record, image_format: str, ssh: Forward, kvm: bool
) -> list[str]:
    settings = record.settings
    words = [str(find_qemu()), "-name", folder.name, "-uuid", record.id]
    words += ["-nodefaults", "-no-user-config", "-display", "none"]
    words += SANDBOX
    # Without graphics, the BIOS writes to the console too.
    words += ["-machine", "q35,graphics=off"]
    words += ["-accel", "kvm", "-cpu", "host"] if kvm else ["-accel", "tcg", "-cpu", "max,la57=off"]
    words += ["-smp", str(settings.cpus), "-m", f"{settings.memory >> 20}M"]
    words += ["-object", f"speculation,id=spec,allow=qga,journal={escape(folder.journal)}"]
    words += _disks(folder, image_format, settings.uefi)

    network = f"user,id=net,ipv6=off,restrict={'on' if settings.offline else 'off'}"
    for each in (ssh, *settings.forward):
        network += f",hostfwd={each.protocol}:{_LOOPBACK}:{each.host}-:{each.guest}"
    words += ["-netdev", network]
    words += ["-device", f"virtio-net-pci,id=nic,netdev=net,mac={MAC_ADDRESS},romfile="]

    words += ["-chardev", console_option(folder), "-device", "isa-serial,chardev=console"]
    for name in ("qga", *MONITORS):
        path = escape(folder.socket(name))
        words += ["-chardev", f"socket,id={name},path={path},server=on,wait=off"]
    for name in MONITORS:
        words += ["-mon", f"chardev={name},mode=control"]
    words += ["-device", "virtio-serial-pci"]
    words += ["-device", f"virtserialport,chardev=qga,name={PORT_NAME}"]
    # A GRUB that is set up for graphics, as Debian's is, may not boot without a card.
    for device in ("VGA", "virtio-rng-pci", "vmgenid"):
        words += ["-device", device]
    return words
