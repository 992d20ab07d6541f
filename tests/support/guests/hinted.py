# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest with hints: services of lab/programs/store on a LAN, and their file on an ext4 disk."""

import socket
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from lab.guests.driver import HintDevice
from lab.guests.tracker import BPF_LSM, Tracker
from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import cluster
from lab.machines.devices import GUEST_ADDRESS, Disk
from lab.machines.machine import Machine
from lab.machines.prepared import copy_images, prepared_state
from lab.network.lan import LanNic
from lab.network.lines import Lines
from lab.programs.store import store_binary
from lab.storage import powercut
from tests.support.observe import assert_held
from tests.support.sentinels import assert_silent, flag

WRITER, BYSTANDER = 7000, 7001
# Opted in to running ahead of speculations and standbys.
EARLY_WRITER, EARLY = 7002, 7003

GUEST_MAC = "52:54:00:00:00:01"
GUEST_ADDRESS_6, CLIENT_ADDRESS_6 = "fd00::15", "fd00::100"
ADDRESSES = {"ipv4": GUEST_ADDRESS, "ipv6": GUEST_ADDRESS_6}

_FORMAT = "truncate -s 16M disk.raw; mke2fs -q -t ext4 -E lazy_itable_init=0 disk.raw"
SET_UP = f"""
echo 0 >/proc/sys/net/ipv6/conf/lan/accept_dad
ip address add {GUEST_ADDRESS_6}/64 dev lan
mount -t ext4 -o noatime /dev/vda /mnt
for port in {WRITER} {BYSTANDER} {EARLY_WRITER} {EARLY}; do store $port /mnt/counter; done
"""


def hinted_machine(folder, *more, nic=None, kernel_args="", **changes):
    image, early = folder / "disk.raw", [EARLY_WRITER, EARLY]
    return Machine(
        memory_mib=256,
        devices=[nic or LanNic("lan"), Disk("disk", image), HintDevice(), Tracker(), *more],
        speculation={
            "xsync": True,
            "journal-size": 16 << 20,
            "early-explicit": early,
            "early-replica": early,
        },
        modules=["crc32c_generic", "ext4", "veth"],
        files={"/bin/store": store_binary()},
        kernel_args=f"{BPF_LSM} ipv6.disable=0 ipv6.autoconf=0 {kernel_args}",
        **changes,
    )


class Hinted:
    """While the storage stalls, the agent's answers are held: use the network."""

    def __init__(self, pair, storage):
        self.pair = pair
        self.storage = storage
        self._connections = []
        self.client = pair.network.client
        self.client.ip(f"address add {CLIENT_ADDRESS_6}/64 dev lan nodad")
        self.know_guest()
        self.greet()

    @property
    def vm(self):
        return self.pair.primary

    @property
    def hints(self):
        return self.vm.status().hints

    def know_guest(self):
        """Neighbour discovery would be held, and is not the subject."""
        known = f"lladdr {GUEST_MAC} dev lan nud permanent"
        self.client.ip(*(f"neighbour replace {each} {known}" for each in ADDRESSES.values()))

    def greet(self):
        """So that the guest knows the client too."""
        for address in ADDRESSES.values():
            assert self.connect(BYSTANDER, address).ask("hello") == "hello"

    def connect(self, port, address=GUEST_ADDRESS, source_port=0):
        """Closing it frees its port at once."""
        connection = self.client.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(8, "little"))
        connection.bind(("", source_port))
        connection.connect((address, port))
        self._connections.append(Lines(connection))
        return self._connections[-1]

    def talking(self, port, address=GUEST_ADDRESS, source_port=0):
        """A connection whose process has started."""
        lines = self.connect(port, address, source_port)
        assert lines.ask("hello") == "hello"
        return lines

    def close(self):
        while self._connections:
            self._connections.pop().close()

    def assert_barrier_works(self):
        """The waiter's answer would be held anyway, so it leaves a trace in a file."""
        waiter, reader = self.talking(WRITER), self.talking(EARLY)

        def counter():
            return self.vm.agent.run("od -An -td8 /mnt/counter")

        before = counter()
        with self.vm.speculate():
            waiter.send("barrier")
            waiter.send("put")
            wait_for(lambda: self.vm.agent.run("grep -l specvm /proc/*/wchan; :"), "the barrier")
            assert counter() == before
        assert waiter.receive() == "0"
        assert waiter.receive() == reader.ask("get")
        assert counter() != before

    def tell(self, lines, line):
        """Returns once the guest has answered, whether or not the answer can leave."""
        with flag(self.vm) as number:
            lines.send(f"{line}\nflag {number}")

    @contextmanager
    def flush_pending(self, writer=None, verb="commit"):
        """Within the block, a flush of the writer's has completed and is not durable."""
        writer = writer or self.talking(WRITER)
        self.vm.agent.run("sync")
        with self.storage.stalled_syncs():
            self.tell(writer, verb)
            self.storage.wait_stalled()
            yield writer

    def assert_waits(self, lines, line="wait"):
        """The guest has answered, and the answer is held."""
        self.tell(lines, line)
        assert_held(self.vm, "lan", lines)

    def assert_hints_work(self, address=GUEST_ADDRESS):
        bystander = self.talking(BYSTANDER, address)
        with self.flush_pending(self.talking(WRITER, address)) as writer:
            assert bystander.ask("add") == "1"
            assert_silent(self.vm, writer)
        assert writer.receive().isdigit()

    def assert_whole_vm_waits(self):
        bystander = self.talking(BYSTANDER)
        with self.flush_pending():
            self.assert_waits(bystander)
        assert bystander.receive() == "wait"


@contextmanager
def hinted_guest(**changes):
    with (
        tempfile.TemporaryDirectory() as folder,
        powercut.mount(Path(folder) / "storage") as storage,
    ):
        machine = hinted_machine(storage.path, storage, **changes)
        state = prepared_state(machine, _FORMAT, SET_UP)
        copy_images(state, machine)
        with cluster(machine, state=state) as pair, closing(Hinted(pair, storage)) as guest:
            yield guest
