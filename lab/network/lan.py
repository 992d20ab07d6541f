# SPDX-License-Identifier: GPL-2.0-or-later
"""A client and two servers, each a network namespace. Nothing leads out of them.

    client ---- switch ---- server "a" ---- taps of its guests
                  |             | replication link
                  +-------- server "b" ---- taps of its guests

The switch is a bridge that learns where an address is, as a real one does.
"""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from lab.host import PATIENCE, LabError, run
from lab.machines.devices import GUEST_ADDRESS, Nic, Wiring
from lab.machines.machine import Machine
from lab.network.lines import Lines
from lab.network.namespace import Namespace
from lab.network.tap import add_tap

_ETH_P_ALL = 3


class Host(Namespace):
    """`address` is on the switch, and a server's `link_address` on the replication link."""

    def __init__(self, name: str, number: int, beside: Namespace | None) -> None:
        super().__init__(beside)
        self.name = name
        self.address = f"10.0.2.{number}"
        self.link_address = f"10.0.9.{number}"
        # A bridge would otherwise change its address as taps come and go.
        self.ip(
            "link set dev lo up",
            f"link add name lan address 02:00:00:00:01:{number:02x} type bridge mcast_snooping 0",
            f"address add {self.address}/24 dev lan",
            "link set dev lan up",
        )

    def run(self, *command: str | Path) -> str:
        return run(*self.launcher, *command)

    def ip(self, *commands: str) -> None:
        done = subprocess.run(
            [*self.launcher, tool("ip"), "-batch", "-"],
            input="\n".join(commands),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise LabError(f"cannot set up the network of {self.name}:\n{done.stderr}")

    def connect(self, port: int, address: str = GUEST_ADDRESS) -> Lines:
        connection = self.socket()
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            connection.connect((address, port))
        except OSError:
            connection.close()
            raise
        return Lines(connection)

    def sniff(self) -> socket.socket:
        """A socket that receives every frame that reaches this host from the switch."""
        packets = self.socket(socket.AF_PACKET, socket.SOCK_RAW)
        packets.bind(("uplink", _ETH_P_ALL))
        return packets

    def open_tap(self, vnet_header: bool, queues: int = 0) -> list[int]:
        """A new tap on the switch, which lasts as long as the descriptors of its queues."""
        name, fds = add_tap(self, queues, vnet_header=vnet_header)
        self.ip(f"link set dev {name} master lan up")
        return fds

    def place(self, machine: Machine) -> Machine:
        """The machine as it runs on this host."""
        devices = [
            replace(each, host=self) if isinstance(each, LanNic) else each
            for each in machine.devices
        ]
        return replace(machine, devices=[self, *devices])

    def plug(self, wiring: Wiring) -> None:
        """Among a machine's devices, a host makes QEMU run on it."""
        wiring.launcher = self.launcher


@dataclass(frozen=True)
class LanNic(Nic):
    """A NIC on the switch, at GUEST_ADDRESS. A Cluster fills in its `host`."""

    host: Host | None = field(default=None, repr=False)
    vnet_header: bool = True

    def plug(self, wiring: Wiring) -> None:
        super().plug(wiring)
        wiring.setup.append(f"ip address add {GUEST_ADDRESS}/24 dev {self.id}")

    def _backend(self, wiring: Wiring) -> str:
        if not self.host:
            raise LabError(f"{self.id} is on no host. Start its machine in a Cluster.")
        fds = self.host.open_tap(self.vnet_header, self.tap_queues)
        wiring.passed += fds
        return f"tap,{'fds' if self.tap_queues else 'fd'}={':'.join(map(str, fds))}"


@dataclass(frozen=True)
class Network:
    switch: Host
    client: Host
    servers: tuple[Host, Host]

    def port_of(self, mac: str) -> str | None:
        """The name of the host to which the switch sends frames for this address."""
        for entry in self.switch.run(tool("bridge"), "fdb", "show", "br", "lan").splitlines():
            if entry.startswith(mac):
                return entry.split()[2].removeprefix("to-")
        return None


@contextmanager
def network() -> Iterator[Network]:
    with ExitStack() as stack:
        switch = stack.enter_context(closing(Host("switch", 1, None)))
        client, a, b = (
            stack.enter_context(closing(Host(name, number, switch)))
            for name, number in (("client", 100), ("a", 101), ("b", 102))
        )
        for host in (client, a, b):
            switch.ip(
                f"link add name to-{host.name} type veth peer name uplink netns {host.pid}",
                f"link set dev to-{host.name} master lan up",
            )
            host.ip("link set dev uplink master lan up")
        a.ip(f"link add name replication type veth peer name replication netns {b.pid}")
        for host in (a, b):
            host.ip(
                f"address add {host.link_address}/24 dev replication",
                "link set dev replication up",
            )
        yield Network(switch, client, (a, b))


def tool(name: str) -> str:
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or name
