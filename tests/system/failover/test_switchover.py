# SPDX-License-Identifier: GPL-2.0-or-later
"""A planned switchover, and the terms that a primary lays down for a session."""

import pytest

import specvm
from lab.host import PATIENCE, wait_for
from lab.hosts.arbiter import folder_arbiter
from lab.hosts.cluster import wait_state
from specvm.arbiter import open_arbiter
from tests.support.guests.replicated import replicated_guest, wait_link
from tests.support.observe import refusal, run_state, wait_until_waiting
from tests.support.specvm_command import assert_fails, command, output
from tests.support.supervision import restart

pytestmark = pytest.mark.fresh(guest=replicated_guest)

KEY = "5eed" * 8


def test_switchover_moves_the_guest_and_ends_the_primary(drill):
    identity = open_arbiter(drill.arbiter).identity()
    primary, standby = drill.protect(arbiter=identity)
    words = ("switchover", primary.spare_qmp, "--peer", standby.spare_qmp)
    assert_fails(command(*words[:2]), 1, "--peer")
    assert_fails(command(*words), 1, "has an arbiter")
    assert "stood still for" in output(*words, "--arbiter", drill.arbiter)
    assert primary.process.wait(PATIENCE) == 0
    drill.follow_standby()
    drill.guest.assert_healthy()
    assert drill.winner(standby) == "standby"
    # Not one line of the console is missing, although nothing sends those again.
    assert drill.speakers() == [primary, standby]
    ticks = drill.ticks(primary, standby)
    assert ticks == list(range(1, len(ticks) + 1))


def test_switchover_that_cannot_be_done_leaves_the_primary_running(drill, tmp_path):
    primary, standby = drill.protect()
    with primary.speculate(), pytest.raises(specvm.CommandError, match="hand over"):
        primary.switchover(standby)
    with pytest.raises(specvm.ArbiterError, match="No such file"):
        primary.switchover(standby, arbiter=str(tmp_path / "not mounted"))
    with pytest.raises(specvm.ReplicationError, match="only a protected VM"):
        standby.switchover(primary)
    assert primary.status().waiting == ()
    drill.guest.count()
    assert primary.status().replication.state == "protected"


def test_link_lost_in_a_hand_over_frees_nobody(drill):
    primary, _ = drill.protect(relay=True, on_loss="continue")
    primary.qmp("speculation-hand-over")
    assert primary.status().waiting == ("hand-over",)
    drill.pair.link.close()
    wait_state(primary, "lost")
    drill.guest.request_held_reply()
    primary.unprotect()
    drill.guest.expect_reply()


@pytest.mark.long
def test_hand_over_that_nobody_follows_up_ends_by_itself(drill):
    primary, _ = drill.protect()
    primary.qmp("speculation-hand-over")
    wait_until_waiting(primary)
    drill.guest.count()


@pytest.mark.parametrize("checked", [True, False], ids=["bound", "control"])
def test_standby_cannot_win_at_another_arbiter(drill, checked):
    other = drill.enter_context(folder_arbiter())
    identity = {"arbiter": open_arbiter(drill.arbiter).identity()} if checked else {}
    primary, standby = drill.protect(relay=True, **identity)
    drill.pair.link.close()
    wait_link(standby, "lost")
    primary.unprotect(arbiter=drill.arbiter)
    if checked:
        with pytest.raises(specvm.ArbiterError, match="not the arbiter of session"):
            standby.takeover(arbiter=other)
        assert run_state(standby) == "inmigrate"
        drill.guest.count()
    else:
        # Off the network first: two primaries would spoil the client's connection.
        standby.qmp("set_link", {"name": "lan", "up": False})
        standby.takeover(arbiter=other)
        assert (run_state(primary), run_state(standby)) == ("running", "running")
        standby.kill()


def test_session_takes_its_supervisors_arbiter_and_the_other_complains(drill, tmp_path):
    pair, primary = drill.pair, drill.guest.vm
    standby = pair.start_standby()
    drill.supervise(primary)
    ours, drill.arbiter = drill.arbiter, str(tmp_path)
    (stray,) = drill.supervise(standby)
    identity = open_arbiter(ours).identity()
    wait_for(
        lambda: (now := primary.status().replication.supervisor) and now.arbiter == identity,
        "the supervisor's report",
    )
    primary.replicate(pair.listen(), on_loss="wait", link_timeout=120, plain_text=True)
    assert standby.status().replication.arbiter == identity
    stray.wait_log("is not the arbiter of session")
    wait_for(lambda: standby.status().replication.supervisor.error, "the status to show it")


def test_confirm_restart_fences_a_primary_that_quit_but_not_one_that_left(drill):
    pair = drill.pair
    primary, standby = drill.protect(on_loss="continue", confirm_restart=True)
    primary.unprotect()
    wait_link(standby, "closed")
    assert "dismissed" in refusal(standby.qmp, "speculation-takeover")

    primary, standby = drill.protect(on_loss="continue", confirm_restart=True)
    primary.quit()
    wait_link(standby, "closed")
    standby.takeover()
    drill.follow_standby()
    again = restart(pair, primary)
    assert again.status().replication.state == "unconfirmed"
    drill.guest.count()


def test_link_with_a_key_that_is_in_no_file(guest):
    pair = guest.pair
    standby = pair.start_standby()
    for bad in ("", "5eed", KEY + "5", KEY[:-1] + "x", KEY * 5):
        assert "hexadecimal" in refusal(pair.listen, tls_key=bad)
    uri = pair.listen(tls_key=KEY.upper())
    assert "TLS" in refusal(pair.replicate, uri, tls_key=KEY[::-1])
    assert "TLS" in refusal(pair.replicate, uri)
    assert not standby.status().replication.session
    pair.replicate(uri, tls_key=KEY)
    pair.wait_protected()
    guest.fail_over()
    guest.count()
    # Nor does a VM that has run become a standby by being paused.
    guest.vm.qmp("stop")
    options = {"uri": "tcp:127.0.0.1:0", "from-paused": True}
    assert "has not run" in refusal(guest.vm.qmp, "speculation-standby", options)
    guest.vm.qmp("cont")
