# SPDX-License-Identifier: GPL-2.0-or-later
"""A journal whose size the operator has left open grows with a speculation, and shrinks again."""

import pytest

from lab.host import wait_for
from lab.machines.devices import Disk, create_image
from lab.machines.machine import Machine
from lab.storage.disk_script import Say
from tests.support.disk_checks import MIB, assert_same
from tests.support.observe import wait_until_waiting

DEFAULT_SIZE = {"journal-size": None}


@pytest.fixture
def rig(rig):
    """With a small journal, which keeps its size when the option goes."""
    with rig.run({"journal-size": MIB}) as guest:
        guest.vm.quit()
    return rig


@pytest.mark.parametrize("outcome", ["commit", "fail", "cut"])
def test_a_speculation_larger_than_the_journal_runs_on(rig, storage, outcome):
    history = rig.history()
    with rig.run({**DEFAULT_SIZE, "xsync": True}) as guest:
        guest.client.run(history.extend(40))
        attempt = guest.vm.begin()
        guest.control.run(history.fill(0) + history.extend(40) + history.fill(1))
        wait_for(lambda: guest.journal()["size"] > 8 * MIB, "the journal to grow")
        assert_same(guest.disks(), history.state())
        if outcome == "fail":
            attempt.fail()
            history.forget_after(40)
        else:
            attempt.commit()
        guest.client.run(history.extend(1))
        if outcome != "cut":
            wait_for(lambda: rig.journal_path.stat().st_size == MIB, "the journal to shrink")
            guest.client.run(history.extend(40))
        rig.cut(guest)
    with rig.run(DEFAULT_SIZE) as guest:
        assert_same(guest.disks(), history.state())
    assert rig.journal_path.stat().st_size == MIB


def test_growth_that_storage_refuses_makes_the_vm_wait_and_loses_nothing(rig, storage):
    history = rig.history()
    with rig.run(DEFAULT_SIZE) as guest:
        storage.set_free_space(MIB)
        attempt = guest.vm.begin()
        guest.control.send([*history.fill(0), *history.fill(1), Say("written")])
        wait_until_waiting(guest.vm, "journal-full")
        assert guest.journal()["size"] == MIB
        storage.set_free_space(1 << 40)
        assert guest.control.channel.receive() == "written"
        attempt.commit()
        guest.vm.quit()
    assert_same(rig.images(), history.state())


def test_a_size_that_is_given_applies_to_a_journal_that_exists(rig):
    history = rig.history()
    for size in (8 * MIB, 2 * MIB):
        with rig.run({"journal-size": size, "xsync": True}) as guest:
            assert guest.journal()["size"] == rig.journal_path.stat().st_size == size
            guest.client.run(history.flushed_writes(4))
            rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


@pytest.mark.long
def test_a_speculation_writes_more_than_the_default_size(launch, tmp_path):
    image = create_image(tmp_path / "image", 1300)
    vm = launch(Machine(devices=[Disk("disk", image)]))
    with vm.speculate():
        vm.agent.run("dd if=/dev/zero of=/dev/vda bs=4M count=320 oflag=direct conv=fsync 2>&-")
        vm.agent.run("echo last | dd of=/dev/vda bs=1M seek=1290 conv=fsync 2>&-")
        wait_for(lambda: vm.status().journal.size > 1 << 30, "the journal to grow")
    wait_for(lambda: vm.status().journal.size == 1 << 30, "the journal to shrink")
    vm.quit()
    with image.open("rb") as file:
        file.seek(1290 * MIB)
        assert file.read(4) == b"last"
