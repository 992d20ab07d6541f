# SPDX-License-Identifier: GPL-2.0-or-later
"""A QEMU that starts on the disks of an earlier session asks before it runs."""

import pytest

import specvm
from specvm.arbiter import open_arbiter
from tests.support.guests.replicated import replicated_guest, wait_link
from tests.support.observe import run_state
from tests.support.supervision import assert_superseded, restart

pytestmark = pytest.mark.fresh(guest=replicated_guest)


def assert_waits(vm, role):
    now = vm.status().replication
    assert (now.state, now.role) == ("unconfirmed", role)
    # Its vCPU has not left the reset vector.
    assert "EIP=0000fff0" in vm.hmp("info registers")
    assert vm.console() == ""


def test_old_primary_loses_two_failovers_later_and_needs_a_new_sync(drill):
    pair, guest = drill.pair, drill.guest
    oldest = guest.vm
    for _ in range(2):
        primary, standby = drill.protect()
        drill.supervise(standby)
        primary.kill()
        drill.follow_standby()
    guest.write_note("later")

    # Being stopped, or told to continue, does not clear its doubt.
    again = oldest
    for _ in range(2):
        again = restart(pair, again)
        again.qmp("cont")
        assert_waits(again, "primary")
        with pytest.raises(specvm.ReplicationError, match="may have gone on elsewhere"):
            again.unprotect(peer=guest.vm)
        with pytest.raises(specvm.SupersededError):
            again.unprotect(arbiter=drill.arbiter)
        assert_superseded(*drill.supervise(again), again)
        assert again.console() == ""

    # Its supervisor leaves it alone when it comes back to be a standby.
    standby = pair.start_standby(pair.machine_of(oldest))
    drill.supervise(standby)
    pair.replicate(pair.listen(), on_loss="wait")
    pair.wait_protected()
    guest.vm.kill()
    drill.follow_standby()
    guest.assert_note("later")
    guest.count()


@pytest.mark.thorough
def test_old_primary_goes_on_if_the_standby_died_too(drill):
    primary, standby = drill.protect()
    drill.guest.write_note("flushed")
    session = primary.status().replication.session
    primary.kill()
    standby.kill()

    backup = restart(drill.pair, standby)
    (second,) = drill.supervise(backup)
    again = restart(drill.pair, primary)
    assert_waits(again, "primary")
    assert_waits(backup, "standby")
    with pytest.raises(specvm.ReplicationError, match="was the standby"):
        backup.unprotect(arbiter=drill.arbiter)
    assert open_arbiter(drill.arbiter).winner(session) is None

    drill.supervise(again)
    again.wait_booted()
    assert_superseded(second, backup)
    drill.pair.primary = again
    again.agent.run("touch /tmp/note")
    assert drill.guest.notes() == ["flushed", "flushed"]

    # Having won, it owes no more questions.
    again.kill()
    assert restart(drill.pair, again).status().replication.state == "off"


@pytest.mark.thorough
def test_old_primary_without_an_arbiter_learns_that_its_peer_took_over(drill):
    primary, standby = drill.protect()
    primary.kill()
    standby.takeover()
    drill.follow_standby()
    again = restart(drill.pair, primary)
    with pytest.raises(specvm.SupersededError, match="new sync"):
        again.unprotect(peer=standby)
    assert_waits(again, "primary")
    drill.guest.count()


@pytest.mark.thorough
def test_old_primary_without_an_arbiter_ends_its_idle_peer_before_it_runs(drill):
    primary, standby = drill.protect()
    primary.kill()
    wait_link(standby, "lost")
    again = restart(drill.pair, primary)
    assert_waits(again, "primary")
    again.unprotect(peer=standby)
    assert standby.process.wait() == 0
    assert (again.status().replication.state, run_state(again)) == ("off", "running")
    again.wait_booted()
