# SPDX-License-Identifier: GPL-2.0-or-later
"""With xsync a flush completes at once, and what the VM says next waits for it."""

import pytest

from lab.host import PATIENCE, wait_for
from lab.storage import powercut
from lab.storage.disk_history import Step
from lab.storage.disk_rig import IMAGES, JOURNAL, Drive
from lab.storage.disk_script import Say
from tests.support.disk_checks import (
    EVERY_BUS,
    MIB,
    XSYNC,
    allocate,
    assert_same,
    completed_flushes,
    wait_for_flushes,
)
from tests.support.observe import assert_held, event_names
from tests.support.sentinels import assert_silent


def test_flush_fua_and_write_through_hold_the_reply_on_every_bus(make_rig, storage):
    rig = make_rig(*EVERY_BUS)
    history = rig.history()
    for disk, drive in enumerate(rig.drives):
        steps = [Step([history.write(disk, 0)], flush=drive.cache != "writethrough")]
        steps += [Step([history.write(disk, 8, fua=True)], flush=False)]
        for step in steps:
            print(drive, step)
            with rig.run(XSYNC) as guest:
                assert_same([guest.control.read(disk)], [history.state()[disk]])
                with storage.stalled_syncs():
                    guest.client.send([*history.add(step), Say("durable")])
                    assert_held(guest.vm, "client", guest.client.channel)
                assert guest.client.channel.receive() == "durable"
                rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_reply_after_an_unflushed_write_is_not_held(rig, storage):
    history = rig.history()
    with rig.run(XSYNC) as guest, storage.stalled_syncs():
        guest.client.run([history.write(0), history.write(1)])
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.start)


@pytest.mark.quick
@pytest.mark.parametrize("rollback", [True, False], ids=["rollback", "no-rollback"])
def test_one_sync_serves_any_number_of_flushes(qcow2_rig, storage, rollback):
    history = qcow2_rig.history()
    with qcow2_rig.run({**XSYNC, "rollback": rollback}) as guest:
        before = storage.counters(JOURNAL).syncs
        with storage.stalled_syncs():
            guest.client.send([*history.flushed_writes(1), Say("first")])
            storage.wait_stalled()
            guest.client.send([*history.flushed_writes(200), Say("second")])
            wait_for_flushes(guest, 201)
            assert_held(guest.vm, "client", guest.client.channel)
        assert [guest.client.channel.receive() for _ in range(2)] == ["first", "second"]
        assert storage.counters(JOURNAL).syncs - before <= 10
        qcow2_rig.cut(guest)
    assert_same(qcow2_rig.disks_after_restart(), history.state())


def test_without_xsync_the_guest_waits_for_its_flush(rig, storage):
    with rig.run({}) as guest, storage.stalled_syncs():
        guest.client.send([*rig.history().flushed_writes(1), Say("flushed")])
        storage.wait_stalled()
        guest.control.run([])
        assert completed_flushes(guest) == 0
        assert_silent(guest.vm, guest.client.channel)
        assert guest.vm.status().held_bytes == 0


def test_packets_and_power_off_wait_for_the_disk_too(rig, storage):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        client = guest.tcp_client()
        client.run([])
        with storage.stalled_syncs():
            client.send([*history.flushed_writes(1), Say("durable")])
            wait_for_flushes(guest, 1)
            assert_held(guest.vm, "net", client.channel)
            guest.vm.agent.start("sh", "poweroff -f")
            wait_for(lambda: "power-event" in guest.vm.status().waiting, "the guest to power off")
            assert "SHUTDOWN" not in event_names(guest.vm)
        assert client.channel.receive() == "durable"
        assert guest.vm.process.wait(PATIENCE) == 0


def test_a_filling_journal_commits_and_is_reused(rig, storage):
    history = rig.history()
    with rig.run({**XSYNC, "journal-size": MIB}) as guest:
        guest.client.run(history.flushed_writes(600, sectors=64))
        assert storage.counters(JOURNAL).written_bytes > 10 * MIB
        assert_same(guest.disks(), history.state())
        rig.cut(guest)
    assert rig.journal_path.stat().st_size == MIB
    assert_same(rig.disks_after_restart(), history.state())


def test_write_back_merges_overwritten_blocks(rig, storage):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        before = storage.counters(IMAGES).written_bytes
        guest.client.run(history.add(*(Step([history.write(0)]) for _ in range(500))))
        guest.vm.quit()
    assert storage.counters(IMAGES).written_bytes - before < 50 * 4096
    assert_same(rig.images(), history.state())


def test_a_stalled_write_back_stalls_neither_guest_nor_replies(make_rig, storage):
    # Not qcow2, which in any QEMU holds up reads while it syncs its own metadata.
    rig = make_rig(Drive(), Drive("nbd"))
    history = rig.history()
    with rig.run(XSYNC) as guest, storage.stalled_syncs(IMAGES):
        guest.client.run(history.flushed_writes(80, sectors=128))
        storage.wait_stalled()
        for _ in range(10):
            guest.client.run(history.extend(5))
        assert_same(guest.disks(), history.state())
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


@pytest.mark.parametrize("disk", [0, 1], ids=["raw", "qcow2"])
def test_large_writes_go_straight_to_the_image_whose_flush_is_then_owed(rig, storage, disk):
    history = rig.history()
    allocate(rig, history)
    with rig.run(XSYNC) as guest:
        before = storage.counters(JOURNAL).written_bytes
        with storage.stalled_syncs(IMAGES):
            guest.client.send([*history.fill(disk), Say("durable")])
            assert_held(guest.vm, "client", guest.client.channel)
        assert guest.client.channel.receive() == "durable"
        assert storage.counters(JOURNAL).written_bytes - before < 3 * MIB
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def test_output_from_before_a_speculation_waits_for_the_disk_alone(rig, storage):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        with storage.stalled_syncs():
            guest.client.send([*history.extend(10), Say("before")])
            assert_held(guest.vm, "client", guest.client.channel)
            guest.vm.begin()
            guest.control.run(history.extend(10))
            guest.client.send([Say("inside")])
        assert guest.client.channel.receive() == "before"
        assert_held(guest.vm, "client", guest.client.channel)
        rig.cut(guest, keep=1.0)
    assert_same(rig.disks_after_restart(), history.state(10))


def test_the_journal_can_be_on_a_faster_device_than_remote_images(make_rig, storage, tmp_path):
    rig = make_rig(Drive("nbd"), Drive("nbd"))
    history = rig.history()
    with powercut.mount(tmp_path / "fast") as fast:
        rig.journal = fast.path / "vm.specvm-journal"
        rig.journal.touch()
        with rig.run(XSYNC) as guest, storage.stalled_syncs():
            for _ in range(10):
                guest.client.run(history.extend(5))
            fast.power_off()
            rig.cut(guest)
            fast.power_on(seed=0, keep=0.0)
        assert_same(rig.images(), history.start)
        rig.recover()
        assert_same(rig.images(), history.state())
