# SPDX-License-Identifier: GPL-2.0-or-later
"""The journal's own timers, which run in its threads on the host's clock."""

import errno
import time

import pytest

from lab.host import wait_for
from lab.storage import powercut
from lab.storage.disk_rig import IMAGES, JOURNAL, Drive
from lab.storage.disk_script import Say
from tests.support.disk_checks import XSYNC, assert_same, await_error, wait_for_flushes


def test_waiting_output_triggers_a_commit(qcow2_rig, storage):
    history, replies = qcow2_rig.history(), 30
    with qcow2_rig.run(XSYNC) as guest:
        before, started = storage.counters(JOURNAL).syncs, time.monotonic()
        for _ in range(replies):
            guest.client.run(history.flushed_writes(5))
        # The timer alone would take twice as long.
        assert time.monotonic() - started < 2 * replies
        assert replies <= storage.counters(JOURNAL).syncs - before <= 2 * replies


def test_without_output_the_timers_commit_and_write_back(qcow2_rig, storage):
    history = qcow2_rig.history()
    with qcow2_rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(2))
        before = storage.counters(JOURNAL).syncs
        guest.client.send(history.flushed_writes(50))
        wait_for_flushes(guest, 52)
        wait_for(
            lambda: (mark := guest.vm.status().marks["disk"]).committed == mark.current,
            "a commit, which is due every 5 s",
            timeout=20,
        )
        assert storage.counters(JOURNAL).syncs - before <= 10
        wait_for(lambda: guest.journal()["written-back-bytes"], "write-back", timeout=20)
        qcow2_rig.cut(guest)
    assert_same(qcow2_rig.disks_after_restart(), history.state())


def test_a_failed_flush_of_straight_writes_keeps_the_gate_shut_for_good(rig, storage):
    history = rig.history()
    # Earlier records, or witnesses, would send the large writes to the journal too.
    with rig.run(XSYNC) as guest:
        guest.client.run(history.extend(10))
        guest.vm.quit()
    with rig.run(XSYNC) as guest:
        storage.fail_syncs(errno.EIO, "disk0.img", times=1)
        guest.client.send([*history.fill(0), Say("durable")])
        assert not await_error(guest, rig.image(0), errno.EIO)["recoverable"]
        assert guest.client.channel.is_silent(1.2)  # other errors are tried again twice a second
        rig.cut(guest)
    assert history.prefix(rig.disks_after_restart(), at_least=10) == 10


@pytest.mark.thorough
def test_a_write_back_that_outlasts_its_lease_is_no_foreign_write(make_rig, storage, tmp_path):
    rig = make_rig(*[Drive(size_mib=32)] * 2)
    history = rig.history()
    with powercut.mount(tmp_path / "journals") as journals:
        rig.journal = journals.path / "journal"
        with rig.run({**XSYNC, "journal-size": 128 << 20}) as guest:
            with guest.vm.speculate():
                guest.control.run(history.fill(0))
                storage.set_write_rate(4 << 20)
                writes = storage.counters(IMAGES).writes
            guest.client.run([])
            wait_for(lambda: storage.counters(IMAGES).writes > writes, "write-back to begin")
            journals.fail_writes(errno.EIO)
            time.sleep(5.5)  # the lease is 4 s, and the writes would take 8 s
        journals.mend()
        storage.set_write_rate(0)
        assert_same(rig.disks_after_restart(), history.state())
