# SPDX-License-Identifier: GPL-2.0-or-later
"""What a controller is told: status, events and errors."""

import threading
from contextlib import suppress

import pytest

import specvm
from lab.machines.devices import Args, Nic
from lab.qtest.guest import BareMachine
from tests.support.guests.bare import assert_held, assert_nothing_more, bare_talker, numbered
from tests.support.observe import open_ids, refusal, run_state

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker)]


def test_status_tells_what_is_held_and_why(guest):
    vm, port, lines = guest.vm, guest.ports["net"], numbered("x" * 500, 3)
    with vm.speculate() as speculation:
        guest.step(1)
        port.say(*lines)
        guest.step(2)
        status = vm.status()
    channels = {channel.name: channel for channel in status.channels}

    assert [(each.id, each.age) for each in status.open] == [(speculation.id, 3)]
    assert (channels["net"].held_items, channels["net"].held_for) == (3, 2)
    assert 1500 < channels["net"].held_bytes <= status.held_bytes
    assert channels["net"].waits_for == ("explicit",)
    assert status.marks["explicit"].current > status.marks["explicit"].committed
    assert (channels["uart"].held_items, channels["uart"].waits_for) == (0, ())

    assert [port.outside.receive() for _ in lines] == lines
    assert vm.status().held_bytes == 0
    marks = vm.status().marks["explicit"]
    assert marks.current <= marks.committed


def test_status_lists_every_guest_channel_and_no_monitor(start_guest):
    others = Nic("user", forward=[7000]), Args(["-device", "VGA", "-parallel", "null"])
    vm = start_guest(bare_talker, *others).vm
    status = vm.status()
    assert {(channel.name, channel.kind, channel.allow) for channel in status.channels} == {
        ("net", "net", False),
        ("user", "net", False),
        ("freenet", "net", True),
        ("uart", "char", False),
        ("virtio", "char", False),
        ("parallel0", "char", False),
        ("freeuart", "char", True),
        ("events", "event", False),
        ("display", "display", False),
    }
    assert (status.xsync, status.rollback_enabled, status.journal) == (False, True, None)
    assert vm.qmp("query-speculation")["replication"] == {"state": "off"}


def test_status_counts_pauses_and_rollbacks_and_their_pages(guest):
    vm = guest.vm
    with vm.speculate() as outer:
        guest.ram.dirty(1000)
        vm.begin()
        assert vm.status().memory.layer_bytes >= 1000 * 4096
        outer.fail()
    status = vm.status()

    assert (status.pause.count, status.rollback.count) == (2, 1)
    assert status.rollback.last_pages >= 1000
    for timing in (status.pause, status.rollback):
        assert 0 < timing.last <= timing.max <= timing.total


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
    assert guest.vm.begin().id > first.id


@pytest.mark.parametrize("command", ["commit", "fail"])
def test_id_that_is_not_open_is_refused_and_nothing_changes(guest, command):
    vm, port = guest.vm, guest.ports["net"]
    with vm.speculate() as outer:
        committed = vm.begin()
        committed.commit()
        failed, undone = vm.begin(), vm.begin()
        failed.fail()
        port.say("held")

        for id in (committed.id, failed.id, undone.id, undone.id + 1, 0, 2**64 - 1):
            assert str(id) in refusal(getattr(vm, command), id)
        assert open_ids(vm) == [outer.id]
        assert_held(guest, "net")
    assert port.outside.receive() == "held"
    assert_nothing_more(port)


def test_two_controllers_may_race(guest):
    vm = guest.vm
    guest.ram.dirty(100)
    memory = guest.ram.digest()
    ids = []

    def churn(controller, meanwhile):
        for round in range(100):
            speculation = controller.begin(deadline=0.002 if round % 5 == 0 else None)
            ids.append(speculation.id)
            meanwhile()
            # The other's failure, or the deadline, may have undone it.
            with suppress(specvm.CommandError):
                speculation.fail() if round % 2 else speculation.commit()

    with specvm.connect(vm.spare_qmp) as other:
        thread = threading.Thread(target=churn, args=[other, lambda: None])
        thread.start()
        churn(vm, lambda: guest.step(0.002))
        thread.join()
    assert len(set(ids)) == 200
    assert (open_ids(vm), run_state(vm)) == ([], "running")
    assert guest.ram.digest() == memory


def test_begin_is_refused_with_rollback_off(launch):
    vm = launch(BareMachine(speculation={"rollback": False}), booted=False)
    assert "rollback" in refusal(vm.begin)
    assert not vm.status().rollback_enabled
    assert run_state(vm) == "running"


def test_commands_name_the_missing_object(launch):
    vm = launch(BareMachine(speculation=None), booted=False)
    for call, *arguments in ([vm.begin], [vm.commit, 1], [vm.fail, 1], [vm.status]):
        assert "-object speculation" in refusal(call, *arguments)
    assert run_state(vm) == "running"
