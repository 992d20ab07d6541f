# SPDX-License-Identifier: GPL-2.0-or-later
"""Guest RAM becomes copy-on-write for speculations, and shared again after them."""

import pytest

from lab.machines.state import capture, differences
from lab.qtest.guest import bare_guest

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_guest)]


def test_ram_is_shared_again_when_idle_and_keeps_its_content(guest):
    vm = guest.vm
    with vm.speculate():
        guest.ram.dirty(2000)
    guest.ram.dirty(1000)
    vm.qmp("stop")
    before = capture(vm)

    guest.step(9.9)
    assert vm.status().memory.copy_on_write
    guest.step(0.5)
    memory = vm.status().memory
    assert (memory.copy_on_write, memory.private_bytes, memory.layer_bytes) == (False, 0, 0)
    assert differences(before, capture(vm)) == []
    vm.qmp("cont")

    guest.ram.dirty(1000)
    digest = guest.ram.digest()
    with vm.speculate() as attempt:
        guest.ram.dirty(4096)
        assert guest.ram.digest() != digest
        attempt.fail()
    assert guest.ram.digest() == digest
