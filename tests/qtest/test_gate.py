# SPDX-License-Identifier: GPL-2.0-or-later
"""Nothing leaves early: packets and characters, as their receivers see them."""

import os
import signal
import struct

import pytest

from lab.host import PATIENCE, wait_for
from lab.machines.devices import Args, Disk, Nic, Serial, create_image, escape
from lab.machines.vm import held_items
from lab.qtest.guest import bare_guest
from lab.qtest.ports import Uart
from tests.support.guests.bare import (
    ALLOWED,
    GATED,
    assert_heard_only,
    assert_held,
    assert_nothing_more,
    bare_talker,
    numbered,
    receive_all,
)

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker)]

SOL_PACKET, PACKET_STATISTICS = 263, 6


@pytest.mark.parametrize("channel", GATED)
def test_output_is_held_until_commit(guest, channel):
    port = guest.ports[channel]
    port.say("unheld")
    # The control: output that is not held is there at once.
    assert port.outside.receive(0) == "unheld"

    speculation = guest.vm.begin()
    port.say("held")
    guest.step(60)
    assert_held(guest, channel)
    speculation.commit()
    assert port.outside.receive() == "held"
    assert_nothing_more(port)


@pytest.mark.parametrize("channel", GATED)
def test_output_of_a_failed_speculation_never_leaves(guest, channel):
    vm, port = guest.vm, guest.ports[channel]
    speculation = vm.begin()
    port.say("wrong")
    assert_held(guest, channel)
    speculation.fail()
    assert held_items(vm, channel) == 0

    with vm.speculate():
        port.say("right")
    assert port.outside.receive() == "right"
    assert_nothing_more(port)


@pytest.mark.parametrize("channel", GATED)
def test_held_output_leaves_in_order_and_before_later_output(guest, channel):
    port, held, later = guest.ports[channel], numbered("held", 600), numbered("later", 50)
    with guest.vm.speculate():
        port.say(*held)
        assert_held(guest, channel)
    # Nobody reads yet, so the receiver is still busy with the backlog.
    sending = port.start_saying(later)
    assert receive_all(port, 650, sending) == held + later


def test_backlog_larger_than_the_receivers_socket_arrives_whole(guest):
    port, lines = guest.ports["virtio"], numbered("x" * 1000, 1000)
    with guest.vm.speculate():
        port.say(*lines)
    assert guest.vm.status().held_bytes > 0
    assert [port.outside.receive() for _ in lines] == lines


@pytest.mark.parametrize("is_unplugged", [False, True])
def test_backlog_of_many_slices_leaves_unasked_while_it_has_a_link(start_guest, is_unplugged):
    # A tap never pushes back, so nothing but the gate's own timer goes on after a slice.
    guest = start_guest(bare_guest, Nic("net", tap_queues=1))
    vm, port, lines = guest.vm, guest.ports["net"], numbered("small", 20_000)
    with vm.speculate():
        port.say(*lines)
        assert held_items(vm, "net") == len(lines)
    if is_unplugged:
        vm.qmp("set_link", {"name": "net", "up": False})
    wait_for(lambda: not held_items(vm, "net"), "an empty gate")
    # The receiver has room for few of them, but counts those that it drops too.
    statistics = port.outside.socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8)
    assert struct.unpack("II", statistics)[0] == len(lines)


def test_committed_output_that_awaits_a_slow_receiver_survives_a_later_failure(guest):
    vm, port, lines = guest.vm, guest.ports["net"], numbered("x" * 1000, 500)
    with vm.speculate():
        port.say(*lines)
    backlog = held_items(vm, "net")
    with vm.speculate() as attempt:
        port.start_saying(["wrong"])
        assert held_items(vm, "net") > backlog > 0
        attempt.fail()
    assert [port.outside.receive() for _ in lines] == lines
    assert_nothing_more(port)


def test_console_file_is_held_until_commit(start_guest, tmp_path):
    file = tmp_path / "console"
    guest = start_guest(bare_guest, Args(["-serial", f"file:{escape(file)}"]))
    vm, console = guest.vm, Uart(guest.bus, "serial0", 0)
    with vm.speculate() as attempt:
        console.say("withdrawn")
        attempt.fail()
    with vm.speculate():
        console.say("announced")
        assert file.read_text() == ""
    assert file.read_text() == "announced\n"


@pytest.mark.parametrize("channel", GATED)
def test_commit_releases_output_while_the_vm_is_stopped(guest, channel):
    port = guest.ports[channel]
    speculation = guest.vm.begin()
    port.say("held")
    guest.vm.qmp("stop")
    assert_held(guest, channel)
    speculation.commit()
    assert port.outside.receive() == "held"


@pytest.mark.parametrize("channel", ALLOWED)
def test_allowed_channel_passes_while_others_are_held(guest, channel):
    with guest.vm.speculate():
        guest.ports["net"].say("held")
        guest.ports[channel].say("passes")
        assert guest.ports[channel].outside.receive() == "passes"
        assert_held(guest, "net")
    assert guest.ports["net"].outside.receive() == "held"


def test_monitor_on_a_mux_answers_while_the_guests_bytes_are_held(start_guest):
    class SerialAndMonitor:
        def plug(self, wiring):
            wiring.add_socket_chardev("mux", ",mux=on")
            wiring.args += ["-mon", "chardev=mux,mode=readline"]
            wiring.add("-device", {"driver": "isa-serial", "chardev": "mux"})

    def lines_until(end):
        lines = []
        while not lines or end not in lines[-1]:
            lines.append(port.outside.receive())
        return "\n".join(lines)

    def ask_monitor():
        switch_focus = b"\x01c"
        port.outside.socket.sendall(switch_focus + b"info status\n")
        seen = lines_until("VM status: running")
        port.outside.socket.sendall(switch_focus)
        return seen

    guest = start_guest(bare_guest, SerialAndMonitor())
    port = Uart(guest.bus, "mux", 0)
    port.say("unheld")
    lines_until("unheld")

    with guest.vm.speculate() as attempt:
        port.say("wrong")
        port.deliver("replayed")
        assert "wrong" not in ask_monitor()
        attempt.fail()
    # What was typed at the monitor is not replayed.
    assert_heard_only(port, "replayed")
    port.say("last")
    assert "wrong" not in lines_until("last")


@pytest.mark.parametrize("ending", ["quit", "signal"])
def test_ending_qemu_releases_only_what_was_committed(guest, ending):
    vm, net, port = guest.vm, guest.ports["net"], guest.ports["virtio"]
    with vm.speculate():
        net.say("committed")
        port.say("committed")
    vm.begin()
    net.say("open")
    port.say("open")

    if ending == "quit":
        vm.quit()
    else:
        vm.process.send_signal(signal.SIGTERM)
        assert vm.process.wait(PATIENCE) == 0
    assert net.outside.receive() == "committed"
    assert net.outside.is_silent(0)
    assert port.outside.receive() == "committed"
    with pytest.raises(EOFError):
        port.outside.receive()


def test_allowed_channel_is_gated_while_no_speculation_is_open(storage, start_guest):
    devices = storage, Disk("disk", create_image(storage.path / "disk", 1)), Serial("free")
    guest = start_guest(bare_guest, *devices, xsync=True, journal_size=16 << 20, allow=["free"])
    disk, free = guest.disks["disk"], guest.ports["free"]

    def flush_and_tell():
        disk.write(0, b"data")
        disk.flush()
        free.say("flushed")

    with guest.vm.speculate() as attempt:
        flush_and_tell()
        assert free.outside.receive() == "flushed"
        attempt.fail()

    with storage.stalled_syncs():
        flush_and_tell()
        storage.wait_stalled()
        assert_held(guest, "free")
    assert free.outside.receive() == "flushed"


def test_tap_that_asks_for_vhost_is_gated_whether_or_not_the_host_has_it(start_guest):
    guest = start_guest(bare_guest, Nic("net", tap_queues=1, netdev="vhost=on"))
    has_warned = any(
        "warning" in line and "runs without vhost" in line
        for line in guest.vm.qemu_output().splitlines()
    )
    assert has_warned != os.access("/dev/vhost-net", os.R_OK | os.W_OK)
    with guest.vm.speculate():
        guest.ports["net"].say("held")
        assert_held(guest, "net")
    assert guest.ports["net"].outside.receive() == "held"
