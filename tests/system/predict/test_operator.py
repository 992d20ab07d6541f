# SPDX-License-Identifier: GPL-2.0-or-later
"""What the operator does to a guest does not share the fate of its predictions."""

from contextlib import suppress

import pytest

from lab.host import wait_for
from lab.machines.devices import Args
from tests.support.guests.asking import Scripted, asked_in, asking_machine

PRESSES = "/sys/firmware/acpi/interrupts/ff_pwr_btn"


def shut_down(vm):
    vm.qmp("system_powerdown")
    return lambda: int(vm.agent.run(f"cat {PRESSES}").split()[0]) == 1


def shrink(vm):
    vm.qmp("balloon", {"value": 160 << 20})
    return lambda: vm.qmp("query-balloon")["actual"] == 160 << 20


def reset(vm):
    def has_rebooted():
        with suppress(TimeoutError):
            return "old-boot" not in vm.agent.run("ls /tmp", timeout=2)

    vm.qmp("system_reset")
    return has_rebooted


@pytest.mark.parametrize(
    "act", [shut_down, *(pytest.param(act, marks=pytest.mark.thorough) for act in (shrink, reset))]
)
def test_a_wrong_prediction_does_not_undo_the_operators_request(launch, act):
    balloon = Args(["-device", "virtio-balloon-pci"], modules=["virtio_balloon", "button"])
    vm = launch(asking_machine(balloon))
    vm.agent.run("touch /tmp/old-boot")
    with asked_in(vm) as asking:
        asking.serve(resolver := Scripted(q="wrong"))
        asking.start("ask q")
        asking.wait_counts(open=1)
        has_happened = act(vm)
        wait_for(has_happened, "the guest to get the request")
        resolver.answer(q="right")
        asking.wait_counts(open=0)
        assert has_happened()
