# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest's package, and Debian guests that have it.

`image` is Debian after 'apt-get install' of the package, in which DKMS has built the driver.
That takes minutes after each change, so `with_tools` puts the package's programs and the
lab's build of the driver over the plain image instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lab.guests import debian
from lab.guests.database_guest import (
    ENTER_DEBIAN,
    SPARE_PORT,
    DatabaseGuest,
    database_machine,
    enter_debian,
)
from lab.guests.driver import HintDevice
from lab.guests.kernel import kernel
from lab.guests.tracker import BPF_LSM
from lab.machines.devices import Device, Disk, Nic
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot

DEVICE = HintDevice(driver=False)
# nginx's own configuration needs IPv6 sockets, but no addresses.
KERNEL_ARGS = f"{BPF_LSM} ipv6.disable=0 ipv6.disable_ipv6=1"
HTTP_PORT = 80
SHELL_PORT = 7001

_BESIDES = ("gcc", "libc6-dev", "nginx-light", "pkgconf")
# The image is read-only, so its /usr/sbin becomes a folder of links.
ADD_PROGRAMS = """
mkdir /mnt/run/sbin; mount --bind /mnt/usr/sbin /mnt/run/sbin
mount -t tmpfs sbin /mnt/usr/sbin
chroot /mnt /bin/sh -c '/bin/ln -s /run/sbin/* /usr/sbin'
cp /tools/* /mnt/usr/sbin
"""
START_AGENT = """
chroot /mnt /usr/sbin/specvm-agent </dev/null >/dev/null 2>>/tmp/agent.log &
until ls -l /proc/$!/fd | grep -q /dev/specvm; do sleep 0.05; done
"""
# Once for each boot. The agent runs, and the tracker does not.
ENTER_TOOLS = ENTER_DEBIAN + ADD_PROGRAMS + START_AGENT


def package() -> Path:
    return debian.dkms_package("guest-tools")


def image() -> Path:
    """As `debian.image`, with the package, a C compiler and nginx."""
    return debian.image_with(package(), [f"linux-headers-{kernel().release}", *_BESIDES])


def programs() -> dict[str, Path]:
    """Files for an initramfs, from which ADD_PROGRAMS puts them into Debian."""
    files = package().parent / "files"
    return {f"tools/{path.name}": path for path in sorted(files.glob("usr/*bin/*"))}


def with_tools(machine: Machine) -> Machine:
    """A `database_machine` with the device and its driver. ENTER_TOOLS does the rest."""
    return replace(
        machine,
        devices=[*machine.devices, HintDevice()],
        files={**machine.files, **programs()},
        kernel_args=f"{BPF_LSM} {machine.kernel_args}",
    )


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
