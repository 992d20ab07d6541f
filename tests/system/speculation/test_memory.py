# SPDX-License-Identifier: GPL-2.0-or-later
"""Guest RAM becomes copy-on-write for speculations, and shared again after them."""

import pytest

from lab.host import wait_for
from lab.machines.state import capture, differences
from tests.support.guests.talker import talker_guest

pytestmark = pytest.mark.fresh(guest=talker_guest)


@pytest.mark.thorough
def test_ram_is_shared_again_when_idle_and_keeps_its_content(guest):
    vm = guest.vm
    with vm.speculate():
        vm.agent.call("dirty", 2000)
        assert vm.status().memory.copy_on_write
    vm.agent.call("dirty", 1000)
    vm.qmp("stop")
    before = capture(vm)

    wait_for(lambda: not vm.status().memory.copy_on_write, "RAM to be shared again")
    memory = vm.status().memory
    assert (memory.private_bytes, memory.layer_bytes) == (0, 0)
    assert differences(before, capture(vm)) == []
    vm.qmp("cont")

    vm.agent.call("dirty", 1000)
    digest = vm.agent.call("digest")
    with vm.speculate() as attempt:
        vm.agent.call("dirty", 4096)
        assert vm.agent.call("digest") != digest
        attempt.fail()
    assert vm.agent.call("digest") == digest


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
    vm.agent.call("hold", 16)
