# SPDX-License-Identifier: GPL-2.0-or-later
"""Recovery after a crash: at start-up and by `specvm journal`, whole and interrupted."""

import itertools
import shutil
from contextlib import suppress

import pytest

import specvm
from lab.host import LabError, wait_for
from lab.storage.disk_rig import JOURNAL, MARKERS
from lab.storage.disk_script import Say
from tests.support.disk_checks import FILE_AND_NBD, MIB, XSYNC, assert_same, crash, start_and_quit


@pytest.mark.thorough
def test_a_boot_recovers_the_disks(make_rig):
    rig = make_rig(*FILE_AND_NBD)
    history = crash(rig)
    with rig.run(XSYNC, cold=True) as guest:
        assert_same(guest.disks(), history.state())


@pytest.mark.quick
def test_inspect_describes_and_recover_leaves_ordinary_durable_images(rig, storage):
    history = crash(rig)
    writes = storage.counters().writes
    report = rig.inspect()
    assert report["state"] == "undrained"
    assert [(disk["format"], disk["records"]) for disk in report["disks"]] == [
        ("raw", 12),
        ("qcow2", 12),
    ]
    text = rig.journal_command("inspect").stdout
    assert all(word in text for word in ("undrained", "disk0.img", "disk1.img"))
    assert storage.counters().writes == writes

    rig.recover()
    storage.power_off()
    storage.power_on(seed=0, keep=0.0)
    assert_same(rig.images(), history.state())
    rig.check_images()
    assert rig.inspect()["state"] == "clean"
    assert not list(rig.folder.glob(MARKERS))


@pytest.mark.parametrize("drain", ["quit", "recover"])
def test_drained_records_never_replay_over_later_writes(rig, drain):
    history = crash(rig)
    start_and_quit(rig) if drain == "quit" else rig.recover()
    with rig.run(None) as stock:
        stock.client.run(history.fill(0) + history.fill(1))
        stock.vm.quit()
    rig.recover()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(1))
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_torn_tail_is_normal(qcow2_rig, storage):
    history = qcow2_rig.history()
    with qcow2_rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(10))
        enough = storage.counters(JOURNAL).written_bytes + MIB
        with storage.stalled_syncs(JOURNAL):
            guest.client.send([*history.flushed_writes(1, sectors=2048), Say("durable")])
            wait_for(lambda: storage.counters(JOURNAL).written_bytes > enough, "the last batch")
            qcow2_rig.cut(guest, keep=1.0)
    data = bytearray(qcow2_rig.journal_path.read_bytes())
    end = len(data.rstrip(b"\0"))
    data[end - 50_000 : end] = bytes(50_000)
    qcow2_rig.journal_path.write_bytes(data)

    assert qcow2_rig.inspect()["torn-tail"]
    assert_same(qcow2_rig.disks_after_restart(), history.state(10))


@pytest.mark.parametrize("by", ["start-up", "command"])
@pytest.mark.thorough_cases("start-up")
def test_recovery_can_be_interrupted_at_any_step(rig, storage, tmp_path, by):
    history = crash(rig)
    crashed = shutil.copytree(rig.folder, tmp_path / "crashed")
    # Every step of the command costs a start of Python too, so it takes longer strides.
    for step in itertools.count(1, 2 if by == "start-up" else 5):
        shutil.rmtree(rig.folder)
        shutil.copytree(crashed, rig.folder)
        storage.settle()

        storage.power_off_at(step)
        with suppress(LabError, specvm.Error):
            start_and_quit(rig) if by == "start-up" else rig.recover()
        finished = storage.powered
        storage.power_off()
        storage.power_on(seed=step)

        start_and_quit(rig)
        assert_same(rig.images(), history.state())
        if finished:
            break
    assert step > 20
