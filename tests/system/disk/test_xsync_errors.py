# SPDX-License-Identifier: GPL-2.0-or-later
"""Storage that fails or falls behind, after the guest was told that its flush is done."""

import errno

import pytest

from lab.host import wait_for
from lab.machines.memory import anonymous_memory
from lab.storage.disk_history import Step
from lab.storage.disk_rig import IMAGES, JOURNAL, Drive
from lab.storage.disk_script import Say
from tests.support.disk_checks import MIB, XSYNC, assert_same, await_error
from tests.support.observe import assert_held, wait_until_waiting
from tests.support.sentinels import assert_silent, run_flagged

each_fault = pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("writes", errno.ENOSPC),
        ("writes", errno.EIO),
        ("syncs", errno.ENOSPC),
        ("syncs", errno.EIO),
    ],
    ids=["write-ENOSPC", "write-EIO", "sync-ENOSPC", "sync-EIO"],
)


@each_fault
@pytest.mark.thorough_cases("write-EIO", "sync-ENOSPC")
def test_a_journal_error_keeps_the_gate_shut_until_it_is_mended(rig, storage, fault, error):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        getattr(storage, f"fail_{fault}")(error, JOURNAL)
        guest.client.send([*history.flushed_writes(20), Say("durable")])
        assert await_error(guest, rig.journal_path, error)["recoverable"]
        wait_for(lambda: storage.counters(JOURNAL).errors > 1, "another attempt")
        assert_silent(guest.vm, guest.client.channel)

        storage.evict()
        storage.mend()
        assert guest.client.channel.receive() == "durable"
        wait_until_waiting(guest.vm)
        guest.client.run(history.extend(10))
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_sync_that_succeeds_after_a_failed_one_is_no_proof(rig, storage):
    history = rig.history()
    with rig.run(XSYNC) as guest, storage.stalled_syncs(IMAGES):
        storage.fail_syncs(errno.EIO, JOURNAL, times=1)
        guest.client.run(history.flushed_writes(20))
        assert storage.counters(JOURNAL).errors == 1
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


@each_fault
@pytest.mark.parametrize("format", ["raw", "nbd"])
@pytest.mark.thorough_cases(
    "raw-write-EIO", "raw-sync-ENOSPC", "nbd-write-ENOSPC", "nbd-sync-ENOSPC", "nbd-sync-EIO"
)
def test_a_write_back_error_makes_the_vm_wait_and_loses_nothing(
    make_rig, storage, format, fault, error
):
    rig = make_rig(Drive(format), Drive())
    history = rig.history()
    with rig.run({**XSYNC, "journal-size": 4 * MIB}) as guest:
        getattr(storage, f"fail_{fault}")(error, "disk0.img")
        guest.client.send([*history.flushed_writes(30, sectors=128), Say("durable")])
        assert guest.vm.wait_event("SPECULATION_STORAGE_ERROR").data["recoverable"]
        wait_for(lambda: "storage-error" in guest.vm.status().waiting, "the VM to wait")

        storage.evict()
        storage.mend()
        assert guest.client.channel.receive() == "durable"
        # Two more laps, after which only the images can have the writes that failed.
        guest.client.run(history.add(*(Step([history.write(1, 0, 512)]) for _ in range(40))))
        assert_same(guest.disks(), history.state())
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_failed_sync_of_qcow2_is_not_called_recoverable_and_loses_nothing(make_rig, storage):
    rig = make_rig(Drive("qcow2"), Drive())
    history = rig.history()
    with rig.run({**XSYNC, "journal-size": 4 * MIB}) as guest:
        guest.client.run(history.extend(10))
        storage.fail_syncs(errno.EIO, "disk0.img", times=1)
        guest.client.send(history.flushed_writes(60, sectors=128))
        assert not await_error(guest, rig.image(0), errno.EIO)["recoverable"]
        assert "restarted" in guest.vm.status().journal.error
        rig.cut(guest)
    assert history.prefix(rig.disks_after_restart(), at_least=10) >= 10


def test_a_storage_error_inside_a_speculation_still_allows_the_rollback(rig, storage):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.extend(10))
        attempt = guest.vm.begin()
        storage.fail_writes(errno.ENOSPC, JOURNAL)
        guest.control.send(history.fill(0))
        await_error(guest, rig.journal_path, errno.ENOSPC)
        attempt.fail()
        history.forget_after(10)
        storage.mend()
        guest.client.run(history.extend(10))
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())


def wait_until_writes_stop(guest):
    """Returns how many bytes the guest got to write."""

    def written():
        return sum(disk["stats"]["wr_bytes"] for disk in guest.vm.qmp("query-blockstats"))

    def has_stopped():
        before = written()
        run_flagged(guest.vm, "true")  # the writer gets its turns too, if it can go on
        return written() == before and before

    wait_for(lambda: guest.journal()["pending-bytes"] >= 32 * MIB, "the journal's memory to fill")
    return wait_for(has_stopped, "the guest's writes to stop")


@pytest.mark.thorough
def test_storage_slower_than_the_guest_slows_the_guest_and_memory_stays_capped(rig, storage):
    history, offered = rig.history(), 512 * MIB
    with rig.run({**XSYNC, "journal-size": 2 * offered}) as guest:
        before = anonymous_memory(guest.vm)
        with storage.stalled_syncs():
            guest.client.send([*history.flushed_writes(1), Say("first")])
            assert_held(guest.vm, "client", guest.client.channel)
            guest.client.send([*history.flushed_writes(offered // MIB, sectors=2048), Say("all")])
            assert wait_until_writes_stop(guest) < offered / 2
            assert anonymous_memory(guest.vm) - before < offered / 2
        assert [guest.client.channel.receive() for _ in range(2)] == ["first", "all"]
        rig.cut(guest)
    assert_same(rig.disks_after_restart(), history.state())
