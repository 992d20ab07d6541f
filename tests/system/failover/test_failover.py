# SPDX-License-Identifier: GPL-2.0-or-later
"""Automatic failover: who goes on after each failure, and that it is never both."""

import pytest

from lab.hosts.cluster import frozen, wait_state
from lab.hosts.etcd import arbiter_name, etcd
from specvm.arbiter import open_arbiter
from tests.support.guests.replicated import replicated_guest
from tests.support.observe import run_state
from tests.support.supervision import SHORT_TIMEOUT_MS, assert_superseded, restart

pytestmark = pytest.mark.fresh(guest=replicated_guest)


@pytest.fixture
def etcd_member(drill, tmp_path):
    with etcd(tmp_path / "etcd", host=drill.pair.network.switch) as (member,):
        drill.arbiter = arbiter_name([member])
        yield member


@pytest.mark.parametrize("arbiter", ["folder", "etcd"])
@pytest.mark.thorough_cases("etcd")
def test_client_counts_on_when_the_primary_dies(drill, request, arbiter):
    if arbiter == "etcd":
        request.getfixturevalue("etcd_member")
    guest = drill.guest
    primary, standby = drill.protect()
    first, second = drill.supervise(primary, standby)
    guest.write_note(arbiter)
    guest.request()
    primary.kill()
    guest.expect_reply()
    assert first.wait_exit() == 0
    drill.follow_standby()
    guest.assert_note(arbiter)

    # The same supervisor serves the next session, in the other role.
    _, standby = drill.protect()
    standby.kill()
    guest.count(3)
    second.wait_log("goes on alone")
    guest.assert_healthy()
    assert drill.speakers() == [primary, guest.vm]


def test_frozen_primary_is_replaced_and_stopped_when_it_wakes(drill):
    primary, standby = drill.protect(timeout_ms=SHORT_TIMEOUT_MS)
    first, _ = drill.supervise(primary, standby)
    with frozen(primary):
        drill.guest.count()
        drill.follow_standby()
        drill.wait_ticks(standby)
    assert_superseded(first, primary)
    drill.guest.count()
    assert drill.speakers() == [primary, standby]


@pytest.mark.parametrize("ways", ["to_standby", "to_primary", "to_standby to_primary"])
@pytest.mark.thorough_cases("to_standby", "to_primary")
def test_one_side_goes_on_when_only_the_link_is_cut(drill, ways):
    primary, standby = drill.protect(relay=True, timeout_ms=SHORT_TIMEOUT_MS)
    drill.supervise(primary, standby)
    for way in ways.split():
        getattr(drill.pair.link, way).cut()
    drill.guest.request()
    drill.expect_one_survivor(primary, standby)
    drill.guest.expect_reply()


@pytest.mark.thorough
def test_primary_that_does_not_wait_is_never_replaced_but_by_a_person(drill):
    """That person then has two primaries, which is the control for `speakers`."""
    primary, standby = drill.protect(relay=True, on_loss="continue")
    (supervisor,) = drill.supervise(standby)
    drill.pair.link.close()
    supervisor.wait_log("link lost")
    assert "no automatic failover" in supervisor.log()
    drill.guest.count(3)
    drill.wait_ticks(primary)
    assert run_state(standby) == "inmigrate"
    assert drill.winner(standby) is None

    standby.takeover(force=True)
    drill.wait_ticks(standby)
    drill.wait_ticks(primary)
    with pytest.raises(AssertionError, match="two sides"):
        drill.speakers()
    standby.kill()
    # The switch may have learnt the standby's place.
    primary.qmp("announce-self", {"initial": 50, "max": 550, "rounds": 5, "step": 100})
    drill.guest.count()


@pytest.mark.parametrize("first_back", ["primary", "standby"])
@pytest.mark.thorough_cases("standby")
def test_nobody_goes_on_while_the_supervisors_are_dead(drill, first_back):
    primary, standby = drill.protect(relay=True)
    for supervisor in drill.supervise(primary, standby):
        supervisor.close()
    drill.pair.link.close()
    drill.assert_both_wait(primary, standby)

    winner, loser = (primary, standby) if first_back == "primary" else (standby, primary)
    drill.supervise(winner)
    drill.guest.expect_reply()
    drill.wait_ticks(winner)
    assert loser.status().replication.state == ("lost" if loser is primary else "standby")
    drill.supervise(loser)
    assert drill.expect_one_survivor(primary, standby) is winner


@pytest.mark.thorough
def test_supervisor_that_died_after_its_claim_is_followed_by_the_next(drill):
    primary, standby = drill.protect(relay=True)
    drill.pair.link.close()
    drill.assert_both_wait(primary, standby)
    session = standby.status().replication.session
    assert open_arbiter(drill.arbiter).claim(session, "standby") == "standby"

    (supervisor,) = drill.supervise(primary)
    assert_superseded(supervisor, primary)
    assert drill.guest.client.is_silent(0)
    drill.supervise(standby)
    drill.guest.expect_reply()
    assert drill.expect_one_survivor(primary, standby) is standby


def test_nobody_goes_on_while_the_arbiter_is_silent(drill, etcd_member):
    primary, standby = drill.protect(relay=True)
    supervisors = drill.supervise(primary, standby)
    etcd_member.freeze()
    drill.guest.count(3)
    drill.pair.link.close()
    for supervisor in supervisors:
        supervisor.wait_log("no answer within")
    drill.assert_both_wait(primary, standby)
    # Claims that both sides have given up on now arrive after all.
    etcd_member.thaw()
    drill.expect_one_survivor(primary, standby)
    drill.guest.expect_reply()


def test_primary_whose_host_is_cut_off_stays_silent(drill, etcd_member):
    primary, standby = drill.protect(relay=True)
    first, _ = drill.supervise(primary, standby)
    host = drill.pair.host_of(primary)
    host.ip("link set dev uplink down")
    drill.pair.link.close()
    wait_state(primary, "lost")
    wait_state(standby, "off")
    drill.guest.count()
    drill.wait_ticks(standby)
    first.wait_log("Neither side can go on")
    assert primary.status().replication.state == "lost"
    host.ip("link set dev uplink up")
    assert drill.expect_one_survivor(primary, standby) is standby


def test_standby_without_a_whole_epoch_does_not_claim(drill):
    pair = drill.pair
    standby = pair.start_standby()
    uri = pair.listen(relay=True)
    (supervisor,) = drill.supervise(standby)
    pair.link.to_standby.cut(1 << 20)
    pair.replicate(uri, on_loss="wait")
    pair.link.to_standby.wait_struck()
    supervisor.wait_log("link up, not synced")
    session = standby.status().replication.session
    pair.link.close()
    wait_state(pair.primary, "off")
    drill.guest.count(3)
    assert supervisor.process.poll() is None
    assert open_arbiter(drill.arbiter).winner(session) is None


@pytest.mark.thorough
def test_power_off_is_no_failure(drill):
    primary, standby = drill.protect()
    first, second = drill.supervise(primary, standby)
    primary.agent.start("sh", "poweroff -f")
    assert first.wait_exit() == 0
    second.wait_log("link closed")

    again = restart(drill.pair, primary)
    assert again.status().replication.state == "off"
    again.wait_booted()
    assert run_state(standby) == "inmigrate"
    assert drill.winner(standby) is None


@pytest.mark.thorough
def test_primary_that_quit_unheard_asks_before_it_runs_again(drill):
    primary, standby = drill.protect(relay=True, timeout_ms=SHORT_TIMEOUT_MS)
    drill.supervise(standby)
    drill.pair.link.cut()
    primary.quit()
    drill.guest.count()
    drill.follow_standby()

    again = restart(drill.pair, primary)
    assert again.status().replication.state == "unconfirmed"
    (supervisor,) = drill.supervise(again)
    assert_superseded(supervisor, again)
    assert again.console() == ""
