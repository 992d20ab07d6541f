# SPDX-License-Identifier: GPL-2.0-or-later
"""The pace of epochs, silence on the link, and a guest's clocks after a takeover."""

import time

import pytest

from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import frozen, replication, wait_state
from lab.machines.devices import Args
from lab.machines.machine import Machine
from tests.support.disk_pair import Pair
from tests.support.guests.replicated import counters, replicated_guest, wait_epochs, wait_link
from tests.support.specvm_command import assert_fails, command

pytestmark = pytest.mark.fresh(guest=replicated_guest)


def test_reply_waits_for_a_round_trip_of_the_link(guest):
    guest.pair.protect(relay=True)
    guest.pair.link.delay(0.1)
    for _ in range(3):
        started = time.monotonic()
        guest.count()
        assert time.monotonic() - started >= 0.1


def test_quiet_vm_gets_an_epoch_about_each_second(guest):
    standby = guest.pair.protect()
    guest.count()
    # Output would bring epochs of its own, so only QMP looks.
    wait_epochs(standby, 1)
    started, before = time.monotonic(), counters(standby)["epochs"]
    wait_epochs(standby, 3)
    seconds = time.monotonic() - started
    assert 0.4 < seconds / (counters(standby)["epochs"] - before) < 3


@pytest.mark.thorough
def test_output_does_not_wait_for_the_clock_unless_epochs_are_fixed(start_guest):
    def seconds_for_replies(**options):
        guest = start_guest(replicated_guest)
        guest.pair.protect(**options)
        guest.count()
        started = time.monotonic()
        guest.count(4)
        return time.monotonic() - started

    assert seconds_for_replies() < 3 < seconds_for_replies(x_epoch_ms=1000)


def test_clocks_and_timers_go_on_after_a_late_takeover(guest):
    def clocks():
        return [float(seconds) for seconds in guest.vm.agent.call("clocks").split()]

    standby = guest.pair.protect()
    started, before = time.monotonic(), clocks()
    guest.vm.kill()
    wait_link(standby, "lost")
    time.sleep(1)
    guest.fail_over()
    after, elapsed = clocks(), time.monotonic() - started
    for old, new in zip(before, after, strict=True):
        assert old < new < old + elapsed + 1

    def sleeps_in_real_time():
        started = time.monotonic()
        guest.vm.agent.call("sleep", 500)
        return time.monotonic() - started >= 0.5

    # While the guest makes up the time in steps, its timers fire early.
    wait_for(sleeps_in_real_time, "the steps to end")
    assert clocks()[0] - after[0] >= 0.5
    rtc = int(guest.vm.agent.run("cat /sys/class/rtc/rtc0/since_epoch"))
    assert abs(rtc - time.time()) < 30
    assert "unstable" not in guest.vm.agent.run("dmesg")


def test_clocks_do_not_lag_after_a_takeover_from_an_old_checkpoint(guest):
    guest.pair.protect()
    older = guest.vm.begin()
    guest.frames.deliver("older")
    guest.vm.begin()
    time.sleep(1.5)
    inside, seen = guest.vm.agent.call("clocks").split(), time.monotonic()
    older.commit()
    assert guest.frames.outside.receive() == "older"
    guest.fail_over()

    def lag():
        passed, clocks = time.monotonic() - seen, guest.vm.agent.call("clocks").split()
        return max(float(a) + passed - float(b) for a, b in zip(inside, clocks, strict=True))

    # Just after its boot Linux reads the HPET, and such a guest makes up the time in steps.
    wait_for(lambda: lag() < 0.5, "the clocks to catch up")


def test_connection_that_closes_after_a_silence_is_no_sign_of_death(launch_cluster):
    """As when a partition heals just after the primary has given up, and its host resets."""
    pair = launch_cluster(Machine(devices=[Args(["-S"])]), booted=False)
    standby = pair.protect(relay=True, timeout_ms=2000)
    pair.link.cut()
    time.sleep(1.2)
    pair.link.close()
    wait_state(pair.primary, "off")
    wait_link(standby, "lost")
    assert_fails(command("takeover", standby.spare_qmp), 1, "may be running", "--force")


@pytest.mark.long
def test_a_frozen_standby_is_sent_eight_epochs(launch, tmp_path, storage):
    pair = Pair(launch, tmp_path, storage)
    pair.replicate(timeout_ms=int(PATIENCE * 1000))
    wait_state(pair.primary, "protected")
    with frozen(pair.standby):
        # Each is a change that the next epoch is cut for, within a second.
        for _ in range(12):
            pair.write(512)
            time.sleep(1.2)
        acknowledged = counters(pair.primary)["epochs"]
        pair.primary.kill()
    wait_for(lambda: replication(pair.standby).get("error"), "the end of the link")
    assert counters(pair.standby)["epochs"] == acknowledged + 8


@pytest.mark.long
def test_a_standby_that_is_stuck_on_its_storage_falls_silent(launch, tmp_path, storage):
    pair = Pair(launch, tmp_path, storage)
    with storage.stalled_syncs():
        began = time.monotonic()
        pair.replicate(timeout_ms=5000)
        wait_state(pair.primary, "off")
        assert time.monotonic() - began > 10
        assert "silent" in replication(pair.primary)["error"]
