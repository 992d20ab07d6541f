# SPDX-License-Identifier: GPL-2.0-or-later
"""The object is all that a command line needs, however the rest is written."""

from contextlib import closing
from ipaddress import IPv4Address

import pytest

from lab.host import wait_for
from lab.machines.devices import GUEST_ADDRESS, Args, Serial, escape
from lab.machines.vm import held_items
from lab.network.lines import Lines
from lab.qtest.guest import BareGuest, BareMachine, bare_guest
from lab.qtest.packets import arp_request
from lab.qtest.ports import NetPort, Uart
from tests.support.guests.bare import assert_held, assert_nothing_more

pytestmark = pytest.mark.quick

OBJECT = Args(["-object", "speculation,id=spec,allow=free,allow=other"])


def assert_speculates(guest, name):
    """RAM rolls back, and the channel is gated."""
    guest.ram.dirty(100)
    memory = guest.ram.digest()
    with guest.vm.speculate() as attempt:
        guest.ram.dirty(4000)
        assert guest.ram.digest() != memory
        guest.ports[name].say("wrong")
        assert_held(guest, name)
        attempt.fail()
    assert guest.ram.digest() == memory
    assert_nothing_more(guest.ports[name])


@pytest.mark.parametrize(
    "memory",
    [
        "-object memory-backend-ram,id=pc.ram,size=64M -machine memory-backend=pc.ram",
        # The pages that the test changes are in both.
        "-object memory-backend-ram,id=a,size=40M -numa node,memdev=a "
        "-object memory-backend-ram,id=b,size=24M -numa node,memdev=b",
    ],
    ids=["libvirt", "numa"],
)
def test_object_that_comes_last_covers_ram_backends_and_devices_before_it(launch, memory):
    devices = [Args(memory.split()), Serial("uart"), Serial("free"), Serial("other"), OBJECT]
    vm = launch(BareMachine(devices=devices, speculation=None), booted=False)
    assert {each.name for each in vm.status().channels if each.allow} == {"free", "other"}
    assert_speculates(BareGuest(vm, devices), "uart")


@pytest.mark.parametrize(
    "network",
    [
        "-nic user,model=virtio-net-pci,restrict=on",
        "-net nic,model=virtio-net-pci -net user,restrict=on",
    ],
    ids=["nic", "hub"],
)
def test_shorthand_options_are_gated(start_guest, tmp_path, network):
    socket = f"unix:{escape(tmp_path / 'uart')},server=on,wait=off"
    guest = start_guest(bare_guest, Args([*network.split(), "-serial", "none", "-serial", socket]))
    vm, bus = guest.vm, guest.bus

    (name,) = (each.name for each in vm.status().channels if each.kind == "net")
    nic = NetPort(bus, name, "1af4:1000")
    with vm.speculate():
        nic.send(arp_request(IPv4Address(GUEST_ADDRESS), IPv4Address("10.0.2.2")))
        assert (held_items(vm, name), nic.received()) == (1, [])
    wait_for(nic.received, "the gateway's answer")

    uart = guest.ports["serial1"] = Uart(bus, "serial1", 1)
    with closing(Lines.unix(tmp_path / "uart")) as uart.outside:
        assert_speculates(guest, "serial1")
