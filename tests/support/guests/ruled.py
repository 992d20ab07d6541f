# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest without guest tools, on a LAN with a mirror, for the tests of output rules."""

import hashlib
import random
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from lab.guests.agent import tcp_service
from lab.guests.qemu_ga import QemuGa, qemu_ga_files
from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import restored_cluster
from lab.machines.devices import GUEST_ADDRESS, Disk, create_image
from lab.machines.machine import Machine
from lab.network.lan import LanNic
from lab.network.lines import Lines
from lab.network.mirror import mirror
from lab.storage import powercut
from tests.support.guests.commanded import has_agent

# Of the guest: two counters, and a shell.
BYSTANDER, OPEN, SHELL = 7000, 7001, 7002
FILE = random.Random(8).randbytes(300_000)
CHECKSUM = hashlib.sha256(FILE).hexdigest()
HELD_LIMIT = 4 << 20


def as_guest_sees(*rules):
    """Without a lookup on this machine, whose resolver is not the lab's."""
    return [replace(rule, addresses=()) for rule in rules]


def ruled_machine(storage):
    return Machine(
        devices=[
            LanNic("lan"),
            QemuGa(),
            Disk("disk", create_image(storage.path / "disk.raw", 4)),
            storage,
        ],
        files=qemu_ga_files(),
        speculation={
            "allow": ["agent", "qga"],
            "xsync": True,
            "journal-size": 16 << 20,
            "held-limit": HELD_LIMIT,
        },
        kernel_args="ipv6.disable=0 ipv6.disable_ipv6=1 ipv6.autoconf=0",
    )


def run_on(host, *command):
    """A controller on the lab's network, where it finds no name server."""
    words = [*host.launcher, *map(str, command)]
    return subprocess.run(words, capture_output=True, text=True, timeout=3 * PATIENCE, check=False)


class Ruled:
    def __init__(self, pair, storage, mirror):
        self.pair, self.storage, self.mirror = pair, storage, mirror
        self.client = pair.network.client
        self.connections = ExitStack()
        (mirror.folder / "file").write_bytes(FILE)
        self.vm.agent.run(f"""
            set -e
            cd /proc/sys/net/ipv6/conf/lan
            echo 0 >accept_dad; echo 0 >router_solicitations; echo 0 >disable_ipv6
            ip address add fd00::15/64 dev lan
            mkdir -p /etc; echo nameserver {self.client.address} >/etc/resolv.conf
            {tcp_service(SHELL, "sh")}
        """)
        for port in (BYSTANDER, OPEN):
            self.vm.agent.call("serve", port)
        wait_for(lambda: has_agent(self.vm), "qemu-guest-agent")

    @property
    def vm(self):
        return self.pair.primary

    @property
    def policy(self):
        return self.vm.status().policy

    def forget_neighbours(self):
        self.vm.agent.run("ip neigh flush dev lan")
        self.client.ip("neighbour flush dev lan")

    def connect(self, port):
        return self.connections.enter_context(closing(self.client.connect(port, GUEST_ADDRESS)))

    def talking(self, port):
        lines = self.connect(port)
        assert lines.ask("echo hello").endswith("hello")
        return lines

    def listen(self, port, type=socket.SOCK_STREAM):
        listener = self.connections.enter_context(self.client.socket(type=type))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.settimeout(PATIENCE)
        listener.bind((self.client.address, port))
        if type == socket.SOCK_STREAM:
            listener.listen()
        return listener

    def call_out(self, listener):
        """A shell in the guest, on a connection that the guest opens."""
        self.in_background("nc {} {} -e sh".format(*listener.getsockname()))
        return self.connections.enter_context(closing(Lines(listener.accept()[0])))

    def in_background(self, script):
        self.vm.agent.run(f"({script}) </dev/null >/dev/null 2>&1 &")

    def download(self, host):
        return self.vm.agent.run(f"wget -q -O - http://{host}/file | sha256sum").split()[0]

    def start_download(self, host):
        self.in_background(f"wget -q -O /tmp/file http://{host}/file")

    def has(self, path):
        return self.vm.agent.run(f"test -e {path} && echo yes; true") == "yes"


@contextmanager
def ruled_guest():
    with (
        tempfile.TemporaryDirectory() as folder,
        powercut.mount(Path(folder) / "storage") as storage,
        restored_cluster(ruled_machine(storage)) as pair,
        mirror(pair.network.client, Path(folder)) as served,
    ):
        guest = Ruled(pair, storage, served)
        with guest.connections:
            yield guest
