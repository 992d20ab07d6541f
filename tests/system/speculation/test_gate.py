# SPDX-License-Identifier: GPL-2.0-or-later
"""Nothing leaves early: packets and characters, as their receivers see them."""

import signal

import pytest

from lab.guests.service import Service
from lab.host import PATIENCE, wait_for
from lab.machines.devices import Disk, Nic, Serial, create_image
from lab.machines.machine import Machine
from lab.storage import powercut
from tests.support.guests.talker import ALLOWED_CHANNELS, GATED_CHANNELS, RAW_CHANNELS, talker_guest
from tests.support.observe import QUIET, assert_held, assert_nothing_more, held_items

pytestmark = pytest.mark.fresh(guest=talker_guest)


@pytest.mark.quick
@pytest.mark.parametrize("channel", GATED_CHANNELS)
def test_reply_is_held_until_commit(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    assert service.outside.ask("unheld") == "unheld"

    speculation = vm.begin()
    service.deliver("held")
    assert_held(vm, channel, service.outside)
    speculation.commit()
    assert service.outside.receive() == "held"
    assert_nothing_more(service)


@pytest.mark.quick
@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_output_of_a_failed_speculation_never_leaves(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    speculation = vm.begin()
    vm.agent.call("say", service.address, "wrong")
    assert_held(vm, channel, service.outside)
    speculation.fail()
    assert held_items(vm, channel) == 0

    with vm.speculate():
        vm.agent.call("say", service.address, "right")
    assert service.outside.receive() == "right"
    assert_nothing_more(service)


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_held_output_leaves_in_order_and_before_later_output(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    with vm.speculate():
        vm.agent.call("say", service.address, "held", 600)
        assert_held(vm, channel, service.outside)
    # Nobody reads yet, so the receiver is still busy with the backlog.
    later = vm.agent.start("say", service.address, "later", 50)

    expected = [f"{n} held" for n in range(600)] + [f"{n} later" for n in range(50)]
    for line in expected:
        assert service.outside.receive() == line
    vm.agent.result(later)


def test_backlog_larger_than_the_receivers_socket_arrives_whole(guest):
    vm, service = guest.vm, guest.services["virtio"]
    text = "x" * 1000
    with vm.speculate():
        vm.agent.call("say", service.address, text, 2000)
    assert vm.status().held_bytes > 0
    for n in range(2000):
        assert service.outside.receive() == f"{n} {text}"


def test_committed_output_that_awaits_a_slow_receiver_survives_a_later_failure(guest):
    vm, service = guest.vm, guest.services["net"]
    with vm.speculate():
        vm.agent.call("say", "net", "x" * 1000, 1000)
    with vm.speculate() as attempt:
        vm.agent.call("say", "net", "wrong")
        attempt.fail()
    for n in range(1000):
        assert service.outside.receive().startswith(f"{n} x")
    assert_nothing_more(service)


def test_console_file_is_held_until_commit(guest):
    vm = guest.vm
    with vm.speculate() as attempt:
        vm.agent.run("echo withdrawn >/dev/ttyS0")
        attempt.fail()
    with vm.speculate():
        vm.agent.run("echo announced >/dev/ttyS0")
        wait_for(lambda: held_items(vm, "console"), "output on the console")
        assert "announced" not in vm.console()
    wait_for(lambda: "announced" in vm.console(), "the released line")
    assert "withdrawn" not in vm.console()


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_commit_releases_output_while_the_vm_is_stopped(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    speculation = vm.begin()
    service.deliver("held")
    assert_held(vm, channel, service.outside)
    vm.qmp("stop")
    assert service.outside.is_silent(QUIET)
    speculation.commit()
    assert service.outside.receive() == "held"
    vm.qmp("cont")


@pytest.mark.quick
@pytest.mark.parametrize("channel", ALLOWED_CHANNELS)
def test_allowed_channel_passes_while_others_are_held(guest, channel):
    vm, gated = guest.vm, guest.services["net"]
    with vm.speculate():
        gated.deliver("held")
        assert guest.services[channel].outside.ask("passes") == "passes"
        assert_held(vm, "net", gated.outside)
    assert gated.outside.receive() == "held"


def test_monitor_on_a_mux_answers_while_the_guests_bytes_are_held(launch):
    class SerialAndMonitor:
        def plug(self, wiring):
            wiring.add_socket_chardev("mux", ",mux=on")
            wiring.args += ["-mon", "chardev=mux,mode=readline"]
            wiring.add("-device", {"driver": "isa-serial", "chardev": "mux"})

    def lines_until(end):
        lines = []
        while not lines or end not in lines[-1]:
            lines.append(service.outside.receive())
        return "\n".join(lines)

    def ask_monitor():
        switch_focus = b"\x01c"
        service.outside.socket.sendall(switch_focus + b"info status\n")
        seen = lines_until("VM status: running")
        service.outside.socket.sendall(switch_focus)
        return seen

    vm = launch(Machine(devices=[SerialAndMonitor()]))
    service = Service(vm, "/dev/ttyS1", "mux")
    service.deliver("unheld")
    lines_until("unheld")

    with vm.speculate() as attempt:
        vm.agent.call("say", service.address, "wrong")
        service.deliver("replayed")
        seen = ask_monitor()
        assert "wrong" not in seen
        assert "replayed" not in seen
        attempt.fail()
    service.outside.send("last")
    seen = lines_until("last")
    assert seen.count("replayed") == 1
    assert "wrong" not in seen
    assert "status" not in seen, "what was typed at the monitor must not be replayed"


@pytest.mark.parametrize("ending", ["quit", "signal"])
@pytest.mark.thorough_cases("signal")
def test_ending_qemu_releases_only_what_was_committed(launch, ending):
    vm = launch(Machine(devices=[Nic("net"), Serial("virtio", "virtio")]))
    net, port = Service(vm, "net"), Service(vm, "/dev/port2", "virtio")
    with vm.speculate():
        net.deliver("committed")
        port.deliver("committed")
    vm.begin()
    net.deliver("open")
    port.deliver("open")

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


def test_allowed_channel_is_gated_while_no_speculation_is_open(launch, tmp_path):
    with powercut.mount(tmp_path / "storage") as storage:
        disk = Disk("disk", create_image(storage.path / "disk", 1))
        properties = {"xsync": True, "journal-size": 16 << 20, "allow": ["agent", "free"]}
        vm = launch(Machine(devices=[storage, disk, Serial("free")], speculation=properties))
        free = vm.channel("free")
        flush_and_tell = "dd if=/init of=/dev/vda conv=fsync; echo flushed >/dev/ttyS1"

        with vm.speculate() as attempt:
            vm.agent.run(flush_and_tell)
            assert free.receive() == "flushed\r"
            attempt.fail()

        with storage.stalled_syncs():
            request = vm.agent.start("sh", flush_and_tell)
            assert_held(vm, "free", free)
        assert free.receive() == "flushed\r"
        vm.agent.result(request)
        vm.quit()
