# SPDX-License-Identifier: GPL-2.0-or-later
"""A dead controller cannot silence a VM for ever."""

import pytest

import specvm
from tests.support.guests.bare import assert_heard_only, assert_nothing_more, bare_talker
from tests.support.observe import event_names, open_ids, refusal, run_state

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker)]

MILLISECOND = 0.001


def failures(vm):
    return [event.data for event in vm.events() if event.name == "SPECULATION_FAILED"]


def test_speculation_of_a_vanished_controller_fails_and_replays_its_input(guest):
    vm, port = guest.vm, guest.ports["net"]
    before = guest.ram.digest()
    with specvm.connect(vm.spare_qmp) as controller:
        speculation = controller.begin(deadline=5)
    guest.ram.dirty(10)
    port.say("wrong")
    port.deliver("replayed")

    guest.step(5 - MILLISECOND)
    assert (open_ids(vm), failures(vm)) == ([speculation.id], [])
    guest.step(MILLISECOND)
    assert failures(vm) == [{"id": speculation.id, "reason": "deadline"}]
    assert_heard_only(port, "replayed")
    assert_nothing_more(port)
    assert guest.ram.digest() == before
    assert str(speculation.id) in refusal(vm.commit, speculation.id)


def test_deadline_of_a_resolved_speculation_has_no_effect(guest):
    vm = guest.vm
    outer = vm.begin()
    vm.begin(deadline=1).commit()
    guest.step(2)
    assert open_ids(vm) == [outer.id]
    outer.commit()
    assert "SPECULATION_FAILED" not in event_names(vm)


def test_inner_deadline_leaves_the_outer_open(guest):
    vm = guest.vm
    outer, inner = vm.begin(), vm.begin(deadline=MILLISECOND)
    guest.step(MILLISECOND)
    assert failures(vm) == [{"id": inner.id, "reason": "deadline"}]
    assert open_ids(vm) == [outer.id]


def test_outer_deadline_undoes_an_inner_with_time_left(guest):
    vm = guest.vm
    outer = vm.begin(deadline=1)
    vm.begin(deadline=3600)
    guest.ports["net"].say("wrong")
    guest.step(1)
    assert (open_ids(vm), failures(vm)) == ([], [{"id": outer.id, "reason": "deadline"}])
    guest.step(3600)
    assert failures(vm) == []
    assert_nothing_more(guest.ports["net"])


def test_deadline_passes_while_the_vm_is_stopped(guest):
    vm = guest.vm
    vm.qmp("stop")
    speculation = vm.begin(deadline=0.05)
    guest.step(0.05)
    assert failures(vm) == [{"id": speculation.id, "reason": "deadline"}]
    assert run_state(vm) == "paused"


def test_longest_deadline_is_kept(guest):
    guest.vm.begin(deadline=7 * 86400)
    guest.step(3600)
    (speculation,) = guest.vm.status().open
    assert (speculation.age, speculation.time_left) == (3600, 7 * 86400 - 3600)


def test_default_deadline_is_ten_minutes(guest):
    speculation = guest.vm.begin()
    guest.step(600 - MILLISECOND)
    assert open_ids(guest.vm) == [speculation.id]
    guest.step(MILLISECOND)
    assert open_ids(guest.vm) == []


def test_impossible_deadline_is_refused(guest):
    for milliseconds in (0, -1, 604_800_001, 2**63 - 1):
        assert "deadline" in refusal(
            guest.vm.qmp, "speculation-begin", {"deadline-ms": milliseconds}
        )
    assert open_ids(guest.vm) == []
