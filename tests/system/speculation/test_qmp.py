# SPDX-License-Identifier: GPL-2.0-or-later
"""What a controller is told: status, events and errors."""

import pytest

from lab.host import wait_for
from lab.machines.devices import Args
from lab.machines.machine import Machine
from tests.support.guests.talker import talker_guest
from tests.support.observe import assert_held, assert_nothing_more, open_ids, refusal, run_state

pytestmark = pytest.mark.fresh(guest=talker_guest)


@pytest.mark.quick
def test_status_tells_what_is_held_and_why(guest):
    vm, service = guest.vm, guest.services["net"]
    with vm.speculate() as speculation:
        vm.agent.call("say", "net", "x" * 500, 3)
        assert_held(vm, "net", service.outside)
        status = vm.status()
    channels = {channel.name: channel for channel in status.channels}

    assert [each.id for each in status.open] == [speculation.id]
    assert status.open[0].age >= channels["net"].held_for > 0
    assert channels["net"].held_items == 3
    assert 1500 < channels["net"].held_bytes <= status.held_bytes
    assert channels["net"].waits_for == ("explicit",)
    assert status.marks["explicit"].current > status.marks["explicit"].committed
    assert (channels["uart"].held_items, channels["uart"].waits_for) == (0, ())

    assert [service.outside.receive()[0] for _ in range(3)] == ["0", "1", "2"]
    wait_for(lambda: vm.status().held_bytes == 0, "the gate to empty")
    marks = vm.status().marks["explicit"]
    assert marks.current <= marks.committed


def test_status_lists_every_guest_channel_and_no_monitor(guest):
    status = guest.vm.status()
    assert {(channel.name, channel.kind, channel.allow) for channel in status.channels} == {
        ("net", "net", False),
        ("tcp", "net", False),
        ("freenet", "net", True),
        ("console", "char", False),
        ("uart", "char", False),
        ("virtio", "char", False),
        ("spare", "char", False),
        ("agent", "char", True),
        ("freeuart", "char", True),
        ("events", "event", False),
        ("display", "display", False),
    }
    assert (status.xsync, status.rollback_enabled, status.journal) == (False, True, None)
    assert guest.vm.qmp("query-speculation")["replication"] == {"state": "off"}


def test_status_counts_pauses_and_rollbacks_and_their_pages(guest):
    vm = guest.vm
    before = vm.status()
    with vm.speculate() as outer:
        vm.agent.call("dirty", 1000)
        vm.begin()
        assert vm.status().memory.layer_bytes >= 1000 * 4096
        outer.fail()
    after = vm.status()

    assert after.pause.count == before.pause.count + 2
    assert after.rollback.count == before.rollback.count + 1
    assert after.rollback.last_pages >= 1000
    for timing in (after.pause, after.rollback):
        assert 0 < timing.last <= timing.max <= timing.total


@pytest.mark.quick
def test_events_tell_of_commit_and_failure_and_never_of_a_stop(guest):
    vm = guest.vm
    first, second, _ = vm.begin(), vm.begin(), vm.begin()
    first.commit()
    second.fail()
    assert [(event.name, event.data) for event in vm.events()] == [
        ("SPECULATION_COMMITTED", {"id": first.id}),
        ("SPECULATION_FAILED", {"id": second.id, "reason": "request"}),
    ]
    vm.qmp("stop")
    vm.qmp("cont")
    assert [event.name for event in vm.events()] == ["STOP", "RESUME"]


def test_ids_rise_and_are_not_reused_after_a_failure(guest):
    first = guest.vm.begin()
    first.fail()
    with guest.vm.speculate() as second:
        assert second.id > first.id


@pytest.mark.quick
@pytest.mark.parametrize("command", ["commit", "fail"])
def test_id_that_is_not_open_is_refused_and_nothing_changes(guest, command):
    vm, service = guest.vm, guest.services["net"]
    with vm.speculate() as outer:
        committed = vm.begin()
        committed.commit()
        failed, undone = vm.begin(), vm.begin()
        failed.fail()
        service.deliver("held")

        for id in (committed.id, failed.id, undone.id, undone.id + 1, 0, 2**64 - 1):
            assert str(id) in refusal(getattr(vm, command), id)
        assert open_ids(vm) == [outer.id]
        assert_held(vm, "net", service.outside)
    assert service.outside.receive() == "held"
    assert_nothing_more(service)


def test_stop_and_cont_are_the_operators_and_outlast_a_failure(guest):
    vm = guest.vm
    speculation = vm.begin()
    vm.qmp("stop")
    speculation.fail()
    assert run_state(vm) == "paused"
    assert not vm.agent.answers(0.2)

    speculation = vm.begin()
    assert run_state(vm) == "paused"
    vm.qmp("cont")
    speculation.fail()
    assert run_state(vm) == "running"
    vm.agent.wait_ready()


@pytest.mark.thorough
def test_vm_can_speculate_before_its_first_instruction(launch):
    vm = launch(Machine(devices=[Args(["-S"])]), booted=False)
    speculation = vm.begin()
    assert speculation.id == 1
    vm.qmp("cont")
    vm.wait_booted()
    vm.agent.run("touch /first-boot")
    speculation.fail()
    vm.wait_booted()
    assert "first-boot" not in vm.agent.run("ls /")


def test_begin_is_refused_with_rollback_off(launch):
    vm = launch(Machine(speculation={"rollback": False}), booted=False)
    assert "rollback" in refusal(vm.begin)
    assert not vm.status().rollback_enabled
    assert run_state(vm) == "running"


def test_commands_name_the_missing_object(launch):
    vm = launch(Machine(speculation=None), booted=False)
    for call, *arguments in ([vm.begin], [vm.commit, 1], [vm.fail, 1], [vm.status]):
        assert "-object speculation" in refusal(call, *arguments)
    assert run_state(vm) == "running"
