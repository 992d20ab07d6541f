# SPDX-License-Identifier: GPL-2.0-or-later
"""Guest RAM becomes copy-on-write for speculations, and shared again after them."""

import pytest

from lab.machines.devices import Args
from lab.machines.state import capture, differences
from lab.machines.vm import start
from lab.qtest.guest import BareGuest, BareMachine, bare_guest

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_guest)]


def test_ram_is_shared_again_when_idle_and_keeps_its_content(start_guest):
    # By the host's clock, the RTC would raise a flag between the two captures.
    guest = start_guest(bare_guest, Args(["-rtc", "clock=vm"]))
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


def test_ram_of_a_busy_guest_is_shared_again_too():
    # More than one pause would copy for a checkpoint, across the border of two slices.
    start_at, pages = (128 - 12) << 20, 6000

    with start(BareMachine(memory_mib=256)) as vm:
        guest = BareGuest(vm)
        vm.begin().commit()
        guest.step(9.9)
        for value in range(1, 256):
            guest.bus.run([f"memset {start_at} {pages * 4096} {value}"])
            guest.step(0.002)
            if not vm.status().memory.copy_on_write:
                break
        else:
            pytest.fail("RAM has stayed copy-on-write")
        found = guest.bus.run([f"readb {start_at + page * 4096}" for page in range(pages)])
        assert {int(each, 16) for each in found} == {value}


def test_speculation_that_begins_while_ram_is_half_shared_loses_nothing():
    places = [mib << 20 for mib in range(64, 1024, 128)]

    def write(value):
        for place in places:
            guest.bus.store(place, value)

    with start(BareMachine(memory_mib=1024)) as vm:
        guest = BareGuest(vm)
        with vm.speculate():
            write(1)
        guest.step(9.9)
        all_private = vm.status().memory.private_bytes
        while vm.status().memory.private_bytes > all_private / 2:
            guest.step(0.002)
        assert vm.status().memory.private_bytes
        write(2)
        guest.step(0.002)
        write(3)
        assert vm.status().memory.copy_on_write
        with vm.speculate() as attempt:
            write(4)
            attempt.fail()
        assert [guest.bus.load(place) for place in places] == [3] * len(places)
