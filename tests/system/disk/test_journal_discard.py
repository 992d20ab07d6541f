# SPDX-License-Identifier: GPL-2.0-or-later
"""The ways out when recovery stops: `recover --overwrite`, and `journal discard`."""

import os

import pytest

import specvm.journal
from lab.machines.devices import Args, Disk, create_image
from lab.machines.machine import Machine
from lab.storage import nbd
from lab.storage.disk_rig import MARKERS, Drive, Rig
from tests.support.disk_checks import XSYNC, assert_same, crash, stock_io
from tests.support.specvm_command import assert_fails, command, output

READ = "read 0 512"


def assert_given_up(rig, history):
    assert stock_io(rig.image(1), "qcow2", READ) == ""
    assert not list(rig.folder.glob(MARKERS))
    assert_same(rig.disks_after_restart(), history.start)


def test_overwrite_replays_over_a_foreign_write(rig):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.fill(0) + history.flushed_writes(4))
    assert stock_io(rig.image(0), "raw", "write -P 9 0 512") == ""
    assert_fails(rig.journal_command("recover"), 1, "--overwrite", "discard")
    output("journal", "recover", rig.journal_path, "--overwrite")
    assert_same(rig.images(), history.state())


def test_discarding_a_journal_frees_its_images_and_empties_it(rig):
    history = crash(rig)
    assert "specvm" in stock_io(rig.image(1), "qcow2", READ)
    assert specvm.journal.discard(rig.journal_path) == [str(rig.image(0)), str(rig.image(1))]
    assert rig.journal_path.stat().st_size == 0
    assert_given_up(rig, history)


@pytest.mark.parametrize("fate", ["lost", "damaged"])
def test_images_are_named_where_the_journal_cannot_name_them(rig, fate):
    history = crash(rig)
    paths = [rig.image(0), rig.image(1)]
    if fate == "lost":
        rig.journal_path.unlink()
    else:
        os.truncate(rig.journal_path, 270_000)
        assert_fails(rig.journal_command("discard"), 1, "is damaged", "name its images")
        paths.append(rig.journal_path)
    assert "Check the guest's file systems" in output("journal", "discard", *paths)
    assert_given_up(rig, history)


@pytest.mark.thorough
def test_an_image_that_has_gone_on_with_another_journal_keeps_its_marks(rig):
    crash(rig)
    old = rig.journal_path.rename(rig.folder / "old")
    output("journal", "discard", rig.image(0), rig.image(1))
    history = crash(rig, seed=1)
    assert specvm.journal.discard(old) == []
    assert_same(rig.disks_after_restart(), history.state())


def test_nothing_of_a_running_vm_is_discarded(rig):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(4))
        assert_fails(command("journal", "discard", rig.journal_path), 1, "in use")
        assert_fails(command("journal", "discard", rig.image(1)), 1, "in use by a VM")
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


@pytest.mark.thorough
def test_an_image_that_begins_like_a_journal_is_not_emptied(storage, tmp_path):
    rig = Rig(storage, tmp_path / "host" / "vm", tmp_path, Drive(), Drive("qcow2"))
    with rig.run(XSYNC) as guest:
        guest.client.run(rig.history().flushed_writes(4))
    with rig.image(0).open("r+b") as image:
        image.write(rig.journal_path.read_bytes()[: 1 << 20])
    before = rig.image(0).read_bytes()
    output("journal", "discard", rig.image(0), rig.journal_path)
    assert (rig.image(0).read_bytes(), os.listxattr(rig.image(0))) == (before, [])


def test_a_remote_disk_that_has_gone_on_with_another_journal_keeps_its_flag(launch, tmp_path):
    image, address = create_image(tmp_path / "image", 1, "qcow2"), tmp_path / "nbd"
    disk = Disk("disk", nbd.client_options(address), "qcow2")

    def crash_with(journal):
        journal.touch()
        properties = {**XSYNC, "journal": str(journal)}
        machine = Machine(devices=[disk, Args(["-S"])], speculation=properties)
        launch(machine, booted=False).kill()

    with nbd.serve(image, address, {}):
        crash_with(tmp_path / "old")
        specvm.journal.discard(uri := f"nbd+unix://?socket={address}")
        crash_with(tmp_path / "new")
        specvm.journal.discard(tmp_path / "old")
        assert "specvm" in stock_io(uri, "qcow2", READ)
        specvm.journal.discard(tmp_path / "new")
        assert stock_io(uri, "qcow2", READ) == ""
