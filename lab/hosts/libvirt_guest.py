# SPDX-License-Identifier: GPL-2.0-or-later
"""The small guest as a libvirt domain, written for the system's own QEMU."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import specvm
from lab.guests.agent import Agent
from lab.guests.initramfs import initramfs
from lab.guests.kernel import kernel
from lab.guests.qemu_ga import files_that_start_qemu_ga
from lab.host import PATIENCE, wait_for
from lab.hosts.libvirt_host import DOMAIN_TYPE, IMAGES, SOCKETS, LibvirtHost
from lab.machines.devices import GUEST_ADDRESS
from lab.machines.machine import KERNEL_ARGS
from lab.network.lines import Lines

# The agent's chardev, for `specvm enable --allow`.
AGENT_CHANNEL = "charua-agent"

KERNEL = "/var/lib/libvirt/boot/vmlinuz"
_MODULES = ("virtio_blk", "virtio_net", "button", "evdev")

SET_UP_NIC = f"ip link set dev eth0 up; ip address add {GUEST_ADDRESS}/24 dev eth0"
_SET_UP = f"""
{SET_UP_NIC}
mkdir -p /etc/acpi/PWRF /var/log /var/run
printf '#!/bin/sh\\npoweroff -f\\n' >/etc/acpi/PWRF/00000080; chmod +x /etc/acpi/PWRF/*
pidof acpid || acpid </dev/null >/dev/null 2>&1
button=$(grep -l 'Power Button' /sys/class/input/event*/device/name | cut -d/ -f5)
until ls -l /proc/$(pidof acpid)/fd | grep -q "/dev/input/$button"; do usleep 10000; done
"""


class Guest:
    """A domain on one host. After it has moved to another, make a Guest there and `attach`.

    Its disk is /dev/vda, and its NIC is on the switch at GUEST_ADDRESS.
    """

    agent: Agent

    def __init__(self, host: LibvirtHost, name: str, folder: str = IMAGES) -> None:
        self.host = host
        self.name = name
        self.image = f"{folder}/{name}.qcow2"
        self.agent_socket = f"{SOCKETS}/{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        self._channel: Lines | None = None

    def virsh(self, verb: str, *words: str, input: str = "") -> str:
        return self.host.virsh(verb, "--domain", self.name, *words, input=input)

    def state(self) -> str:
        return self.virsh("domstate")

    def wait_state(self, state: str) -> None:
        wait_for(lambda: self.state() == state, f"{self.name} to be {state}")

    def xml(self) -> str:
        """Its definition."""
        return self.virsh("dumpxml", "--inactive", "--security-info")

    def connect(self) -> specvm.VM:
        return specvm.connect(self.name, uri=self.host.uri, timeout=PATIENCE)

    def start(self) -> None:
        self.virsh("start")
        self.attach()
        self.wait_booted()

    def attach(self) -> None:
        """Connect `agent` to the QEMU that now runs the domain."""
        self.detach()
        self._channel = Lines.unix(self.host.path(self.agent_socket))
        self.agent = Agent(self._channel)

    def detach(self) -> None:
        if self._channel:
            self._channel.close()

    def wait_booted(self) -> None:
        """Wait for the agent, then set up the NIC and the power button. Once for each boot."""
        self.agent.wait_ready()
        self.agent.run(_SET_UP)

    def wait_qemu_ga(self) -> None:
        ping = ("virsh", "qemu-agent-command", self.name, '{"execute": "guest-ping"}')
        wait_for(lambda: not self.host.attempt(*ping).returncode, "qemu-guest-agent")

    def remove(self) -> None:
        """End and undefine the domain in whatever state, and delete its files."""
        self.detach()
        uuid = self.host.attempt("virsh", "domuuid", "--domain", self.name).stdout.strip()
        self.host.attempt("virsh", "destroy", "--domain", self.name)
        leftovers = ("--managed-save", "--snapshots-metadata", "--nvram")
        self.host.attempt("virsh", "undefine", "--domain", self.name, *leftovers)
        folder = self.host.path(self.image).parent
        shutil.rmtree(folder / f"libvirt-{uuid}.specvm", ignore_errors=True)
        for path in folder.iterdir():
            if path.name.startswith(f"{self.name}."):
                path.unlink()


def install_boot_files(
    host: LibvirtHost, modules: Sequence[str] = (), files: Mapping[str, Path] | None = None
) -> str:
    """Put KERNEL and an initramfs on a host, and return the path of the latter there.

    A host that the domain moves to needs them too.
    """
    archive = initramfs([*_MODULES, *modules], files)
    initrd = f"/var/lib/libvirt/boot/{archive.parent.name}"
    for source, target in ((kernel().image, KERNEL), (archive, initrd)):
        if not host.path(target).exists():
            shutil.copyfile(source, host.path(target))
    return initrd


def guest_xml(
    guest: Guest,
    initrd: str,
    devices: str = "",
    machine: str = "q35",
    memory_mib: int = 192,
    kernel_args: str = "",
) -> str:
    return f"""
        <domain type='{DOMAIN_TYPE}'>
          <name>{escape(guest.name)}</name>
          <memory unit='MiB'>{memory_mib}</memory>
          <os>
            <type arch='x86_64' machine='{machine}'>hvm</type>
            <kernel>{KERNEL}</kernel>
            <initrd>{initrd}</initrd>
            <cmdline>{f"{KERNEL_ARGS} {kernel_args}".strip()}</cmdline>
          </os>
          <features><acpi/></features>
          <cpu check='none'><model>qemu64</model><feature policy='require' name='rdrand'/></cpu>
          <devices>
            <emulator>/usr/bin/qemu-system-x86_64</emulator>
            <disk type='file'>
              <driver name='qemu' type='qcow2' discard='unmap'/>
              <source file={quoteattr(guest.image)}/>
              <target dev='vda' bus='virtio'/>
            </disk>
            <interface type='bridge'>
              <source bridge='lan'/><model type='virtio'/><rom enabled='no'/>
            </interface>
            <serial type='file'>
              <source path={quoteattr(f"/var/log/libvirt/qemu/{guest.name}-console.log")}/>
            </serial>
            <channel type='unix'>
              <source mode='bind' path='{guest.agent_socket}'/>
              <target type='virtio' name='agent'/>
              <alias name='ua-agent'/>
            </channel>
            <controller type='usb' model='none'/>
            <memballoon model='none'/>
            {devices}
          </devices>
        </domain>"""


def define_guest(
    host: LibvirtHost,
    name: str,
    *,
    devices: str = "",
    machine: str = "q35",
    folder: str = IMAGES,
    modules: Sequence[str] = (),
    files: Mapping[str, Path] | None = None,
) -> Guest:
    """Define a domain that is not speculative yet, with a blank disk. `devices` is more XML."""
    guest = Guest(host, name, folder)
    host.run("qemu-img", "create", "-q", "-f", "qcow2", guest.image, "64M")
    xml = guest_xml(guest, install_boot_files(host, modules, files), devices, machine)
    host.virsh("define", "/dev/stdin", input=xml)
    return guest


@contextmanager
def commanded_domain(host: LibvirtHost, name: str) -> Iterator[Guest]:
    """A running speculative domain with qemu-guest-agent."""
    guest = define_guest(host, name, files=files_that_start_qemu_ga())
    try:
        host.specvm("enable", name, "--allow", AGENT_CHANNEL, "--journal-size", "32M")
        guest.start()
        guest.wait_qemu_ga()
        yield guest
    finally:
        guest.remove()
