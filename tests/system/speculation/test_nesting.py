# SPDX-License-Identifier: GPL-2.0-or-later
"""Nested speculations, and the pages that a vCPU writes between them."""

import pytest

from tests.support.guests.talker import talker_guest
from tests.support.observe import open_ids

pytestmark = pytest.mark.fresh(guest=talker_guest)


def change_memory(vm):
    """Change pages that earlier levels changed too, and some that they did not."""
    vm.agent.call("dirty", 4, 0)
    vm.agent.call("dirty", 4, 8 * len(open_ids(vm)))
    return vm.agent.call("digest")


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


def test_each_level_returns_to_its_own_memory(guest):
    vm = guest.vm
    levels = []
    for _ in range(30):
        levels.append((change_memory(vm), vm.begin()))
    assert open_ids(vm) == [speculation.id for _, speculation in levels]
    assert len({memory for memory, _ in levels}) == len(levels)

    # Single steps and long jumps.
    for depth in (29, 28, 27, 17, 1, 0):
        memory, speculation = levels[depth]
        assert change_memory(vm) != memory
        speculation.fail()
        assert vm.agent.call("digest") == memory
        assert len(open_ids(vm)) == depth


def test_large_changes_inside_and_between_speculations_are_kept_apart(guest):
    vm = guest.vm
    vm.begin().commit()
    vm.agent.call("hold", 80)
    outside = vm.agent.call("digest")
    with vm.speculate() as outer:
        vm.agent.call("dirty", 20_000)
        nested = vm.agent.call("digest")
        with vm.speculate() as inner:
            vm.agent.call("dirty", 20_000)
            assert vm.agent.call("digest") not in (outside, nested)
            inner.fail()
        assert vm.agent.call("digest") == nested
        outer.fail()
    assert vm.agent.call("digest") == outside
