# SPDX-License-Identifier: GPL-2.0-or-later
"""Linux takes a DIMM, uses it through a rollback, and gives it back."""

import pytest

from lab.host import wait_for
from lab.machines.devices import Dimm, memory_slots
from lab.machines.machine import Machine
from tests.support.guests.rollback import assert_rollback_works
from tests.support.observe import assert_kernel_is_healthy


@pytest.mark.thorough
def test_guest_uses_a_dimm_and_gives_it_back(launch):
    arguments = "memhp_default_state=online_movable"
    vm, dimm = launch(Machine(devices=[memory_slots(2)], kernel_args=arguments)), Dimm("dimm", 256)

    def total_mib():
        return int(vm.agent.run("grep MemTotal /proc/meminfo").split()[1]) >> 10

    small = total_mib()
    vm.begin().commit()
    vm.qmp("object-add", dimm.memory)
    vm.qmp("device_add", dimm.device)
    # The guest's first attempt to take it may be rolled back.
    vm.begin().fail()
    wait_for(lambda: total_mib() == small + 256, "the guest to have the DIMM")
    vm.agent.call("hold", 200)
    assert_rollback_works(vm, 20_000)

    vm.agent.call("hold", 8)
    digest = vm.agent.call("digest")
    vm.qmp("stop")
    vm.qmp("device_del", {"id": "dimm"})
    with vm.speculate() as attempt:
        vm.qmp("cont")
        wait_for(lambda: total_mib() == small, "the guest to let go of it")
        assert vm.qmp("query-memory-devices")
        attempt.fail()
    vm.wait_event("DEVICE_DELETED")
    vm.qmp("object-del", {"id": "dimm-ram"})
    vm.begin().fail()
    assert (total_mib(), vm.agent.call("digest")) == (small, digest)
    assert_kernel_is_healthy(vm)
