# SPDX-License-Identifier: GPL-2.0-or-later
"""Where nobody could rely on the journal, the images themselves have what was acknowledged."""

import json
import os
import shutil

import pytest

from lab.host import run, wait_for
from lab.storage.disk_rig import IMAGES, Drive
from lab.storage.disk_script import Say
from tests.support.disk_checks import (
    FILE_AND_NBD,
    XSYNC,
    allocate,
    assert_same,
    crash,
    start_up_refusal,
    stock_io,
)
from tests.support.observe import assert_held
from tests.support.sampling import sampled

REMOTE = (Drive("nbd"), Drive("nbd"))


def assert_whole(rig, history, scratch):
    """To a stock tool that reads a copy."""
    assert_same(rig.images(), history.state())
    assert stock_io(shutil.copy(rig.image(1), scratch / "copy"), "qcow2", "read 0 512") == ""


def write_through(guest):
    return guest.journal().get("write-through")


def test_without_xsync_a_remote_disk_has_each_write_before_its_output_leaves(make_rig, storage):
    rig = make_rig(*REMOTE)
    history = rig.history()
    with rig.run({}) as guest:
        attempt = guest.vm.begin()
        guest.control.run(history.flushed_writes(6))
        guest.client.send([Say("durable")])
        with storage.stalled_syncs(IMAGES):
            attempt.commit()
            storage.wait_stalled()
            assert_held(guest.vm, "client", guest.client.channel)
        assert guest.client.channel.receive() == "durable"
        assert write_through(guest) == "no-marker"
        rig.cut(guest)
    assert_same(rig.images(), history.state())


@pytest.mark.parametrize("step", sampled([12, 25, 40], every=2))
def test_without_xsync_a_cut_leaves_remote_disks_at_one_point_and_nothing_to_replay(
    make_rig, storage, step
):
    rig = make_rig(*FILE_AND_NBD)
    history = rig.history(step)
    with rig.run({}) as guest:
        attempt = guest.vm.begin()
        guest.control.run(history.extend(60))
        storage.power_off_at(step)
        attempt.commit()
        wait_for(lambda: not storage.powered, "the power to go")
        rig.cut(guest, step, keep=0.5)
    left = rig.images()
    assert history.prefix(left) in range(60)
    assert stock_io(rig.image(0), "qcow2", "read 0 512") == ""
    # The disks may have been used on another host meanwhile.
    assert_same(rig.disks_after_restart(), left)


def test_with_xsync_a_remote_disk_needs_a_journal_that_is_named(make_rig):
    rig = make_rig(*FILE_AND_NBD)
    rig.journal = None
    assert "journal=PATH" in start_up_refusal(rig)


def test_with_xsync_the_missing_journal_of_a_remote_disk_is_never_made_anew(make_rig):
    rig = make_rig(*REMOTE)
    history = crash(rig)
    away = rig.journal.rename(rig.folder / "away")
    assert "is missing" in start_up_refusal(rig)
    away.rename(rig.journal)
    assert_same(rig.disks_after_restart(), history.state())


def test_with_xsync_another_vms_clean_journal_is_refused_for_a_remote_disk(make_rig):
    other = make_rig(folder="other")
    with other.run({}) as guest:
        guest.vm.quit()
    rig = make_rig(*REMOTE)
    crash(rig)
    rig.journal = other.journal_path
    assert "another VM's" in start_up_refusal(rig)


def ask_agent(guest, command):
    """The disk script stands in for the guest's agent: it says this line back."""
    line = json.dumps({"execute": command}, separators=(",", ":"))
    guest.control.send([Say(line)])
    assert guest.control.channel.receive() == line


def test_a_frozen_guests_images_are_whole(rig, tmp_path):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(10))
        ask_agent(guest, "guest-fsfreeze-status")
        assert write_through(guest) is None
        ask_agent(guest, "guest-fsfreeze-freeze")
        assert_whole(rig, history, tmp_path)
        # As to swap, which no freeze stops.
        guest.client.run(history.flushed_writes(10))
        assert_whole(rig, history, tmp_path)
        assert write_through(guest) == "frozen"

        ask_agent(guest, "guest-fsfreeze-thaw")
        wait_for(lambda: write_through(guest) is None, "the journal to count again")
        with rig.storage.stalled_syncs(IMAGES):
            guest.client.run(history.flushed_writes(10))
            rig.cut(guest)
    assert "specvm" in stock_io(rig.image(1), "qcow2", "read 0 512")
    assert_same(rig.disks_after_restart(), history.state())


def test_a_freeze_that_the_agent_refuses_ends_by_itself(rig):
    with rig.run(XSYNC) as guest:
        ask_agent(guest, "guest-fsfreeze-freeze")
        assert write_through(guest) == "frozen"
        guest.control.send([Say('{"error":{}}')])
        wait_for(lambda: write_through(guest) is None, "the journal to count again")


def test_a_paused_vms_images_are_whole(rig, tmp_path):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(10))
        guest.vm.qmp("stop")
        assert_whole(rig, history, tmp_path)
        guest.vm.qmp("cont")
        wait_for(lambda: write_through(guest) is None, "the journal to count again")


@pytest.mark.parametrize("how", ["removed", "renamed", "emptied"])
def test_a_journal_that_goes_missing_is_put_back_before_output_leaves(rig, storage, how):
    history = rig.history()
    with rig.run(XSYNC) as guest, storage.stalled_syncs(IMAGES):
        guest.client.run(history.flushed_writes(10))
        rig.journal_path.rename(rig.folder / "away")
        if how != "renamed":
            (rig.folder / "away").unlink()
        if how == "emptied":
            (rig.folder / "empty").touch()
            (rig.folder / "empty").rename(rig.journal_path)
        guest.client.run(history.flushed_writes(10))
        run("sync", rig.folder)
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_journal_that_cannot_be_put_back_is_not_relied_on(rig, tmp_path):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(10))
        (rig.folder / "other").write_text("precious")
        (rig.folder / "other").rename(rig.journal_path)
        guest.client.run(history.flushed_writes(10))
        assert_same(rig.images(), history.state())
        assert write_through(guest) == "journal-missing"
        assert rig.journal_path.read_text() == "precious"

        rig.journal_path.unlink()
        wait_for(lambda: write_through(guest) is None, "the journal to be back")
        guest.client.run(history.flushed_writes(10))
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_journal_that_is_cut_short_puts_no_zeroes_in_the_images(rig):
    history = rig.history()
    allocate(rig, history)
    before = history.state()
    with rig.run(XSYNC) as guest:
        with guest.vm.speculate():
            guest.control.run(history.flushed_writes(10))
            wait_for(lambda: not guest.journal()["pending-bytes"], "the records to be synced")
            os.truncate(rig.journal_path, 0)
            guest.control.send(history.flushed_writes(2))
            error = guest.vm.wait_event("SPECULATION_STORAGE_ERROR")
        assert not error.data["recoverable"]
        assert "cut short" in guest.vm.qemu_output()
    assert_same(rig.images(), before)
    assert "specvm" in stock_io(rig.image(1), "qcow2", "read 0 512")
