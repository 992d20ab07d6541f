# SPDX-License-Identifier: GPL-2.0-or-later
"""A rollback takes the guest's random numbers back, unless it has a VM generation ID."""

from lab.host import wait_for
from lab.machines.devices import Args
from lab.machines.machine import Machine


def draw_and_roll_back(vm):
    with vm.speculate() as attempt:
        number = vm.agent.call("random")
        attempt.fail()
    return number


def test_random_numbers_differ_after_a_rollback_with_vmgenid(launch):
    vm = launch(Machine(devices=[Args(["-device", "vmgenid"])]))

    def generation():
        return vm.qmp("query-vm-generation-id")["guid"]

    def reseeds():
        return vm.agent.run("dmesg").count("reseeded due to virtual machine fork")

    # To be restored from a saved state is a new generation too.
    wait_for(reseeds, "the first reseed")
    generations = [generation()]
    vm.begin().commit()
    assert generation() == generations[0]
    for expected in range(2, 10):
        speculative = draw_and_roll_back(vm)
        wait_for(lambda expected=expected: reseeds() == expected, "the guest to reseed")
        assert vm.agent.call("random") != speculative
        generations.append(generation())
    assert len(set(generations)) == len(generations)


def test_random_numbers_repeat_without_vmgenid(launch):
    vm = launch(Machine())
    # Now and then the guest reseeds by itself.
    assert any(draw_and_roll_back(vm) == vm.agent.call("random") for _ in range(20))
