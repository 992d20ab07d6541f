# SPDX-License-Identifier: GPL-2.0-or-later
"""What only a stretch of real time can show of a verified VM."""

import pytest

from tests.support.guests.verified import ByHand, verified_guest
from tests.support.observe import wait_until_waiting

pytestmark = pytest.mark.fresh(guest=verified_guest)

# Longer than an epoch's default interval, and than the agent takes to answer.
WINDOW = 0.2


def test_a_vm_that_waits_for_its_verifiers_stands_still(guest):
    vm = guest.vm
    with ByHand(vm, ahead=0, **{"interval-ms": 10}):
        wait_until_waiting(vm, "verifier-behind")
        assert not vm.agent.answers(WINDOW)
    wait_until_waiting(vm, "verifier-absent")
    assert not vm.agent.answers(WINDOW)
    vm.unverify()
    vm.agent.call("echo")


def test_an_idle_epoch_stays_open_for_its_interval(guest):
    with ByHand(guest.vm, **{"interval-ms": 60_000}) as hand:
        assert hand.next_view(WINDOW) is None
