# SPDX-License-Identifier: GPL-2.0-or-later
"""The switch sends the guest's traffic to the host that runs it, and no other host speaks up."""

import struct
from contextlib import suppress

import pytest

from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import wait_state
from lab.machines.devices import GUEST_ADDRESS, Args
from lab.machines.machine import Machine
from lab.machines.vm import held_items
from lab.network.lan import LanNic
from tests.support.guests.hinted import EARLY, hinted_guest
from tests.support.observe import assert_waits_for
from tests.support.supervision import restart

OWN_MAC = "52:54:00:00:00:01"
CHOSEN_MAC = "02:00:00:00:07:07"
MAX_ADDRESSES = 256
# Linux takes the tag out of a frame, and reports it beside it.
SOL_PACKET, PACKET_AUXDATA, AUXDATA_VLAN = 263, 8, "16xH"


def frames_from(sniffer, mac):
    """All that have come so far."""
    frames = []
    sniffer.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            frames.append(sniffer.recv(1 << 16))
    return [each for each in frames if each[6:12].hex(":") == mac]


def test_switch_finds_an_address_that_the_guest_has_chosen(launch_cluster):
    """An e1000 does not ask the guest to announce itself."""
    pair = launch_cluster(Machine(devices=[LanNic("lan", "e1000")]))
    client = pair.network.client
    client.ip(f"neighbour replace {GUEST_ADDRESS} lladdr {CHOSEN_MAC} dev lan nud permanent")
    pair.primary.agent.run(f"""
        ip link set dev lan address {CHOSEN_MAC}
        arp -s {client.address} 02:00:00:00:01:64
        until ping -c 1 -W 1 {client.address}; do :; done
    """)
    pair.protect()
    assert pair.network.port_of(CHOSEN_MAC) == "a"
    pair.fail_over()
    wait_for(lambda: pair.network.port_of(OWN_MAC) == "b", "QEMU's own announcement")
    assert pair.network.port_of(CHOSEN_MAC) == "b"


@pytest.mark.thorough
def test_takeover_announces_the_latest_addresses_in_their_vlans(launch_cluster):
    macs = [f"02:00:00:07:{n >> 8:02x}:{n & 255:02x}" for n in range(MAX_ADDRESSES + 1)]
    pair = launch_cluster(Machine(devices=[LanNic("lan")], modules=["8021q"]))
    pair.primary.agent.run("""
        set -e
        ip link add link lan name vlan type vlan id 7
        ip address add 192.0.2.7/24 dev vlan
        echo 1 >/proc/sys/net/ipv4/conf/vlan/arp_notify
        ip link set dev vlan up
    """)
    for first in range(0, len(macs), 32):
        some = " ".join(macs[first : first + 32])
        pair.primary.agent.run(f"for mac in {some}; do ip link set dev vlan address $mac; done")
    wait_for(lambda: pair.network.port_of(macs[-1]) == "a", "the last address")
    pair.protect()
    with pair.network.client.sniff() as sniffer:
        pair.fail_over()
        sniffer.settimeout(PATIENCE)
        sniffer.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)
        frame = b""
        while frame[6:12].hex(":") not in macs:
            frame, details, _, _ = sniffer.recvmsg(1 << 16, 256)
        assert struct.unpack_from(AUXDATA_VLAN, details[0][2]) == (7,)
    wait_for(lambda: pair.network.port_of(macs[-1]) == "b", "the announcements")
    wait_for(lambda: pair.network.port_of(macs[2]) == "b", "the announcements")
    assert pair.network.port_of(macs[0]) != "b"


def test_allowed_nic_is_silent_while_the_guest_may_run_elsewhere(launch_cluster, tmp_path):
    speculation = {"allow": ["agent", "lan"], "journal": str(tmp_path / "journal")}
    machine = Machine(devices=[LanNic("lan"), Args(["-S"])], speculation=speculation)
    pair = launch_cluster(machine, booted=False)
    once = {"initial": 1, "max": 1, "rounds": 1, "step": 1}

    def assert_announcement_is_held(vm):
        vm.qmp("announce-self", once)
        wait_for(lambda: held_items(vm, "lan"), "the announcement at the gate")
        assert frames_from(sniffer, OWN_MAC) == []

    with pair.network.client.sniff() as sniffer:
        vm = pair.primary
        vm.qmp("cont")
        speculation["journal"] = str(tmp_path / "standby's journal")
        standby = pair.protect(on_loss="wait")
        vm.qmp("announce-self", once)
        wait_for(lambda: frames_from(sniffer, OWN_MAC), "the announcement")
        standby.kill()
        wait_state(vm, "lost")
        assert_announcement_is_held(vm)

        vm.kill()
        speculation["journal"] = str(tmp_path / "journal")
        vm = restart(pair, vm)
        vm.qmp("cont")
        assert vm.status().replication.state == "unconfirmed"
        assert_announcement_is_held(vm)
        vm.unprotect(force=True)
        wait_for(lambda: frames_from(sniffer, OWN_MAC), "the frame that was held")


@pytest.mark.thorough
@pytest.mark.fresh(guest=hinted_guest)
def test_resets_wait_until_the_primary_knows_that_it_goes_on(guest):
    with guest.client.sniff() as sniffer:
        standby = guest.pair.protect(on_loss="wait")
        early = guest.talking(EARLY)
        attempt = guest.vm.begin()
        assert early.ask("add") == "1"
        standby.kill()
        wait_state(guest.vm, "lost")
        frames_from(sniffer, OWN_MAC)
        attempt.fail()
        assert_waits_for(guest.vm, "replica", "lan", early)
        assert frames_from(sniffer, OWN_MAC) == []

        guest.vm.unprotect(force=True)
        with pytest.raises(ConnectionResetError):
            early.receive()
