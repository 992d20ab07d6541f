# SPDX-License-Identifier: GPL-2.0-or-later
"""How the host keeps the RAM of a guest that is at work."""

from lab.host import wait_for
from lab.machines.machine import Machine
from lab.machines.memory import guest_memory, in_huge_pages
from tests.support.observe import assert_kernel_is_healthy, share_ram

MIB = 1 << 20


def test_ram_in_use_gets_huge_pages_and_the_rest_gets_none(launch):
    vm = launch(Machine(memory_mib=1024), cold=True)
    vm.agent.call("hold", 128)
    digest = vm.agent.call("digest")

    def read_in_huge_pages():
        assert vm.agent.call("digest") == digest
        return in_huge_pages(vm) >= 96 * MIB

    wait_for(read_in_huge_pages, "huge pages")
    assert guest_memory(vm) < 512 * MIB
    with vm.speculate() as attempt:
        vm.agent.call("dirty", 1000)
        attempt.fail()
    share_ram(vm)
    wait_for(read_in_huge_pages, "huge pages after the speculation")


def test_no_write_is_lost_while_ram_becomes_copy_on_write_and_shared_again(launch):
    vm = launch(Machine(memory_mib=512))
    vm.agent.call("hold", 256)
    spin = vm.agent.start("spin", 4096)
    vm.agent.call("spin-on")
    for _ in range(20):
        with vm.speculate() as attempt:
            vm.agent.call("spin-on")
            attempt.fail()
        share_ram(vm)
    vm.agent.call("spin-on")
    vm.agent.call("spin-stop")
    assert vm.agent.result(spin) == "agree"
    assert_kernel_is_healthy(vm)
