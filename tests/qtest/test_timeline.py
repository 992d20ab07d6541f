# SPDX-License-Identifier: GPL-2.0-or-later
"""One checkpoint loaded again and again, and the timeline's trace points."""

import re

import pytest

from lab.host import wait_for
from lab.hosts.cluster import PATIENT_TIMEOUT_MS
from lab.machines.devices import Args
from lab.qtest.guest import BareMachine, bare_guest
from tests.support.guests.verified import FOUND, PASS, ByHand

pytestmark = pytest.mark.quick


def close_interval(guest, hand):
    guest.vm.begin().commit()
    return hand.next_epoch()


def find_fault(guest, hand):
    hand.send(FOUND, close_interval(guest, hand).id, False)
    guest.vm.wait_event("SPECULATION_FAILED")


def test_one_checkpoint_is_loaded_as_often_as_a_verifier_finds_fault(start_guest):
    guest = start_guest(bare_guest)
    guest.ram.dirty(40)
    with ByHand(guest.vm, exempt=[]) as hand:
        before = guest.ram.digest()
        for round in range(5):
            guest.ram.dirty(10, first=8 * round)
            assert guest.ram.digest() != before
            find_fault(guest, hand)
            assert guest.ram.digest() == before

        # The control: once an interval has passed, a fault leads back to its end.
        guest.ram.dirty(3)
        passed = guest.ram.digest()
        hand.send(PASS, close_interval(guest, hand).id)
        wait_for(lambda: guest.vm.status().verification.passed, "the interval to pass")
        guest.ram.dirty(50)
        find_fault(guest, hand)
        assert guest.ram.digest() == passed != before


def test_steps_of_the_timeline_are_traced(start_guest):
    events = ["pause", "begin", "commit", "rollback"]
    options = [word for event in events for word in ("-trace", f"speculation_{event}")]
    vm = start_guest(bare_guest, Args(options)).vm
    vm.begin().commit()  # the first has further pauses, which make RAM copy-on-write
    before = len(vm.qemu_output())
    kept, undone = vm.begin(), vm.begin()
    undone.fail()
    kept.commit()
    assert re.findall(r"speculation_(pause|\w+ id \d+)", vm.qemu_output()[before:]) == [
        *("pause", f"begin id {kept.id}"),
        *("pause", f"begin id {undone.id}"),
        *("pause", f"rollback id {undone.id}"),
        f"commit id {kept.id}",
    ]


def test_epochs_are_traced(launch, tmp_path):
    address = {"uri": f"unix:{tmp_path}/link"}
    standby = launch(
        BareMachine(devices=[Args(["-incoming", "defer"])], speculation={}), booted=False
    )
    traced = BareMachine(devices=[Args(["-trace", "speculation_epoch"])], speculation={})
    primary = launch(traced, booted=False)
    standby.qmp("speculation-standby", address)
    primary.qmp("speculation-replicate", {**address, "timeout-ms": PATIENT_TIMEOUT_MS})
    wait_for(lambda: primary.status().replication.state == "protected", "the first epoch")
    marks = [int(mark) for mark in re.findall(r"epoch mark (\d+)", primary.qemu_output())]
    assert marks and marks[-1] <= primary.status().marks["replica"].committed
