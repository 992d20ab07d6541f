# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest fills the tables that rules rest on. What they have no room for stays held."""

import resource
import select
import socket
import struct
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Address

import pytest

from lab.host import PATIENCE, wait_for
from lab.machines.booted import restore
from lab.machines.devices import GUEST_ADDRESS, Nic
from lab.machines.machine import Machine
from lab.network.lan import LanNic, network, tool
from lab.programs.actor import PORT, START_ROOT, Actor, Result, actor_binary, call, step
from specvm import allow
from tests.support.channels.stage import inet
from tests.support.guests.ruled import as_guest_sees
from tests.support.observe import QUIET, held_items

DNS, SINK, SERVICE = 53, 9000, 9001
A, CNAME = 1, 5
# The client has every address of the first /16, and the guest of the second.
REMOTE, LOCAL = IPv4Address("10.8.0.1"), IPv4Address("10.7.0.1")
MOST_CONNECTIONS = 16384


class Sender:
    """A guest whose `actor` is told past the gate what to send to the `client`."""

    def __init__(self, vm, client, sockets):
        self.vm, self.client = vm, client
        self.client.ip(
            f"route add local {REMOTE - 1}/16 dev lo", f"route add {LOCAL - 1}/16 dev lan"
        )
        mac = self.client.run(tool("ip"), "-brief", "link", "show", "lan").split()[2]
        self.vm.agent.run(f"""
            set -e
            ip link set lo up
            ip route replace {self.client.address} dev lan
            ip route add {REMOTE - 1}/16 via {self.client.address} dev lan
            ip route add local {LOCAL - 1}/16 dev lo
            arp -i lan -s {self.client.address} {mac}
        """)
        self.vm.agent.run(START_ROOT)
        self.actor = Actor.root(self.vm)
        (self._fd,) = self.actor.do(call("socket", socket.AF_INET, socket.SOCK_DGRAM, 0))
        self.server, self.sink = (
            sockets.enter_context(self.client.socket(type=socket.SOCK_DGRAM)) for _ in range(2)
        )
        for each, address in (self.server, (self.client.address, DNS)), (self.sink, ("", SINK)):
            each.settimeout(PATIENCE)
            each.bind(address)

    def send(self, data, address, port=SINK):
        self.actor.do(call("sendto", self._fd, data, len(data), 0, inet(str(address), port), 16))

    def ask(self, name, id=1):
        query = struct.pack("!6H", id, 0x100, 1, 0, 0, 0) + encoded(name) + struct.pack("!HH", A, 1)
        self.send(query, self.client.address, DNS)

    def answer(self, lookup, *records):
        """Returns once the guest has the answer."""
        query, asker = lookup
        head = query[:2] + struct.pack("!5H", 0x8180, 1, len(records), 0, 0)
        self.server.sendto(head + query[12:] + b"".join(records), asker)
        self.actor.do(call("recvfrom", self._fd, b"room", 4, 0, 0, 0))

    def look_up(self, name, *records):
        self.ask(name)
        self.answer(self.server.recvfrom(512), *records)

    def assert_is_held(self, receiver):
        wait_for(lambda: held_items(self.vm, "lan") or is_readable(receiver, 0), "the packet")
        assert not is_readable(receiver, QUIET)

    def assert_only_first_is_reached(self, first, second):
        self.send(b"second", second)
        self.send(b"first", first)
        assert self.sink.recv(16) == b"first"
        self.assert_is_held(self.sink)


def is_readable(receiver, seconds):
    poll = select.poll()
    poll.register(receiver, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def encoded(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in [*name.split("."), ""])


def record(name, kind, data):
    return encoded(name) + struct.pack("!HHIH", kind, 1, 60, len(data)) + data


def address_records(name, *addresses):
    return [record(name, A, address.packed) for address in addresses]


@contextmanager
def sender_guest(memory_mib=192):
    with network() as lan, ExitStack() as stack:
        machine = Machine(
            memory_mib=memory_mib,
            devices=[Nic("control", forward=[PORT]), LanNic("lan", host=lan.servers[0])],
            files={"/bin/actor": actor_binary()},
            speculation={"allow": ["agent", "control"]},
            kernel_args="ipv6.disable=0 ipv6.disable_ipv6=1",
        )
        yield Sender(stack.enter_context(restore(machine)), lan.client, stack)


pytestmark = pytest.mark.fresh(guest=sender_guest)


def speculate(guest, host):
    return guest.vm.speculate(rules=as_guest_sees(allow(f"{host}:{SINK}/udp")))


def test_addresses_of_a_name_past_the_limit_stay_held(guest):
    with speculate(guest, "a.test"):
        for first in range(0, 260, 20):
            addresses = (REMOTE + first + n for n in range(20))
            guest.look_up("a.test", *address_records("a.test", *addresses))
        guest.assert_only_first_is_reached(REMOTE + 255, REMOTE + 256)
    assert guest.sink.recv(16) == b"second"


def test_lookups_of_aliases_past_the_limit_stay_held(guest):
    names = [f"a{n}.test" for n in range(18)]
    with speculate(guest, names[0]):
        chain = (record(names[n], CNAME, encoded(names[n + 1])) for n in range(17))
        guest.look_up(names[0], *chain)
        guest.look_up(names[16])
        guest.ask(names[17])
        guest.assert_is_held(guest.server)
    assert encoded(names[17]) in guest.server.recv(512)


def test_answer_to_a_lookup_that_too_many_have_followed_teaches_nothing(guest):
    with speculate(guest, "a.test"):
        lookups = []
        for id in range(257):
            guest.ask("a.test", id)
            lookups.append(guest.server.recvfrom(512))
        for n in range(2):
            guest.answer(lookups[n], *address_records("a.test", REMOTE + n))
        guest.assert_only_first_is_reached(REMOTE + 1, REMOTE)
    assert guest.sink.recv(16) == b"second"


def test_neighbours_get_no_answer_for_addresses_past_the_limit(guest):
    def is_known(address):
        guest.sink.sendto(b"who has it?", (address, 9))
        return "lladdr" in guest.client.run(tool("ip"), "neighbour", "show", address)

    *_, last, beyond = addresses = [GUEST_ADDRESS, *(str(LOCAL + n) for n in range(256))]
    with speculate(guest, guest.client.address):
        for address in addresses:
            guest.actor.do(
                call("socket", socket.AF_INET, socket.SOCK_DGRAM, 0),
                call("bind", Result(0), inet(address, 0), 16),
                call("sendto", Result(0), b"x", 1, 0, inet(guest.client.address, SINK), 16),
                call("close", Result(0)),
            )
            assert guest.sink.recvfrom(16)[1][0] == address
        assert not is_known(beyond)
        wait_for(lambda: is_known(last), "an answer for the last address that fits")
        assert not is_known(beyond)
    wait_for(lambda: is_known(beyond), "the answer that was held")


@contextmanager
def room_for_descriptors(count):
    old = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(count, old[0]), max(count, old[1])))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, old)


@pytest.mark.long
def test_connection_past_the_limit_waits_and_a_rollback_resets_all_others():
    most_files = MOST_CONNECTIONS + 1000
    with sender_guest(512) as guest, room_for_descriptors(most_files), ExitStack() as stack:
        listener, *_ = guest.actor.do(
            call("socket", socket.AF_INET, socket.SOCK_STREAM, 0),
            call("bind", Result(0), inet("0.0.0.0", SERVICE), 16),
            call("listen", Result(0), 4096),
            call("setrlimit", resource.RLIMIT_NOFILE, struct.pack("QQ", most_files, most_files)),
        )
        guest.actor.start(call("accept", listener, 0, 0), step("again"))
        with guest.vm.speculate(deadline=3600, rules=[allow(f"guest-port={SERVICE}")]) as attempt:
            ahead = [
                stack.enter_context(guest.client.connect(SERVICE).socket)
                for _ in range(MOST_CONNECTIONS)
            ]
            last = stack.enter_context(guest.client.socket())
            last.setblocking(False)
            last.connect_ex((GUEST_ADDRESS, SERVICE))
            guest.assert_is_held(last)
            with pytest.raises(OSError, match="not connected"):
                last.getpeername()
            attempt.fail()
        for connection in ahead:
            connection.settimeout(PATIENCE)
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
        last.settimeout(PATIENCE)
        last.send(b"it has lost nothing")
        assert guest.vm.status().policy.reset_connections == MOST_CONNECTIONS
