# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest's package, and Debian guests that have it.

`image` is Debian after 'apt-get install' of the package, in which DKMS has built the driver.
That takes minutes after each change, so `with_tools` puts the package's programs and the
lab's build of the driver over the plain image instead.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lab import debian
from lab.cache import cached
from lab.database_guest import SPARE_PORT, DatabaseGuest, database_machine, enter_debian
from lab.devices import Device, Disk, Nic
from lab.driver import HintDevice
from lab.host import REPOSITORY, run
from lab.kernel import kernel
from lab.machine import Machine
from lab.tracker import BPF_LSM
from lab.vm import LabVM, boot

DEVICE = HintDevice(driver=False)
# nginx's own configuration needs IPv6 sockets, but no addresses.
KERNEL_ARGS = f"{BPF_LSM} ipv6.disable=0 ipv6.disable_ipv6=1"
HTTP_PORT = 80
SHELL_PORT = 7001

_IMAGE_BYTES = 3 << 30
_BESIDES = ("gcc", "libc6-dev", "nginx-light")
# The image is read-only, so its /usr/sbin becomes a folder of links.
_ADD_PROGRAMS = """
mkdir /mnt/run/sbin; mount --bind /mnt/usr/sbin /mnt/run/sbin
mount -t tmpfs sbin /mnt/usr/sbin
chroot /mnt /bin/sh -c '/bin/ln -s /run/sbin/* /usr/sbin'
cp /tools/* /mnt/usr/sbin
"""
START_AGENT = """
chroot /mnt /usr/sbin/specvm-agent </dev/null >/dev/null 2>>/tmp/agent.log &
until ls -l /proc/$!/fd | grep -q /dev/specvm; do sleep 0.05; done
"""


@functools.cache
def package() -> Path:
    script = REPOSITORY / "scripts/build-dkms-deb.sh"
    sources = sorted(path for path in (REPOSITORY / "guest-tools").rglob("*") if path.is_file())
    names = [str(path.relative_to(REPOSITORY)) for path in sources]

    def build(folder: Path) -> None:
        run(script, "guest-tools", folder)
        run("dpkg-deb", "--extract", next(folder.glob("*.deb")), folder / "files")

    return next(cached("guest-deb", [script, *names, *sources], build).glob("*.deb"))


def image() -> Path:
    """As `debian.image`, with the package, a C compiler and nginx."""
    script = Path(__file__).parent / "debian-guest/install.sh"
    packages = [f"linux-headers-{kernel().release}", *_BESIDES]
    inputs = [debian.image(), package()]

    def build(folder: Path) -> None:
        debian.fill_image(
            folder / "root.img",
            _IMAGE_BYTES,
            lambda file: ["unshare", "--mount", script, file, *inputs, *packages],
        )

    return cached("debian-tools", [script, *map(str, inputs), *packages], build) / "root.img"


def with_tools(machine: Machine) -> Machine:
    """A `database_machine` with the device and its driver. `enter_tools` does the rest."""
    files = package().parent / "files"
    programs = {f"tools/{path.name}": path for path in sorted(files.glob("usr/*bin/*"))}
    return replace(
        machine,
        devices=[*machine.devices, HintDevice()],
        files={**machine.files, **programs},
        kernel_args=f"{BPF_LSM} {machine.kernel_args}",
    )


def enter_tools(vm: LabVM) -> DatabaseGuest:
    """Once for each boot. The agent runs, and the tracker does not."""
    guest = enter_debian(vm)
    vm.agent.run(f"set -e; {_ADD_PROGRAMS} {START_AGENT}")
    return guest


@contextmanager
def boot_installed(
    speculation: Mapping[str, object] | None, data: Disk, more: Sequence[Device]
) -> Iterator[DatabaseGuest]:
    """`image` in a chroot. With `speculation`, the driver is loaded and the agent runs."""
    network = Nic("net", forward=[debian.POSTGRES_PORT, HTTP_PORT, SPARE_PORT, SHELL_PORT])
    devices = [network, *more] if speculation is None else [network, *more, DEVICE]
    machine = database_machine(data, speculation, *devices, system=image())
    with boot(replace(machine, kernel_args=KERNEL_ARGS)) as vm:
        guest = enter_debian(vm)
        if speculation is not None:
            guest.run("modprobe specvm")
            vm.agent.run(START_AGENT)
        yield guest


def set_early_release(vm: LabVM, on: bool) -> None:
    vm.qmp("qom-set", {"path": "hints", "property": "early-release", "value": on})
