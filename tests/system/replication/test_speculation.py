# SPDX-License-Identifier: GPL-2.0-or-later
"""Replication together with explicit speculations, with xsync, and without rollback."""

import pytest

from lab.host import wait_for
from lab.hosts.cluster import frozen, replication
from lab.network.frames import Frame, Place
from tests.support.guests.replicated import (
    MIB,
    Replicated,
    assert_takeover_is_refused,
    counters,
    replicated_guest,
    replicated_machine,
    wait_epochs,
)
from tests.support.observe import assert_waits_for, refusal

pytestmark = pytest.mark.fresh(guest=replicated_guest)


def disk_bytes(vm):
    now = counters(vm)
    return now["raw-bytes"] - now["ram-bytes"]


def await_epoch_at_next_checkpoint(guest, older):
    """Commits `older`, so the next epoch ends where the speculation after it began.

    That epoch releases the reply to "older", which the caller has delivered in between.
    """
    older.commit()
    assert guest.frames.outside.receive() == "older"


def test_reply_needs_both_the_commit_and_the_standby(guest):
    standby = guest.pair.protect()
    older = guest.vm.begin()
    guest.frames.deliver("older")
    with guest.vm.speculate():
        guest.port.deliver("newer")
        await_epoch_at_next_checkpoint(guest, older)
        assert_waits_for(guest.vm, "explicit", "port", guest.port.outside)
    assert guest.port.outside.receive() == "newer"

    speculation = guest.vm.begin()
    guest.port.deliver("held")
    with frozen(standby):
        speculation.commit()
        assert_waits_for(guest.vm, "replica", "port", guest.port.outside)
    assert guest.port.outside.receive() == "held"


def test_output_from_before_a_speculation_leaves_while_it_is_open(guest):
    standby, frames = guest.pair.protect(), guest.frames.outside
    with frozen(standby):
        frames.send("first")
        assert_waits_for(guest.vm, "replica", "net", frames)
        # This one is in no epoch yet.
        guest.port.outside.send("late")
        assert_waits_for(guest.vm, "replica", "port", guest.port.outside)
        speculation = guest.vm.begin()
    assert frames.receive() == "first"
    assert guest.port.outside.receive() == "late"
    guest.frames.deliver("second")
    assert_waits_for(guest.vm, "explicit", "net", frames)
    speculation.commit()
    assert frames.receive() == "second"


@pytest.mark.quick
def test_takeover_never_makes_an_open_speculation_real(guest):
    guest.pair.protect()
    with guest.loaded():
        older = guest.vm.begin()
        guest.write_note("real")
        memory = guest.vm.agent.call("digest")
        guest.frames.deliver("older")
        guest.vm.begin()
        guest.write_note("open")
        guest.vm.agent.call("dirty", 500)
        with guest.vm.speculate():
            guest.write_note("inner")
        guest.request_held_reply("explicit")
        await_epoch_at_next_checkpoint(guest, older)
        guest.fail_over()
        assert guest.vm.status().open == ()
        guest.assert_note("real")
        assert guest.vm.agent.call("digest") == memory
        guest.expect_reply()


def test_takeover_keeps_a_committed_speculation(guest):
    guest.pair.protect()
    with guest.vm.speculate():
        guest.write_note("committed")
        guest.vm.agent.call("dirty", 500)
        memory = guest.vm.agent.call("digest")
        guest.request()
    guest.expect_reply()
    guest.count()
    guest.fail_over()
    guest.assert_note("committed")
    assert guest.vm.agent.call("digest") == memory


def test_overlapping_speculations_never_leave_the_standby_behind(guest):
    guest.pair.protect()
    older = guest.vm.begin()
    for step in range(4):
        guest.write_note(f"step{step}")
        guest.frames.deliver(f"step{step}")
        newer = guest.vm.begin()
        guest.write_note("open")
        older.commit()
        assert guest.frames.outside.receive() == f"step{step}"
        older = newer
    guest.fail_over()
    guest.assert_note("step3")
    guest.assert_healthy()


def test_first_sync_goes_through_speculations_that_never_stop(guest):
    """As a verifier's do. The standby compares its RAM with that at each checkpoint."""
    pair = guest.pair
    standby = pair.start_standby()
    with guest.loaded():
        older = guest.vm.begin()
        guest.vm.agent.call("hold", 8)
        guest.write_note("real")
        pair.replicate(pair.listen(), x_verify=True)
        while replication(guest.vm)["state"] == "syncing":
            newer = guest.vm.begin()
            older.commit()
            older = newer
            with guest.vm.speculate() as attempt:
                guest.write_note("wrong")
                guest.vm.agent.call("dirty", 500)
                attempt.fail()
        memory = guest.vm.agent.call("digest")
        guest.write_note("open")
        wait_for(lambda: counters(standby)["verified"], "the standby to compare")
        guest.fail_over()
    guest.assert_note("real")
    assert guest.vm.agent.call("digest") == memory
    guest.assert_healthy()


def test_first_sync_does_not_end_at_a_checkpoint_older_than_unheld_output(guest):
    pair = guest.pair
    standby = pair.start_standby()
    older = guest.vm.begin()
    uri = pair.listen(relay=True)
    pair.link.to_standby.cut(Place(Frame.EPOCH_END))
    pair.replicate(uri)
    speculation = guest.vm.begin()
    guest.request_held_reply("explicit")
    pair.link.mend()
    wait_for(lambda: guest.vm.status().marks["replica"].current, "output to be held for it")
    before = counters(guest.vm)["raw-bytes"]
    older.commit()
    guest.vm.events()  # by now it would have cut
    assert counters(guest.vm)["raw-bytes"] == before
    assert_takeover_is_refused(standby)
    speculation.commit()
    guest.expect_reply()
    pair.wait_protected()
    guest.fail_over()
    guest.count()


def test_first_sync_that_waits_for_a_speculation_still_sends_what_commits(guest):
    pair = guest.pair
    pair.start_standby()
    older = guest.vm.begin()
    uri = pair.listen(relay=True)
    pair.link.to_standby.cut(Place(Frame.EPOCH_END))
    pair.replicate(uri)
    guest.vm.agent.run("dd if=/dev/urandom of=/dev/vda bs=1M seek=8 count=4 oflag=direct 2>&-")
    newer = guest.vm.begin()
    pair.link.mend()
    older.commit()
    wait_for(lambda: guest.vm.status().marks["replica"].current, "output to be held for it")
    assert disk_bytes(guest.vm) >= 4 * MIB
    assert replication(guest.vm)["state"] == "syncing"
    newer.commit()
    pair.wait_protected()


@pytest.mark.long
def test_hand_over_to_a_standby_that_makes_no_progress_fails(guest):
    with frozen(guest.pair.protect()):
        assert "not caught up" in refusal(guest.vm.qmp, "speculation-hand-over")
        assert "hand-over" not in guest.vm.status().waiting
    guest.count()


def test_failed_speculations_leave_no_trace_on_the_standby(guest):
    standby = guest.pair.protect(x_verify=True)
    with guest.loaded():
        guest.write_note("real")
        memory = guest.vm.agent.call("digest")
        for _ in range(3):
            with guest.vm.speculate() as attempt:
                guest.write_note("wrong")
                guest.vm.agent.call("dirty", 500)
                guest.request_held_reply("explicit")
                attempt.fail()
            guest.expect_reply()
        wait_epochs(standby, 2)
        assert counters(standby)["verified"] > 0
        assert counters(standby)["mismatches"] == 0
        guest.fail_over()
    guest.assert_note("real")
    assert guest.vm.agent.call("digest") == memory

    # What has taken over can speculate in turn.
    with guest.vm.speculate() as attempt:
        guest.write_note("wrong")
        attempt.fail()
    guest.assert_note("real")


def test_speculation_outlives_the_standby(guest):
    standby = guest.pair.protect()
    guest.write_note("real")
    with guest.vm.speculate() as attempt:
        guest.write_note("wrong")
        guest.pair.discard(standby)
        guest.request_held_reply("explicit")
        attempt.fail()
    guest.expect_reply()
    guest.assert_note("real")


@pytest.mark.thorough
def test_with_xsync_and_no_rollback_a_reply_waits_for_disk_and_standby(launch_cluster, storage):
    machine = replicated_machine(storage.path, storage, xsync=True, rollback=False)
    guest = Replicated(launch_cluster(machine))
    standby = guest.pair.protect(x_verify=True)
    assert "rollback" in refusal(guest.vm.begin)
    frames = guest.frames.outside

    def waits_for():
        (channel,) = (each for each in guest.vm.status().channels if each.name == "port")
        return channel.waits_for

    with storage.stalled_syncs():
        guest.vm.agent.start("sh", guest.note_script("durable"))
        storage.wait_stalled()
        wait_epochs(standby, 2)
        guest.port.outside.send("held")
        wait_for(lambda: waits_for() == ("disk",), "the standby's part")
        assert guest.port.outside.is_silent(0)
    assert guest.port.outside.receive() == "held"
    with frozen(standby):
        frames.send("held")
        assert_waits_for(guest.vm, "replica", "net", frames)
    assert frames.receive() == "held"

    with guest.loaded():
        for note in ("first", "second"):
            guest.write_note(note)
            assert counters(guest.pair.standby)["mismatches"] == 0
            guest.request()
            guest.fail_over()
            guest.expect_reply()
            guest.assert_note(note)
            guest.pair.protect()
    guest.assert_healthy()
