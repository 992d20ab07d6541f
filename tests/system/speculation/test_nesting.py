# SPDX-License-Identifier: GPL-2.0-or-later
"""Speculations inside speculations."""

import pytest

from tests.support.guests.talker import RAW_CHANNELS, talker_guest
from tests.support.observe import assert_held, assert_nothing_more, open_ids, refusal

pytestmark = pytest.mark.fresh(guest=talker_guest)

DEEPEST = 1024


def change_memory(vm):
    """Change pages that earlier levels changed too, and some that they did not."""
    vm.agent.call("dirty", 4, 0)
    vm.agent.call("dirty", 4, 8 * len(open_ids(vm)))
    return vm.agent.call("digest")


@pytest.mark.quick
@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_inner_commit_releases_nothing_until_the_outer_commits(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    outer, inner = vm.begin(), vm.begin()
    service.deliver("inner")
    inner.commit()
    assert open_ids(vm) == [outer.id]
    assert_held(vm, channel, service.outside)
    outer.commit()
    assert service.outside.receive() == "inner"


def test_outer_commit_releases_only_what_came_before_the_inner(guest):
    vm, service = guest.vm, guest.services["virtio"]
    outer = vm.begin()
    service.deliver("outer")
    assert_held(vm, "virtio", service.outside)
    inner = vm.begin()
    service.deliver("inner")
    outer.commit()
    assert service.outside.receive() == "outer"
    assert_held(vm, "virtio", service.outside)
    inner.commit()
    assert service.outside.receive() == "inner"


@pytest.mark.quick
def test_outer_failure_undoes_a_committed_inner(guest):
    vm, service = guest.vm, guest.services["net"]
    before = vm.agent.call("digest")
    with vm.speculate() as outer:
        with vm.speculate():
            assert change_memory(vm) != before
            vm.agent.call("say", "net", "inner")
        assert vm.agent.call("digest") != before
        outer.fail()
    assert vm.agent.call("digest") == before
    assert_nothing_more(service)


@pytest.mark.quick
def test_inner_failure_keeps_what_the_outer_did(guest):
    vm, service = guest.vm, guest.services["virtio"]
    with vm.speculate():
        outer_memory = change_memory(vm)
        vm.agent.call("say", service.address, "outer")
        with vm.speculate() as inner:
            assert change_memory(vm) != outer_memory
            vm.agent.call("say", service.address, "inner")
            inner.fail()
        assert vm.agent.call("digest") == outer_memory
    assert service.outside.receive() == "outer"
    assert_nothing_more(service)


def test_inner_can_fail_after_the_outer_has_committed(guest):
    vm = guest.vm
    outer = vm.begin()
    outer_memory = change_memory(vm)
    inner = vm.begin()
    assert change_memory(vm) != outer_memory
    outer.commit()
    change_memory(vm)
    inner.fail()
    assert vm.agent.call("digest") == outer_memory


def test_each_of_300_levels_returns_to_its_own_memory(guest):
    vm = guest.vm
    levels = []
    for _ in range(300):
        levels.append((change_memory(vm), vm.begin()))
    assert open_ids(vm) == [speculation.id for _, speculation in levels]
    assert len({memory for memory, _ in levels}) == len(levels)

    # Single steps and long jumps.
    for depth in (299, 298, 297, 256, 255, 128, 17, 1, 0):
        memory, speculation = levels[depth]
        assert change_memory(vm) != memory
        speculation.fail()
        assert vm.agent.call("digest") == memory
        assert len(open_ids(vm)) == depth


def test_begin_past_the_nesting_limit_is_refused_and_the_vm_runs_on(guest):
    vm, service = guest.vm, guest.services["net"]
    speculations = [vm.begin() for _ in range(DEEPEST)]
    assert str(DEEPEST) in refusal(vm.begin)
    assert len(open_ids(vm)) == DEEPEST
    service.deliver("deep")

    speculations.pop(0).commit()
    speculations.append(vm.begin())
    for speculation in speculations:
        speculation.commit()
    assert service.outside.receive() == "deep"
