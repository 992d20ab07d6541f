# SPDX-License-Identifier: GPL-2.0-or-later
"""The gate lets a connection go when what it depends on is durable, and no earlier."""

import socket

import pytest

from lab.guests.driver import MODULE_IN_GUEST
from lab.guests.kernel import DEFAULT_SERIES, NEWEST, available_series
from lab.host import wait_for
from lab.machines.devices import GUEST_ADDRESS
from lab.network.lan import LanNic
from lab.network.lines import Lines
from specvm.cli.status_text import format_status
from tests.support.guests.hinted import ADDRESSES, BYSTANDER, SET_UP, WRITER, hinted_guest
from tests.support.observe import assert_kernel_is_healthy, reboot_guest
from tests.support.sentinels import assert_silent

pytestmark = pytest.mark.fresh(guest=hinted_guest)

START, STOP = "specvm-guest start", "specvm-guest stop"


@pytest.mark.quick
@pytest.mark.parametrize("family", ADDRESSES)
def test_bystander_answers_while_the_writer_is_held(guest, family):
    before = guest.hints
    guest.assert_hints_work(ADDRESSES[family])

    after = guest.hints
    assert after.state == "active"
    assert after.early_packets > before.early_packets
    assert after.early_bytes > before.early_bytes
    assert after.waited_packets > before.waited_packets
    assert f"active, {after.early_packets} packets" in format_status(guest.vm.status())


def test_without_early_release_the_bystander_waits(guest):
    def switch(value):
        guest.vm.qmp("qom-set", {"path": "hints", "property": "early-release", "value": value})

    switch(False)
    assert guest.hints.state == "off"
    guest.assert_whole_vm_waits()
    switch(True)
    guest.assert_hints_work()


@pytest.mark.parametrize("family", ADDRESSES)
def test_new_connections_are_served(guest, family):
    with guest.flush_pending():
        assert guest.connect(BYSTANDER, ADDRESSES[family]).ask("add") == "1"


def test_order_holds_in_each_flow(guest):
    writer, bystander = guest.talking(WRITER), guest.talking(BYSTANDER)
    numbers = [str(number) for number in range(2000)]
    with guest.flush_pending(writer):
        for each in (writer, bystander):
            each.send(f"count {len(numbers)}")
        assert [bystander.receive() for _ in numbers] == numbers
        assert_silent(guest.vm, writer)
    assert writer.receive().isdigit()
    assert [writer.receive() for _ in numbers] == numbers

    # TCP would have hidden a wrong order from the two.
    names, counts = guest.client.run("grep", "^TcpExt", "/proc/net/netstat").splitlines()
    assert dict(zip(names.split(), counts.split(), strict=True))["TCPOFOQueue"] == "0"


def test_a_close_waits(guest):
    with guest.flush_pending(verb="leave") as writer:
        assert_silent(guest.vm, writer)
    with pytest.raises(EOFError):
        writer.receive()


def test_a_reused_port_does_not_inherit_a_free_pass(guest):
    guest.talking(WRITER, source_port=7777).close()
    with guest.flush_pending(guest.talking(WRITER, source_port=7777)) as writer:
        assert_silent(guest.vm, writer)
    assert writer.receive().isdigit()


def test_other_protocols_wait(guest):
    with guest.client.socket(type=socket.SOCK_DGRAM) as udp:
        udp.connect((GUEST_ADDRESS, 9))
        with guest.flush_pending():
            before = guest.vm.status().held_bytes
            udp.send(1000 * b"x")
            wait_for(lambda: guest.vm.status().held_bytes > before + 500, "ICMP's answer")
            assert_silent(guest.vm, Lines(udp))
        with pytest.raises(ConnectionRefusedError):
            udp.recv(1)


def test_forwarded_packets_wait(guest):
    """The inner service has a hint, which the outer namespace cannot vouch for."""
    guest.vm.agent.run("""
        set -e
        unshare -n store 7000 /tmp/inner
        inner=$(ps -o pid,comm,args | awk '$2 == "store" && /inner/ {print $1}')
        ip link add veth1 type veth
        ip link set veth0 netns $inner
        nsenter -t $inner -n sh -c 'ip address add 10.0.3.2/24 dev veth0; ip link set veth0 up
                                    ip route add default via 10.0.3.1'
        ip address add 10.0.3.1/24 dev veth1
        ip link set veth1 up
        echo 1 >/proc/sys/net/ipv4/ip_forward
    """)
    guest.client.ip(f"route replace 10.0.3.0/24 via {GUEST_ADDRESS}")
    forwarded, local = guest.talking(7000, "10.0.3.2"), guest.talking(BYSTANDER)
    with guest.flush_pending():
        guest.assert_waits(forwarded)
        assert local.ask("add") == "1"
    assert forwarded.receive() == "wait"


def test_a_barrier_returns_at_the_commit(guest):
    guest.assert_barrier_works()


def test_held_flows_are_reported_and_discarded(guest):
    clients = [guest.talking(BYSTANDER) for _ in range(3)]
    with guest.vm.speculate() as attempt:
        for each in clients:
            guest.assert_waits(each)
        (lan,) = (each for each in guest.vm.status().channels if each.name == "lan")
        assert lan.held_items >= len(clients)
        assert "explicit" in lan.waits_for
        attempt.fail()
    for each in clients:
        assert each.receive() == "wait"
        assert each.ask("once") == "once"


def test_the_whole_vm_waits_without_tracker_or_driver(guest):
    guest.vm.agent.run(STOP)
    assert guest.hints.state == "no-tracker"
    guest.assert_whole_vm_waits()

    guest.vm.agent.run("rmmod specvm")
    assert guest.hints.state == "no-driver"
    guest.assert_whole_vm_waits()

    guest.vm.agent.run(f"insmod {MODULE_IN_GUEST} && {START}")
    guest.talking(BYSTANDER)
    guest.assert_hints_work()
    assert_kernel_is_healthy(guest.vm)


@pytest.mark.long
@pytest.mark.parametrize("how", ["unload", "unbind"])
def test_removing_the_driver_under_the_tracker_ends_hints(guest, how):
    driver = "/sys/bus/pci/drivers/specvm"
    slot = guest.vm.agent.run(f"basename {driver}/0000:*")
    remove, restore = {
        "unload": ("rmmod specvm", f"insmod {MODULE_IN_GUEST}"),
        "unbind": (f"echo {slot} >{driver}/unbind", f"echo {slot} >{driver}/bind"),
    }[how]
    bystander = guest.talking(BYSTANDER)
    bystander.send("count 100000")
    guest.vm.agent.run(remove)
    bystander.close()
    guest.assert_whole_vm_waits()

    guest.vm.agent.run(f"{restore} && {START}")
    guest.talking(BYSTANDER)
    guest.assert_hints_work()
    assert_kernel_is_healthy(guest.vm)


def test_hints_survive_a_rollback(guest):
    with guest.vm.speculate() as attempt:
        guest.vm.agent.run("sync; rmmod specvm")
        assert guest.hints.state == "no-driver"
        attempt.fail()
    guest.assert_hints_work()


@pytest.mark.thorough
def test_hints_end_with_a_reboot_unless_that_is_rolled_back(guest):
    with guest.vm.speculate() as attempt:
        reboot_guest(guest.vm)
        assert guest.hints.state == "no-tracker"
        attempt.fail()
    guest.assert_hints_work()
    assert_kernel_is_healthy(guest.vm)


@pytest.mark.long
def test_hints_start_again_after_a_reboot():
    with hinted_guest() as guest:
        guest.assert_hints_work()
        reboot_guest(guest.vm)
        guest.vm.wait_booted()
        guest.vm.agent.run(SET_UP)
        guest.greet()
        guest.assert_hints_work()


@pytest.mark.long
def test_hints_survive_a_suspend_to_ram():
    with hinted_guest(type="pc") as guest:
        guest.vm.agent.start("sh", "echo deep >/sys/power/mem_sleep; echo mem >/sys/power/state")
        guest.vm.wait_event("SUSPEND")
        guest.vm.qmp("system_wakeup")
        guest.vm.agent.wait_ready()
        guest.assert_hints_work()
        guest.assert_barrier_works()


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        *({"kernel_series": each} for each in available_series() if each != DEFAULT_SERIES),
        {"kernel_series": NEWEST},
        {"nic": LanNic("lan", "e1000", vnet_header=False), "kernel_args": "pci=nomsi"},
        {"nic": LanNic("lan", tap_queues=2), "cpus": 2},
    ],
    ids=lambda changes: changes.get("kernel_series") or changes["nic"].model,
)
def test_other_machines(changes):
    with hinted_guest(**changes) as guest:
        for address in ADDRESSES.values():
            guest.assert_hints_work(address)
        guest.assert_barrier_works()
        assert_kernel_is_healthy(guest.vm)
