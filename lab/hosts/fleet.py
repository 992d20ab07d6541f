# SPDX-License-Identifier: GPL-2.0-or-later
"""Many small domains on two libvirt hosts, each with a client that holds one connection.

with fleet() as sites:
    (web,) = sites.boot(sites.define("web"))
    sites.protect("web")
    sites.hosts[0].close()
    web.count()
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import specvm
from lab.host import LabError
from lab.hosts.arbiter import folder_arbiter
from lab.hosts.libvirt_guest import AGENT_CHANNEL, Guest, define_guest, install_boot_files
from lab.hosts.libvirt_host import LibvirtHost, libvirt_host
from lab.network.lan import Network, network
from lab.network.lines import Lines

PORT = 7000

_FIRST_NUMBER = 120
# As virt-install does. QEMU's HPET ticks on after Linux has stopped using it.
_NO_HPET = ("<clock offset='utc'/>", "<clock><timer name='hpet' present='no'/></clock>")
# The lab's agent polls its port while nobody is connected, which would be most of a guest's work.
_LET_IDLE = "for pid in $(pidof agent); do echo 60000000000 >/proc/$pid/timerslack_ns; done"


@dataclass
class Member:
    name: str
    address: str
    client: Lines
    counted: int = 0

    def count(self) -> None:
        """The next number on the same connection, with no gap or repeat."""
        self.counted += 1
        if (answer := self.client.ask("add")) != str(self.counted):
            raise LabError(f"{self.name} said {answer} in place of {self.counted}")


class Fleet:
    def __init__(
        self, net: Network, hosts: Sequence[LibvirtHost], arbiter: str, stack: ExitStack
    ) -> None:
        self.network, self.hosts, self.arbiter = net, hosts, arbiter
        self._stack = stack
        self._number = _FIRST_NUMBER
        for host in hosts:
            install_boot_files(host)

    def other(self, host: LibvirtHost) -> LibvirtHost:
        return next(each for each in self.hosts if each is not host)

    def define(self, name: str, host: LibvirtHost | None = None, *options: str) -> Guest:
        guest = define_guest(host or self.hosts[0], name)
        guest.host.virsh("define", "/dev/stdin", input=guest.xml().replace(*_NO_HPET))
        allow = ("--allow", AGENT_CHANNEL)
        guest.host.specvm("enable", name, *allow, "--journal-size", "32M", *options)
        return guest

    def start_blank(self, name: str) -> None:
        """A domain that stays in its firmware, for a test that talks to no guest."""
        guest = self.define(name)
        xml = re.sub(r"<(kernel|initrd|cmdline)>.*", "", guest.xml())
        guest.host.virsh("define", "/dev/stdin", input=xml)
        guest.virsh("start")

    def boot(self, *guests: Guest) -> list[Member]:
        """All at once."""
        for guest in guests:
            guest.virsh("start")
        return [self._greet(guest) for guest in guests]

    def protect(self, name: str, *options: str, host: LibvirtHost | None = None) -> None:
        host = host or self.hosts[0]
        to = ("--to", self.other(host).peer_uri)
        host.specvm("protect", name, *to, "--arbiter", self.arbiter, *options)

    def states(self, host: LibvirtHost) -> dict[str, str]:
        return {name: now.reason or now.state for name, now in specvm.coverage(host.uri).items()}

    def _greet(self, guest: Guest) -> Member:
        self._number += 1
        address = f"10.0.2.{self._number}"
        guest.attach()
        try:
            guest.agent.wait_ready()
            guest.agent.run(f"ip link set dev eth0 up; ip address add {address}/24 dev eth0")
            guest.agent.call("serve", PORT)
            guest.agent.run(_LET_IDLE)
        finally:
            guest.detach()
        client = self._stack.enter_context(closing(self.network.client.connect(PORT, address)))
        member = Member(guest.name, address, client)
        member.count()
        return member


@contextmanager
def fleet(mounts: Mapping[str, Path] | None = None) -> Iterator[Fleet]:
    """Neither host has a supervisor yet."""
    with ExitStack() as stack:
        net = stack.enter_context(network())
        hosts = [stack.enter_context(libvirt_host(server, mounts)) for server in net.servers]
        yield Fleet(net, hosts, stack.enter_context(folder_arbiter()), stack)
