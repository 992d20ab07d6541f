# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks under explicit speculations: what the guest reads, and what reaches the images."""

import random
import signal

import pytest

from lab.host import PATIENCE, wait_for
from lab.storage.disk_history import Step
from lab.storage.disk_rig import JOURNAL, MARKERS
from lab.storage.disk_script import Change, Say
from tests.support.disk_checks import (
    EVERY_BUS,
    FILE_AND_NBD,
    MIB,
    allocate,
    assert_same,
    wait_for_images,
    with_and_without_xsync,
)
from tests.support.observe import assert_held, wait_until_waiting
from tests.support.sentinels import assert_silent

on_every_kind_of_disk = pytest.mark.parametrize(
    "drives",
    [pytest.param((), marks=pytest.mark.quick), FILE_AND_NBD, EVERY_BUS],
    ids=["raw+qcow2", "direct+nbd", "every-bus"],
)


@on_every_kind_of_disk
def test_images_are_untouched_until_commit(make_rig, drives):
    rig = make_rig(*drives)
    history = rig.history()
    with rig.run({}) as guest:
        guest.client.run(history.extend(50))
        before = history.state()
        wait_for_images(rig, before)

        outer = guest.vm.begin()
        guest.control.run(history.extend(50))
        committed = history.state()
        with guest.vm.speculate():
            syncs = guest.journal()["syncs"]
            guest.control.run(history.fill(0) + history.extend(50))
            assert_same(guest.disks(), history.state())
            wait_for(lambda: guest.journal()["syncs"] > syncs, "a sync of speculative writes")
            assert_same(rig.images(), before)

            # Write-back now has its turn, and must stop where the open speculation begins.
            outer.commit()
            wait_for_images(rig, committed)
            assert_same(rig.images(), committed)
        wait_for_images(rig, history.state())


@on_every_kind_of_disk
def test_after_fail_guest_and_images_equal_the_checkpoint(make_rig, drives):
    rig = make_rig(*drives)
    history = rig.history()
    with rig.run({}) as guest:
        guest.client.run(history.extend(50))
        attempt = guest.vm.begin()
        guest.control.run(history.fill(0) + history.extend(100))
        assert guest.disks() != history.state(50)
        attempt.fail()
        history.forget_after(50)
        assert_same(guest.disks(), history.state())

        guest.client.run(history.extend(20))
        guest.vm.quit()
    assert_same(rig.images(), history.state())
    rig.check_images()


def test_a_rollback_restores_the_cache_mode_of_every_disk(make_rig):
    """A guest sends no flushes to a disk that it takes for write-through."""

    def write_back(vm):
        return [disk["inserted"]["cache"]["writeback"] for disk in vm.qmp("query-block")]

    rig = make_rig(*EVERY_BUS)
    with rig.run({}) as guest:
        modes = [drive.cache == "writeback" for drive in rig.drives]
        assert write_back(guest.vm) == modes
        with guest.vm.speculate() as attempt:
            guest.vm.agent.run(
                "for mode in /sys/block/*/cache_type /sys/class/scsi_disk/*/cache_type; "
                "do echo write back >$mode; done"
            )
            assert all(write_back(guest.vm))
            attempt.fail()
        assert write_back(guest.vm) == modes


@pytest.mark.parametrize("verb", ["discard", "zero"])
def test_discards_and_zeroes_are_undone_or_reach_the_image(make_rig, verb):
    rig = make_rig(*FILE_AND_NBD)
    history = rig.history()
    wipes = [Step([Change(verb, disk, 1024, 6144)]) for disk in (0, 1)]
    with rig.run({}) as guest:
        guest.client.run(history.fill(0) + history.fill(1))
        with guest.vm.speculate() as attempt:
            guest.control.run(history.add(*wipes))
            assert_same(guest.disks(), history.state())
            attempt.fail()
        history.forget_after(2)
        assert_same(guest.disks(), history.state())
        assert_same(rig.images(), history.state())

        with guest.vm.speculate():
            guest.control.run(history.add(*wipes))
        guest.vm.quit()
    assert_same(rig.images(), history.state())
    if verb == "discard":
        assert all(rig.image(disk).stat().st_blocks * 512 < 2 * MIB for disk in (0, 1))


@with_and_without_xsync
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.thorough_cases("0-plain", "1-xsync")
def test_nested_speculations_commit_and_fail_in_any_order(make_rig, properties, seed):
    rig = make_rig(*(FILE_AND_NBD if seed else ()))
    history, chance = rig.history(seed), random.Random(seed)
    open_at = {}  # the number of steps before each open speculation
    with rig.run({**properties, "journal-size": 32 * MIB}) as guest:
        for _ in range(80):
            guest.control.run(history.extend(chance.randrange(6)))
            action = chance.choice(["begin", "begin", "commit", "fail"]) if open_at else "begin"
            if action == "begin":
                open_at[guest.vm.begin().id] = len(history.steps)
                continue
            chosen = chance.choice(list(open_at))
            if action == "commit":
                guest.vm.commit(chosen)
                del open_at[chosen]
                continue
            guest.vm.fail(chosen)
            history.forget_after(open_at[chosen])
            open_at = {id: steps for id, steps in open_at.items() if id < chosen}
            assert_same(guest.disks(), history.state())
        guest.vm.quit()
    assert_same(rig.images(), history.state(min(open_at.values(), default=None)))


@with_and_without_xsync
@pytest.mark.parametrize("way", ["quit", "SIGTERM", "poweroff"])
def test_a_clean_shutdown_leaves_ordinary_durable_images(rig, storage, properties, way):
    history = rig.history()
    with rig.run(properties) as guest:
        with guest.vm.speculate():
            guest.control.run(history.extend(50))
        assert list(rig.folder.glob(MARKERS))
        match way:
            case "quit":
                guest.vm.quit()
            case "SIGTERM":
                guest.vm.process.send_signal(signal.SIGTERM)
            case "poweroff":
                guest.vm.agent.start("sh", "poweroff -f")
        assert guest.vm.process.wait(PATIENCE) == 0
        rig.cut(guest)
    assert_same(rig.images(), history.state())
    assert not list(rig.folder.glob(MARKERS))
    assert rig.inspect()["state"] == "clean"


@with_and_without_xsync
@pytest.mark.parametrize("keep", [1.0, 0.0], ids=["kill", "power-cut"])
@pytest.mark.parametrize("committed", [(), ("inner",), ("outer",), ("outer", "inner")], ids=str)
@pytest.mark.thorough_cases(
    "()-power-cut-plain",
    "()-power-cut-xsync",
    "('inner',)-power-cut-plain",
    "('inner',)-power-cut-xsync",
    "('outer',)-kill-plain",
    "('outer', 'inner')-kill-plain",
    "('outer', 'inner')-kill-xsync",
)
def test_a_crash_applies_only_committed_writes(rig, storage, properties, keep, committed):
    history = rig.history()
    with rig.run(properties) as guest:
        guest.client.run(history.extend(10))
        outer = guest.vm.begin()
        guest.control.run(history.extend(10))
        guest.client.send([Say("outer")])
        assert_held(guest.vm, "client", guest.client.channel)
        inner = guest.vm.begin()
        journalled = storage.counters(JOURNAL).written_bytes
        guest.control.run(history.fill(0) + history.extend(9))
        guest.client.send([Say("inner")])
        wait_for(
            lambda: storage.counters(JOURNAL).written_bytes > journalled + MIB,
            "speculative writes to be in the journal's file",
        )

        heard = 0
        if "inner" in committed:
            inner.commit()
        if "outer" in committed:
            outer.commit()
            for name in committed:
                assert guest.client.channel.receive() == name
                heard += 1
        rig.cut(guest, keep=keep)
    assert_same(rig.disks_after_restart(), history.state(10 + 10 * heard))


@with_and_without_xsync
def test_a_reply_after_a_flush_waits_for_the_durable_commit(rig, storage, properties):
    history = rig.history()
    with rig.run(properties) as guest:
        client = guest.client.channel
        with storage.stalled_syncs():
            with guest.vm.speculate():
                guest.control.run([history.write(0, 0)])
                guest.client.send([Say("no flush yet")])
            assert client.receive() == "no flush yet"

        attempt = guest.vm.begin()
        syncs = storage.counters(JOURNAL).syncs
        guest.control.run(history.fill(0) + history.extend(10))
        guest.client.send([Say("flushed")])
        # Syncs until now do not help: the commit record is not among what they covered.
        wait_for(lambda: storage.counters(JOURNAL).syncs > syncs, "a sync of speculative writes")
        with storage.stalled_syncs():
            attempt.commit()
            storage.wait_stalled()
            assert_held(guest.vm, "client", client)
            assert ("disk",) in [channel.waits_for for channel in guest.vm.status().channels]
        assert client.receive() == "flushed"
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


@pytest.mark.parametrize("outcome", ["commit", "fail"])
@pytest.mark.parametrize("disk", [0, 1], ids=["file", "nbd"])
def test_a_checkpoint_does_not_wait_for_a_stalled_flush(make_rig, storage, disk, outcome):
    rig = make_rig(*FILE_AND_NBD)
    history = rig.history()
    allocate(rig, history)
    with rig.run({}) as guest:
        with storage.stalled_syncs():
            guest.client.send([*history.add(Step([history.write(disk)])), Say("flushed")])
            storage.wait_stalled()
            attempt = guest.vm.begin()
            assert_held(guest.vm, "client", guest.client.channel)
            getattr(attempt, outcome)()
            assert_held(guest.vm, "client", guest.client.channel)
        assert guest.client.channel.receive() == "flushed"
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


@pytest.mark.parametrize("outcome", ["commit", "fail"])
def test_a_full_journal_makes_the_vm_wait_and_loses_nothing(rig, outcome):
    history = rig.history()
    with rig.run({"journal-size": 4 * MIB}) as guest:
        attempt = guest.vm.begin()
        # More than it keeps in memory, too, so that the guest cannot end before a slow sync.
        writes = [request for number in range(10) for request in history.fill(number % 2)]
        guest.control.send([*writes, Say("done")])
        wait_until_waiting(guest.vm, "journal-full")
        assert_silent(guest.vm, guest.control.channel)
        assert_same(rig.images(), history.start)

        getattr(attempt, outcome)()
        if outcome == "commit":
            assert guest.control.channel.receive() == "done"
        else:
            history.forget_after(0)
        with guest.vm.speculate():
            guest.control.run(history.extend(20))
        assert_same(guest.disks(), history.state())
        guest.vm.quit()
    assert_same(rig.images(), history.state())
    assert rig.journal_path.stat().st_size == 4 * MIB
