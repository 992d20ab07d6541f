# SPDX-License-Identifier: GPL-2.0-or-later
"""A person's replicate, unprotect and takeover, beside supervisors and an arbiter."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import specvm
from lab.host import wait_for
from lab.hosts.cluster import frozen, wait_state
from lab.machines.devices import Args
from lab.machines.machine import Machine
from lab.network.frames import Frame, Place
from specvm.arbiter import open_arbiter
from tests.support.guests.replicated import replicated_guest, wait_link
from tests.support.observe import run_state
from tests.support.specvm_command import assert_fails, command, output
from tests.support.supervision import SUPERSEDED, assert_superseded

pytestmark = pytest.mark.fresh(guest=replicated_guest)

GOODBYE = Place(Frame.BYE)


def test_commands_protect_and_switch_over(drill, tmp_path):
    pair = drill.pair
    primary, standby = pair.primary, pair.start_standby()
    address = pair.host_of(standby).link_address
    key = ("--tls-key-file", tmp_path / "pair.key")
    uri = output("standby", standby.spare_qmp, f"tcp:{address}:0", *key).strip()
    assert "has no whole epoch" in output("status", standby.spare_qmp)
    early = command("takeover", standby.spare_qmp, "--arbiter", drill.arbiter)
    assert_fails(early, 1, "whole epoch")

    assert_fails(command("replicate", primary.spare_qmp, uri, "--plain-text"), 1, "TLS")
    terms = ("--on-loss=wait", "--link-timeout=2m", "--tls-key-file=-")
    done = command("replicate", primary.spare_qmp, uri, *terms, input=key[1].read_text())
    assert (done.returncode, done.stdout) == (0, "")
    assert all(line.startswith("Syncing: ") for line in done.stderr.splitlines())
    text = output("status", primary.spare_qmp)
    assert "replica:    protected" in text
    assert f"{standby.status().replication.session}, as primary, on-loss=wait" in text
    assert_fails(command("unprotect", standby.spare_qmp), 1, "is a standby")

    assert output("takeover", standby.spare_qmp, "--arbiter", drill.arbiter) == ""
    drill.follow_standby()
    drill.guest.count()
    wait_state(primary, "deposed")
    assert_fails(command("unprotect", primary.spare_qmp), SUPERSEDED, "new sync")
    assert_superseded(*drill.supervise(primary), primary)
    assert drill.speakers() == [primary, standby]


def test_replicate_reports_progress_and_a_failed_sync(guest):
    pair = guest.pair
    pair.start_standby()
    uri = pair.listen(relay=True)
    pair.link.to_standby.cut(1 << 20)
    seen = []

    def progress(sync):
        seen.append(sync)
        # It is called until the primary has noticed.
        if len(seen) == 1:
            pair.link.to_standby.wait_struck()
            pair.link.close()

    with pytest.raises(specvm.ReplicationError, match="first sync ended"):
        guest.vm.replicate(uri, link_timeout=120, plain_text=True, progress=progress)
    assert 0 < seen[0].remaining <= seen[0].total

    pair.start_standby()
    guest.vm.replicate(pair.listen(), link_timeout=120, plain_text=True)
    now = guest.vm.status().replication
    assert (now.state, now.role, now.link, now.sync) == ("protected", "primary", "up", None)
    assert 0 < now.counters.wire_bytes < now.counters.raw_bytes
    assert pair.standby.status().replication.synced


def test_standby_that_was_told_goodbye_does_not_take_over(drill):
    primary, standby = drill.protect()
    (supervisor,) = drill.supervise(standby)
    primary.unprotect()
    assert primary.status().replication.state == "off"
    supervisor.wait_log("link closed")
    with pytest.raises(specvm.ReplicationError, match="ended the session"):
        standby.takeover(arbiter=drill.arbiter)
    assert drill.speakers() == [primary]
    assert run_state(standby) == "inmigrate"


def test_unprotect_claims_first_so_a_lost_goodbye_does_no_harm(drill):
    primary, standby = drill.protect(relay=True)
    drill.pair.link.to_standby.cut(GOODBYE)
    primary.unprotect(arbiter=drill.arbiter)
    drill.pair.link.close()
    drill.guest.count()
    drill.supervise(standby)
    assert drill.expect_one_survivor(primary, standby) is primary


def test_unprotect_without_a_claim_holds_output_if_its_goodbye_is_lost(drill):
    primary, standby = drill.protect(relay=True)
    drill.pair.link.to_standby.cut(GOODBYE)
    with pytest.raises(specvm.ReplicationError, match="did not confirm"):
        primary.unprotect()
    drill.pair.link.close()
    drill.assert_both_wait(primary, standby)
    drill.supervise(standby)
    drill.guest.expect_reply()
    drill.supervise(primary)
    assert drill.expect_one_survivor(primary, standby) is standby


def test_supervisor_finishes_an_unprotect_that_died_after_its_claim(drill):
    primary, _ = drill.protect()
    open_arbiter(drill.arbiter).claim(primary.status().replication.session, "primary")
    drill.supervise(primary)
    wait_state(primary, "off")
    drill.guest.count()


def test_arbiter_cannot_vouch_for_a_primary_that_does_not_wait(drill):
    _, standby = drill.protect(relay=True, on_loss="continue")
    drill.pair.link.close()
    wait_link(standby, "lost")
    with pytest.raises(specvm.ReplicationError, match="on-loss=continue"):
        standby.takeover(arbiter=drill.arbiter)
    assert run_state(standby) == "inmigrate"


def partition(pair):
    pair.link.cut()


def lose_acknowledgements(pair):
    pair.link.to_primary.cut()
    wait_state(pair.primary, "off")


def stall_standby(pair):
    with frozen(pair.standby):
        wait_state(pair.primary, "off")


def unprotect(pair):
    pair.primary.unprotect()


@pytest.mark.parametrize("fault", [partition, lose_acknowledgements, stall_standby, unprotect])
def test_takeover_from_a_primary_that_may_run_alone_takes_force(guest, fault):
    standby = guest.pair.protect(relay=True, timeout_ms=2000)
    fault(guest.pair)
    wait_for(lambda: standby.status().replication.link != "up", "the link to end")
    assert_fails(command("takeover", standby.spare_qmp), 1, "may be running", "--force")
    assert run_state(standby) == "inmigrate"


@pytest.fixture
def idle_pair(launch_cluster):
    return launch_cluster(Machine(devices=[Args(["-S"])]), booted=False)


def test_takeover_in_the_first_moment_of_a_partition_is_refused(idle_pair):
    standby = idle_pair.protect(relay=True, timeout_ms=2000)
    idle_pair.link.cut()
    with pytest.raises(specvm.ReplicationError, match=r"may be running.*--force"):
        standby.takeover()
    wait_state(idle_pair.primary, "off")
    assert run_state(standby) == "inmigrate"


def test_takeover_that_the_primary_does_not_answer_changes_nothing(idle_pair):
    primary, standby = idle_pair.primary, idle_pair.protect()
    with frozen(primary):
        assert_fails(command("takeover", standby.spare_qmp), 1, "may be running", "--force")
    epochs = primary.status().replication.counters.epochs
    primary.qmp("cont")
    wait_for(lambda: primary.status().replication.counters.epochs > epochs + 1, "more epochs")
    # The request that came late binds it no longer.
    standby.kill()
    wait_state(primary, "off")


def test_primary_that_consented_waits_although_it_misses_the_takeover(idle_pair):
    primary, standby = idle_pair.primary, idle_pair.protect(relay=True)
    idle_pair.link.to_primary.cut(Place(Frame.TAKEOVER))
    standby.takeover()
    assert run_state(standby) == "running"
    idle_pair.link.close()
    wait_state(primary, "lost")


def test_takeover_deposes_a_primary_that_answers(idle_pair):
    standby = idle_pair.protect()
    standby.takeover()
    assert run_state(standby) == "running"
    wait_state(idle_pair.primary, "deposed")


@pytest.mark.parametrize("end", ["kill", "quit", "force"])
def test_takeover_from_a_primary_that_has_ended_needs_no_force(idle_pair, end):
    pair = idle_pair
    standby = pair.protect()
    if end == "force":
        pair.primary.unprotect()
    if end == "quit":
        pair.primary.qmp("quit")
    else:
        pair.primary.kill()
    wait_for(lambda: standby.status().replication.link != "up", "the link to end")
    standby.takeover(force=end == "force")
    assert run_state(standby) == "running"


def test_neither_side_goes_on_past_its_arbiter_unless_forced(drill):
    identity = open_arbiter(drill.arbiter).identity()
    primary, standby = drill.protect(relay=True, arbiter=identity)
    drill.pair.link.close()
    wait_state(primary, "lost")
    for go_on in (primary.unprotect, standby.takeover):
        with pytest.raises(specvm.ReplicationError, match=r"--arbiter.*--force"):
            go_on()
    drill.assert_both_wait(primary, standby)
    primary.unprotect(force=True)
    drill.guest.expect_reply()


def test_of_two_people_one_wins_and_none_without_the_arbiter(drill, tmp_path):
    primary, standby = drill.protect(relay=True)
    drill.pair.link.close()
    calls = {primary: primary.unprotect, standby: standby.takeover}
    for call in calls.values():
        with pytest.raises(specvm.ArbiterError, match="No such file"):
            call(arbiter=str(tmp_path / "not mounted"))
    drill.assert_both_wait(primary, standby)

    with ThreadPoolExecutor() as pool:
        tries = {vm: pool.submit(call, arbiter=drill.arbiter) for vm, call in calls.items()}
    (loser,) = (vm for vm, attempt in tries.items() if attempt.exception())
    assert isinstance(tries[loser].exception(), specvm.SupersededError)
    drill.guest.expect_reply()
    drill.supervise(loser)
    assert drill.expect_one_survivor(primary, standby) is not loser


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["supervise", "./qmp"], "--arbiter"),
        (["replicate", "./qmp", "tcp:b:1", "--link-timeout", "5ms"], "100 ms"),
        (["supervise"], "--all"),
        (["supervise", "--all", "--arbiter", "/claims"], "its own arbiter"),
        (["replicate", "./qmp", "tcp:b:1", "--on-loss", "stop"], "wait"),
        (["replicate", "./qmp", "tcp:b:1", "--on-loss", "continue", "--arbiter", "/c"], "wait"),
        (["unprotect", "./qmp", "--arbiter", "/claims", "--peer", "./other"], "not both"),
    ],
)
def test_wrong_usage(arguments, word):
    assert_fails(command(*arguments), 2, word, "--help")
