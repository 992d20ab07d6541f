# SPDX-License-Identifier: GPL-2.0-or-later
"""A dead controller cannot silence a VM for ever."""

import time

import pytest

import specvm
from tests.support.guests.talker import talker_guest
from tests.support.observe import assert_nothing_more, event_names, open_ids, refusal, run_state

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=talker_guest)]


def test_speculation_of_a_vanished_controller_fails_and_replays_its_input(guest):
    vm, service = guest.vm, guest.services["net"]
    before = vm.agent.call("digest")
    with specvm.connect(vm.spare_qmp) as controller:
        speculation = controller.begin(deadline=5)
    vm.agent.call("dirty", 10)
    vm.agent.call("say", "net", "wrong")
    service.deliver("replayed")

    assert vm.wait_event("SPECULATION_FAILED").data == {"id": speculation.id, "reason": "deadline"}
    assert service.outside.receive() == "replayed"
    assert vm.agent.call("digest") == before
    assert str(speculation.id) in refusal(vm.commit, speculation.id)


def test_deadline_of_a_resolved_speculation_has_no_effect(guest):
    vm = guest.vm
    outer = vm.begin()
    vm.begin(deadline=1).commit()
    time.sleep(1.2)
    assert open_ids(vm) == [outer.id]
    outer.commit()
    assert "SPECULATION_FAILED" not in event_names(vm)


def test_inner_deadline_leaves_the_outer_open(guest):
    vm = guest.vm
    with vm.speculate() as outer:
        inner = vm.begin(deadline=0.001)
        assert vm.wait_event("SPECULATION_FAILED").data["id"] == inner.id
        assert open_ids(vm) == [outer.id]


def test_outer_deadline_undoes_an_inner_with_time_left(guest):
    vm = guest.vm
    outer = vm.begin(deadline=1)
    vm.begin(deadline=3600)
    assert vm.wait_event("SPECULATION_FAILED").data["id"] == outer.id
    assert open_ids(vm) == []
    assert_nothing_more(guest.services["net"])


def test_deadline_passes_while_the_vm_is_stopped(guest):
    vm = guest.vm
    vm.qmp("stop")
    vm.begin(deadline=0.05)
    assert vm.wait_event("SPECULATION_FAILED").data["reason"] == "deadline"
    assert run_state(vm) == "paused"
    vm.qmp("cont")


def test_longest_deadline_is_kept(guest):
    with guest.vm.speculate(deadline=7 * 86400):
        (speculation,) = guest.vm.status().open
    assert speculation.age + speculation.time_left == pytest.approx(7 * 86400, abs=1)


def test_default_deadline_is_ten_minutes(guest):
    vm = guest.vm
    with vm.speculate():
        (speculation,) = vm.status().open
    assert speculation.age + speculation.time_left == pytest.approx(600, abs=1)


@pytest.mark.parametrize("milliseconds", [0, -1, 604_800_001, 2**63 - 1])
def test_impossible_deadline_is_refused(guest, milliseconds):
    vm = guest.vm
    assert "deadline" in refusal(vm.qmp, "speculation-begin", {"deadline-ms": milliseconds})
    assert open_ids(vm) == []
