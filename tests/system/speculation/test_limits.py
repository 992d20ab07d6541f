# SPDX-License-Identifier: GPL-2.0-or-later
"""At a limit the VM waits, the monitor answers, and nothing leaves early or is lost."""

import socket
from contextlib import closing, suppress
from pathlib import Path

import pytest

import specvm
from lab.guests.service import Service
from lab.host import PATIENCE, wait_for
from lab.machines.devices import Nic
from lab.machines.machine import Machine
from lab.machines.vm import held_items
from specvm.guest.agent import SocketAgent
from tests.support.guests.talker import RAW_CHANNELS, talker_guest
from tests.support.observe import (
    assert_nothing_more,
    run_state,
    wait_until_waiting,
)
from tests.support.sentinels import assert_silent, settle
from tests.support.specvm_command import command

pytestmark = pytest.mark.fresh(guest=talker_guest)

HELD_LIMIT = 64 << 10
LINES, TEXT = 800, "x" * 200


@pytest.fixture
def tight(start_guest):
    return start_guest(talker_guest, HELD_LIMIT)


def stands_still(vm):
    """Gives the guest a request. A vCPU that may run has moved on by the time that it sleeps."""

    def is_asleep(cpu):
        stat = Path(f"/proc/{vm.process.pid}/task/{cpu['thread-id']}/stat").read_text()
        return stat.rpartition(")")[2].split()[0] == "S"

    registers = vm.hmp("info registers -a")
    request = vm.agent.start("echo")
    settle(vm)
    wait_for(lambda: all(map(is_asleep, vm.qmp("query-cpus-fast"))), "the vCPUs to sleep")
    with suppress(TimeoutError):
        vm.agent.result(request, 0)
        return False
    return vm.hmp("info registers -a") == registers


def assert_waits(vm, reason):
    wait_until_waiting(vm, reason)
    assert vm.wait_event("SPECULATION_WAITING").data == {"reasons": [reason]}
    assert stands_still(vm)
    assert run_state(vm) == "running"


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_vm_waits_at_the_held_limit_and_loses_nothing(tight, channel):
    vm, service = tight.vm, tight.services[channel]
    with vm.speculate():
        request = vm.agent.start("say", service.address, TEXT, LINES)
        assert_waits(vm, "held-limit")
        held = vm.status().held_bytes
        assert stands_still(vm)
        assert_silent(vm, service.outside)
        # The limit also counts what it costs to keep each item.
        assert HELD_LIMIT / 2 < vm.status().held_bytes == held < LINES * len(TEXT)

    for n in range(LINES):
        assert service.outside.receive() == f"{n} {TEXT}"
    vm.agent.result(request)
    assert vm.status().waiting == ()


def test_stop_and_cont_do_not_end_a_wait(tight):
    vm = tight.vm
    with vm.speculate() as attempt:
        vm.agent.start("say", "net", TEXT, LINES)
        assert_waits(vm, "held-limit")
        vm.qmp("stop")
        vm.qmp("cont")
        assert stands_still(vm)
        vm.qmp("stop")
        attempt.fail()
    assert stands_still(vm)
    vm.qmp("cont")
    assert_nothing_more(tight.services["net"])


def test_stop_and_cont_are_the_operators_and_outlast_a_failure(guest):
    vm = guest.vm
    speculation = vm.begin()
    vm.qmp("stop")
    speculation.fail()
    assert run_state(vm) == "paused"
    assert stands_still(vm)

    speculation = vm.begin()
    assert run_state(vm) == "paused"
    vm.qmp("cont")
    speculation.fail()
    assert run_state(vm) == "running"
    wait_for(lambda: not stands_still(vm), "the guest to run")
    vm.agent.wait_ready()


@pytest.mark.long
def test_vm_waits_at_the_default_held_limit(guest):
    vm, service = guest.vm, guest.services["virtio"]
    with vm.speculate() as attempt:
        vm.agent.start("say", service.address, "x" * 1000, 70_000)
        wait_for(lambda: vm.status().waiting == ("held-limit",), "the limit", 5 * PATIENCE)
        assert 56 << 20 < vm.status().held_bytes <= 64 << 20
        attempt.fail()
    assert_nothing_more(service)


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


def test_silent_guest_agent_is_given_up(monkeypatch):
    monkeypatch.setattr("specvm.guest.agent.PATIENCE", 0.01)
    ours, theirs = socket.socketpair()
    with (
        theirs,
        closing(SocketAgent("vm", lambda: None, ours)) as agent,
        pytest.raises(specvm.GuestError, match="did not answer"),
    ):
        agent.call("guest-ping", {}, dict)


def test_largest_xml_file(tmp_path):
    path, comments = tmp_path / "domain.xml", f"<!--{' ' * 1000}-->" * 10_000
    domain = f"<domain>{comments}<devices><vsock/></devices></domain>"
    for excess, words in (0, "vsock"), (1, "larger than 10 MiB"):
        path.write_text(domain.ljust((10 << 20) + excess))
        done = command("check", path)
        assert (done.returncode, words in done.stdout + done.stderr) == (1, True)
