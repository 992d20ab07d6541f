# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest fills the tables that rules rest on. What they have no room for stays held."""

from ipaddress import IPv4Address

import pytest

from lab.host import wait_for
from lab.machines.devices import Nic
from lab.qtest.guest import bare_guest
from lab.qtest.packets import CNAME, A, arp_reply, dns_message, dns_name, dns_record, udp
from specvm import Rule
from tests.support.guests.bare import assert_held

pytestmark = pytest.mark.quick

LOCAL, REMOTE = IPv4Address("10.7.0.1"), IPv4Address("10.8.0.1")
CLIENT, NAME_SERVER, SINK = (LOCAL, 40000), (IPv4Address("10.0.2.3"), 53), 9000


class Network:
    """Both ends of a NIC."""

    def __init__(self, guest):
        self.guest, self.vm, self._nic = guest, guest.vm, guest.ports["lan"]

    def speculate(self, host):
        rule = Rule("allow", host=host, port=SINK, protocol="udp", addresses=())
        return self.vm.speculate(rules=[rule])

    def assert_arrives(self, frame):
        assert self._nic.outside.socket.recv(1 << 16) == frame

    def assert_passes(self, frame):
        self._nic.send(frame)
        self.assert_arrives(frame)

    def assert_only_first_passes(self, first, second):
        self._nic.send(second)
        self.assert_passes(first)
        assert_held(self.guest, "lan")

    def answer(self, name, id, *records):
        before = len(self._nic.received())
        frame = udp(NAME_SERVER, CLIENT, dns_message(name, id, *records), to_guest=True)
        self._nic.outside.socket.send(frame)
        wait_for(lambda: len(self._nic.received()) > before, "the guest to have the answer")

    def look_up(self, name, *records):
        self.assert_passes(query(name))
        self.answer(name, 1, *records)


@pytest.fixture
def network(start_guest):
    return Network(start_guest(bare_guest, Nic("lan")))


def query(name, id=1):
    return udp(CLIENT, NAME_SERVER, dns_message(name, id))


def datagram(target, source=LOCAL):
    return udp((source, CLIENT[1]), (target, SINK), b"data")


def address_records(name, *addresses):
    return [dns_record(name, A, address.packed) for address in addresses]


def test_addresses_of_a_name_past_the_limit_stay_held(network):
    with network.speculate("a.test"):
        for first in range(0, 260, 20):
            addresses = (REMOTE + first + n for n in range(20))
            network.look_up("a.test", *address_records("a.test", *addresses))
        network.assert_only_first_passes(datagram(REMOTE + 255), datagram(REMOTE + 256))
    network.assert_arrives(datagram(REMOTE + 256))


def test_lookups_of_aliases_past_the_limit_stay_held(network):
    names = [f"a{n}.test" for n in range(18)]
    with network.speculate(names[0]):
        chain = (dns_record(names[n], CNAME, dns_name(names[n + 1])) for n in range(17))
        network.look_up(names[0], *chain)
        network.assert_only_first_passes(query(names[16]), query(names[17]))
    network.assert_arrives(query(names[17]))


def test_answer_to_a_lookup_that_too_many_have_followed_teaches_nothing(network):
    with network.speculate("a.test"):
        for id in range(257):
            network.assert_passes(query("a.test", id))
        for id in range(2):
            network.answer("a.test", id, *address_records("a.test", REMOTE + id))
        network.assert_only_first_passes(datagram(REMOTE + 1), datagram(REMOTE))
    network.assert_arrives(datagram(REMOTE))


def test_neighbours_get_no_answer_for_addresses_past_the_limit(network):
    *_, last, beyond = addresses = [LOCAL + n for n in range(257)]
    with network.speculate(str(REMOTE)):
        for address in addresses:
            network.assert_passes(datagram(REMOTE, source=address))
        network.assert_only_first_passes(arp_reply(last, REMOTE), arp_reply(beyond, REMOTE))
    network.assert_arrives(arp_reply(beyond, REMOTE))
