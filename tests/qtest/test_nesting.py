# SPDX-License-Identifier: GPL-2.0-or-later
"""Speculations inside speculations."""

import pytest

from tests.support.guests.bare import GATED, assert_held, assert_nothing_more, bare_talker
from tests.support.observe import open_ids, refusal

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker)]

DEEPEST = 1024


def change_memory(guest, depth):
    """Change a page that earlier levels changed too, and one that they did not."""
    guest.ram.dirty()
    guest.ram.dirty(first=1 + depth)
    return guest.ram.digest()


@pytest.mark.parametrize("channel", GATED)
def test_inner_commit_releases_nothing_until_the_outer_commits(guest, channel):
    vm, port = guest.vm, guest.ports[channel]
    outer, inner = vm.begin(), vm.begin()
    port.say("inner")
    inner.commit()
    assert open_ids(vm) == [outer.id]
    assert_held(guest, channel)
    outer.commit()
    assert port.outside.receive() == "inner"


def test_outer_commit_releases_only_what_came_before_the_inner(guest):
    vm, port = guest.vm, guest.ports["virtio"]
    outer = vm.begin()
    port.say("outer")
    inner = vm.begin()
    port.say("inner")
    assert_held(guest, "virtio")
    outer.commit()
    assert port.outside.receive() == "outer"
    assert_held(guest, "virtio")
    inner.commit()
    assert port.outside.receive() == "inner"


def test_outer_failure_undoes_a_committed_inner(guest):
    before = guest.ram.digest()
    with guest.vm.speculate() as outer:
        with guest.vm.speculate():
            change_memory(guest, 2)
            guest.ports["net"].say("inner")
        assert guest.ram.digest() != before
        outer.fail()
    assert guest.ram.digest() == before
    assert_nothing_more(guest.ports["net"])


def test_inner_failure_keeps_what_the_outer_did(guest):
    port = guest.ports["virtio"]
    with guest.vm.speculate():
        outer_memory = change_memory(guest, 1)
        port.say("outer")
        with guest.vm.speculate() as inner:
            assert change_memory(guest, 2) != outer_memory
            port.say("inner")
            inner.fail()
        assert guest.ram.digest() == outer_memory
    assert port.outside.receive() == "outer"
    assert_nothing_more(port)


def test_inner_can_fail_after_the_outer_has_committed(guest):
    outer = guest.vm.begin()
    outer_memory = change_memory(guest, 1)
    inner = guest.vm.begin()
    assert change_memory(guest, 2) != outer_memory
    outer.commit()
    guest.step(1)  # for the outer layer to be folded into the base
    change_memory(guest, 1)
    inner.fail()
    assert guest.ram.digest() == outer_memory


def test_each_of_300_levels_returns_to_its_own_memory(guest):
    vm = guest.vm
    levels = [(change_memory(guest, depth), vm.begin()) for depth in range(300)]
    assert open_ids(vm) == [speculation.id for _, speculation in levels]
    assert len({memory for memory, _ in levels}) == len(levels)

    # Single steps and long jumps.
    for depth in (299, 298, 297, 256, 255, 128, 17, 1, 0):
        memory, speculation = levels[depth]
        assert change_memory(guest, depth + 1) != memory
        speculation.fail()
        assert guest.ram.digest() == memory
        assert len(open_ids(vm)) == depth


def test_begin_past_the_nesting_limit_is_refused_and_the_vm_runs_on(guest):
    vm, port = guest.vm, guest.ports["net"]
    speculations = [vm.begin() for _ in range(DEEPEST)]
    assert str(DEEPEST) in refusal(vm.begin)
    assert len(open_ids(vm)) == DEEPEST
    port.say("deep")

    speculations.pop(0).commit()
    speculations.append(vm.begin())
    for speculation in speculations:
        speculation.commit()
    assert port.outside.receive() == "deep"
