# SPDX-License-Identifier: GPL-2.0-or-later
"""The large guest: Debian with systemd, sshd, PostgreSQL and storage benchmarks.

    machine = Machine(memory_mib=1024, devices=[root_disk(folder), Nic("net", forward=[5432])])
    with boot_debian(machine) as vm:
        vm.agent.run("psql -U postgres -c 'select 1'")

PostgreSQL trusts every client. The agent is the small guest's, and runs as root.
"""

import functools
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lab.cache import cached
from lab.host import PATIENCE, REPOSITORY, run
from lab.machines.devices import Disk
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.packages import mirror

SSH_PORT = 22
POSTGRES_PORT = 5432

_GUEST = Path(__file__).parent / "debian-guest"
_IMAGE_BYTES = 2 << 30
_LARGER_IMAGE_BYTES = 3 << 30
_PACKAGES = (
    "systemd-sysv,openssh-server,postgresql,iproute2,procps,"
    "e2fsprogs,fio,postmark,python3-minimal,sqlite3"
)
BOOTSTRAP = Path(__file__).with_name("bootstrap.sh")


def host_suite() -> str:
    host = platform.freedesktop_os_release()
    return host.get("VERSION_CODENAME", "stable") if host["ID"] == "debian" else "stable"


def image() -> Path:
    """The raw, sparse ext4 image. It is shared: copy it, or use `root_disk`."""
    script = _GUEST / "build-image.sh"
    suite = host_suite()

    def build(folder: Path) -> None:
        fill_image(
            folder / "root.img",
            _IMAGE_BYTES,
            lambda file: [script, file, suite, mirror(), _PACKAGES],
        )

    inputs: list[str | Path] = [script, BOOTSTRAP, suite, _PACKAGES, str(_IMAGE_BYTES)]
    return cached("debian", inputs, build) / "root.img"


@functools.cache
def dkms_package(part: str) -> Path:
    """The package of that folder of the checkout. Its content is beside it, in "files"."""
    script = REPOSITORY / "scripts/build-dkms-deb.sh"
    sources = sorted(path for path in (REPOSITORY / part).rglob("*") if path.is_file())
    names = [str(path.relative_to(REPOSITORY)) for path in sources]

    def build(folder: Path) -> None:
        run(script, part, folder)
        run("dpkg-deb", "--extract", next(folder.glob("*.deb")), folder / "files")

    return next(cached("guest-deb", [script, *names, *sources], build).glob("*.deb"))


def image_with(package: Path, besides: Sequence[str]) -> Path:
    """As `image`, after apt has installed that file and the named packages."""
    script = _GUEST / "install.sh"
    inputs = [image(), package]

    def build(folder: Path) -> None:
        fill_image(
            folder / "root.img",
            _LARGER_IMAGE_BYTES,
            lambda file: ["unshare", "--mount", script, file, *inputs, *besides],
        )

    return cached("debian-tools", [script, *map(str, inputs), *besides], build) / "root.img"


def fill_image(file: Path, size: int, command: Callable[[Path], Sequence[str | Path]]) -> None:
    """Make a read-only image with a command that needs root."""
    # Made by us, so that it stays ours when root fills it.
    file.touch()
    os.truncate(file, size)
    sudo = ["sudo", "--preserve-env=http_proxy,https_proxy"] if os.geteuid() else []
    run(*sudo, *command(file))
    file.chmod(0o444)


def root_disk(folder: Path, base: Path | None = None) -> Disk:
    """A new disk in `folder` that starts as the image, or `base`, and keeps only its changes."""
    path = folder.absolute() / "root.qcow2"
    run("qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", base or image(), path)
    return Disk("root", path, "qcow2")


@contextmanager
def boot_debian(machine: Machine, *, root: str = "/dev/vda") -> Iterator[LabVM]:
    """Boot Debian from the disk `root`, and enter the block once its services are up.

    The machine's `files` are copied onto that disk.
    """
    files = {f"files/{name.lstrip('/')}": path for name, path in machine.files.items()}
    machine = replace(
        machine,
        modules=["crc32c_generic", "ext4", *machine.modules],
        files={"init": _GUEST / "init", **files},
        kernel_args=f"lab_root={root} {machine.kernel_args}",
    )
    with boot(machine) as vm:
        vm.agent.run(
            """
            systemctl is-system-running --wait || { systemctl --failed; exit 1; }
            until pg_isready --quiet; do sleep 0.2; done
            """,
            timeout=3 * PATIENCE,
        )
        yield vm
