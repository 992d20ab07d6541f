# SPDX-License-Identifier: GPL-2.0-or-later
"""A stand-in for Debian's "genericcloud" image: GRUB, cloud-init and sshd, and no guest agent."""

from pathlib import Path

from lab.cache import cached
from lab.guests.debian import BOOTSTRAP, fill_image, host_suite
from lab.host import run
from lab.packages import mirror

_IMAGE_BYTES = 2 << 30
_PACKAGES = (
    "linux-image-cloud-amd64,grub-pc-bin,grub-efi-amd64-bin,mtools,systemd-sysv,udev,dbus,"
    "systemd-resolved,netplan.io,cloud-init,cloud-guest-utils,fdisk,e2fsprogs,openssh-server,sudo"
)


def cloud_image() -> Path:
    """The qcow2 image. It is shared, and read-only."""
    script = Path(__file__).with_name("build-image.sh")
    suite = host_suite()

    def build(folder: Path) -> None:
        raw, image = folder / "disk.raw", folder / "debian-cloud.qcow2"
        fill_image(raw, _IMAGE_BYTES, lambda file: [script, file, suite, mirror(), _PACKAGES])
        run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, image)
        image.chmod(0o444)
        raw.unlink()

    inputs: list[str | Path] = [script, BOOTSTRAP, suite, _PACKAGES, str(_IMAGE_BYTES)]
    return cached("debian-cloud", inputs, build) / "debian-cloud.qcow2"
