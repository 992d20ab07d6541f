# SPDX-License-Identifier: GPL-2.0-or-later
"""At a limit the VM waits, the monitor answers, and nothing leaves early or is lost."""

import hashlib
import random
import socket
import time
from contextlib import closing

import pytest

import specvm
from lab.guests.service import Service
from lab.host import PATIENCE, wait_for
from lab.machines.devices import Args, Disk, Nic, create_image
from lab.machines.machine import Machine
from lab.machines.vm import StartError
from specvm.guest.agent import SocketAgent
from tests.support.guests.talker import RAW_CHANNELS, talker_guest
from tests.support.observe import (
    QUIET,
    assert_nothing_more,
    held_items,
    run_state,
    wait_until_waiting,
)
from tests.support.specvm_command import command

pytestmark = pytest.mark.fresh(guest=talker_guest)

HELD_LIMIT = 64 << 10
LINES, TEXT = 800, "x" * 200


@pytest.fixture
def tight(start_guest):
    return start_guest(talker_guest, HELD_LIMIT)


def assert_waits(vm, reason):
    wait_until_waiting(vm, reason)
    assert vm.wait_event("SPECULATION_WAITING").data == {"reasons": [reason]}
    assert not vm.agent.answers(QUIET)
    assert run_state(vm) == "running"


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_vm_waits_at_the_held_limit_and_loses_nothing(tight, channel):
    vm, service = tight.vm, tight.services[channel]
    with vm.speculate():
        request = vm.agent.start("say", service.address, TEXT, LINES)
        assert_waits(vm, "held-limit")
        held = vm.status().held_bytes
        assert service.outside.is_silent(QUIET)
        # The limit also counts what it costs to keep each item.
        assert HELD_LIMIT / 2 < vm.status().held_bytes == held < LINES * len(TEXT)

    for n in range(LINES):
        assert service.outside.receive() == f"{n} {TEXT}"
    vm.agent.result(request)
    assert vm.status().waiting == ()


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_failure_ends_the_wait_at_the_held_limit(tight, channel):
    vm, service = tight.vm, tight.services[channel]
    with vm.speculate() as attempt:
        vm.agent.start("say", service.address, TEXT, LINES)
        assert_waits(vm, "held-limit")
        attempt.fail()
    assert vm.wait_event("SPECULATION_WAITING").data == {"reasons": []}
    assert_nothing_more(service)


def test_stop_and_cont_do_not_end_a_wait(tight):
    vm = tight.vm
    with vm.speculate() as attempt:
        vm.agent.start("say", "net", TEXT, LINES)
        assert_waits(vm, "held-limit")
        vm.qmp("stop")
        vm.qmp("cont")
        assert not vm.agent.answers(QUIET)
        vm.qmp("stop")
        attempt.fail()
    assert not vm.agent.answers(QUIET)
    vm.qmp("cont")
    assert_nothing_more(tight.services["net"])


def test_same_output_stays_under_the_default_limit(guest):
    vm = guest.vm
    with vm.speculate() as attempt:
        vm.agent.call("say", "net", TEXT, LINES)
        assert vm.status().waiting == ()
        attempt.fail()


@pytest.mark.long
def test_vm_waits_at_the_default_held_limit(guest):
    vm, service = guest.vm, guest.services["virtio"]
    with vm.speculate() as attempt:
        vm.agent.start("say", service.address, "x" * 1000, 70_000)
        wait_for(lambda: vm.status().waiting == ("held-limit",), "the limit", 5 * PATIENCE)
        assert 56 << 20 < vm.status().held_bytes <= 64 << 20
        attempt.fail()
    assert_nothing_more(service)


@pytest.mark.parametrize("ending", ["commit", "fail"])
def test_input_waits_at_the_limit_and_loses_nothing(tight, ending):
    vm, data = tight.vm, random.Random(ending).randbytes(3 * HELD_LIMIT)
    reader = vm.agent.start("sh", f"head -c {len(data)} /dev/port3 | md5sum")
    wait_for(lambda: "head" in vm.agent.run("ps -o comm"), "the reader")

    speculation = vm.begin()
    vm.channel("spare").socket.sendall(data)
    wait_for(lambda: vm.status().input_bytes >= HELD_LIMIT, "input to reach the limit")
    time.sleep(QUIET)
    assert vm.status().input_bytes < 2 * HELD_LIMIT
    getattr(speculation, ending)()
    assert vm.agent.result(reader).split()[0] == hashlib.md5(data).hexdigest()


def test_vm_waits_at_the_layer_limit_until_the_layer_goes(launch):
    vm = launch(Machine(speculation={"layer-limit": 8 << 20}))
    vm.agent.call("hold", 16)

    def nest_over(pages):
        outer = vm.begin()
        vm.agent.call("dirty", pages)
        memory = vm.agent.call("digest")
        return outer, vm.begin(), memory

    outer, _, _ = nest_over(100)
    assert vm.agent.call("echo", "running") == "running"
    outer.fail()

    outer, inner, memory = nest_over(4096)
    assert_waits(vm, "layer-limit")
    outer.commit()
    vm.agent.call("dirty", 100)
    inner.fail()
    assert vm.agent.call("digest") == memory

    outer, _, _ = nest_over(4096)
    wait_until_waiting(vm, "layer-limit")
    outer.fail()
    assert vm.agent.call("digest") == memory


@pytest.mark.long
def test_receiver_that_takes_nothing_bounds_the_backlog_and_the_exit(launch):
    vm = launch(Machine(devices=[Nic("net", "e1000")]))
    Service(vm, "net")
    wait_for(lambda: vm.agent.run("cat /sys/class/net/net/operstate") == "up", "the link")
    sent = "cat /sys/class/net/net/statistics/tx_packets"
    while int(vm.agent.run(sent)) < 11_000:
        vm.agent.call("say", "net", "x", 2000)
    assert held_items(vm, "net") == 10_000
    vm.quit()


@pytest.mark.parametrize(
    ("property", "bound", "beyond"),
    [
        ("held-limit", 64 << 10, -1),
        ("layer-limit", 64 << 10, -1),
        ("journal-size", 1 << 20, -1),
        ("journal-size", 16 << 40, 1),
    ],
)
def test_size_out_of_range_is_refused_at_start(launch, tmp_path, property, bound, beyond):
    def start(size):
        devices = [Args(["-S"]), Disk("disk", create_image(tmp_path / "disk", 1))]
        launch(Machine(devices=devices, speculation={property: size}), booted=False)

    with pytest.raises(StartError, match=f"{property} must be"):
        start(bound + beyond)
    if beyond < 0:
        start(bound)


def test_oldest_unread_events_go(launch, monkeypatch):
    monkeypatch.setattr("specvm.qemu.monitor.UNREAD_EVENTS", 3)
    vm = launch(Machine(devices=[Args(["-S"])]), booted=False)
    for _ in range(5):
        vm.begin().commit()
    assert [event.data["id"] for event in vm.events()] == [3, 4, 5]


def test_silent_guest_agent_is_given_up(monkeypatch):
    monkeypatch.setattr("specvm.guest.agent.PATIENCE", QUIET)
    ours, theirs = socket.socketpair()
    with (
        theirs,
        closing(SocketAgent("vm", lambda: None, ours)) as agent,
        pytest.raises(specvm.GuestError, match="did not answer"),
    ):
        agent.call("guest-ping", {}, dict)


def test_largest_xml_file(tmp_path):
    path, comments = tmp_path / "domain.xml", f"<!--{' ' * 1000}-->" * 10_000
    domain = f"<domain>{comments}<devices><tpm/></devices></domain>"
    for excess, words in (0, "tpm"), (1, "larger than 10 MiB"):
        path.write_text(domain.ljust((10 << 20) + excess))
        done = command("check", path)
        assert (done.returncode, words in done.stdout + done.stderr) == (1, True)
