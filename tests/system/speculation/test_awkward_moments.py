# SPDX-License-Identifier: GPL-2.0-or-later
"""Rollbacks of a disk that is in the middle of something, or that the guest has wrecked."""

import pytest

from lab.host import wait_for
from lab.machines.devices import Disk
from lab.machines.machine import Machine

BLANK = {"driver": "null-co", "size": 1 << 28, "read-zeroes": True}
READ_ONLY = {"read-only": True, "discard": "ignore"}


@pytest.mark.parametrize(("bus", "name"), [("virtio", "vda"), ("scsi", "sda")])
@pytest.mark.thorough_cases("scsi-sda")
def test_lone_request_that_the_checkpoint_drained_still_interrupts(launch, bus, name):
    slow = BLANK | {"latency-ns": 20_000_000}
    vm = launch(Machine(devices=[Disk("d", slow, bus=bus, iothread=True, node=READ_ONLY)]))
    vm.agent.run(f"dd if=/dev/{name} of=/dev/null bs=4096 iflag=direct >/dev/null 2>&1 &")

    def reads():
        return int(vm.agent.run(f"cat /sys/block/{name}/stat").split()[0])

    for _ in range(5):
        vm.begin().fail()
        before = reads()
        wait_for(lambda before=before: reads() > before + 2, "the reader to go on")
