# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain that should be protected, and is not: its reason, its age, and what ends it."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import specvm
from lab.host import LabError, wait_for
from lab.hosts.fleet import fleet
from tests.support.alerts import RULES, exported_series, named_series
from tests.support.guests.protected import NAME, PATIENT
from tests.support.specvm_command import assert_fails, parse_metrics

pytestmark = pytest.mark.root


@pytest.fixture
def sites():
    with fleet() as sites:
        sites.supervisors = [host.start_supervisor() for host in sites.hosts]
        sites.start_blank(NAME)
        yield sites
        print(*(host.logs() for host in sites.hosts))


def coverage(host):
    return specvm.coverage(host.uri).get(NAME)


def wait_reason(host, reason):
    def has_it():
        return (now := coverage(host)).reason == reason and now.age is not None and now

    return wait_for(has_it, f"{reason} at {host.name}")


def assert_exposed_since(host, reason, earliest, latest):
    before, now = time.time(), wait_reason(host, reason)
    assert now.state == "exposed"
    assert before - latest <= now.age <= time.time() - earliest


def test_exposure_is_shown_everywhere_and_outlasts_restarts_until_unprotect(sites):
    here, there = sites.hosts
    assert coverage(here) is None
    sites.protect(NAME, *PATIENT)
    assert (sites.states(here), sites.states(there)) == ({NAME: "protected"}, {NAME: "standby"})
    with specvm.connect(NAME, uri=here.uri) as vm:
        assert (vm.status().protection.state, vm.status().protection.age) == ("protected", None)
        vm.keep()
        vm.keep_every(3600)
    scrape = here.specvm("metrics")
    assert parse_metrics(scrape, NAME)["exposed"] == 0
    missing = set(named_series(RULES.read_text() + " specvm_none")) - set(exported_series(scrape))
    # test_protect_operations.py finds the lag of a far standby.
    assert missing == {("specvm_none",), ("specvm_lag_seconds",)}

    earliest = time.time()
    there.kill_qemu(NAME)
    wait_reason(here, "standby-lost")
    wait_for(lambda: "since=" in here.virsh("dumpxml", NAME), "the supervisor's note")
    latest = time.time()
    assert re.search(r"protection: exposed for .*lost its standby", here.specvm("status", NAME))
    shown = json.loads(here.specvm("status", NAME, "--json"))["protection"]
    assert (shown["state"], shown["reason"], shown["age-ms"] > 0) == (
        "exposed",
        "standby-lost",
        True,
    )
    assert re.search(r"EXPOSED .*\n\n.*\n.* (m?s|min) +standby-lost", here.specvm("top", "-n1"))
    values = parse_metrics(here.specvm("metrics"), NAME)
    assert values["exposed"] == values["exposed_reason:standby-lost"] == 1
    assert (values["exposed_seconds"] > 0, values["failovers_total"]) == (True, 0)
    doctor = here.attempt("specvm", "doctor")
    assert doctor.returncode == 1
    assert f"error    protection:   {NAME} is exposed for" in doctor.stdout

    here.close()
    here.boot()
    assert_exposed_since(here, "shut-off", earliest, latest)
    assert "shut off on this host" in here.specvm("status", NAME)
    assert parse_metrics(here.specvm("metrics"), NAME)["exposed_reason:shut-off"] == 1
    here.start_supervisor()
    here.virsh("start", NAME)
    assert_exposed_since(here, "restarted", earliest, latest)

    here.specvm("unprotect", NAME, "--keep-standby")
    assert sites.states(here) == sites.states(there) == {NAME: "unprotected"}
    assert parse_metrics(here.specvm("metrics"), NAME)["exposed"] == 0
    assert parse_metrics(there.specvm("metrics"), NAME) == {}


@pytest.mark.thorough
def test_failovers_and_switchovers_are_counted_apart_and_follow_the_vm(sites):
    first, second = sites.hosts

    def counts():
        return [(now.failovers, now.switchovers) for now in map(coverage, sites.hosts)]

    sites.protect(NAME, *PATIENT)
    first.specvm("switchover", NAME)
    assert counts() == [(0, 1), (0, 1)]

    # One that is refused leaves nothing that would pass the next failover off as planned.
    with specvm.connect(NAME, uri=second.uri) as vm, vm.speculate():
        assert_fails(first.attempt("specvm", "switchover", NAME), 1, "speculation")
    second.kill_qemu(NAME)
    assert wait_reason(first, "takeover").failovers == 1
    wait_for(lambda: "failovers=" in first.virsh("dumpxml", NAME), "the supervisor's note")
    first.close()
    first.boot()
    first.start_supervisor()
    first.virsh("start", NAME)
    first.specvm("protect", NAME)
    assert counts() == [(1, 1), (1, 1)]
    assert "takeovers:  1 by failover, 1 by switchover" in second.specvm("status", NAME)

    first.specvm("switchover", NAME, "--no-protect")
    assert sites.states(first) == sites.states(second) == {NAME: "unprotected"}
    second.specvm("protect", NAME)
    assert counts() == [(1, 2), (1, 2)]
    second.specvm("unprotect", NAME)
    assert "ledger" not in second.virsh("dumpxml", NAME)


@pytest.mark.thorough
def test_disable_ends_the_exposure_and_the_renewal(sites):
    here, there = sites.hosts
    sites.protect(NAME, *PATIENT, "--renew")
    there.close()
    wait_reason(here, "standby-lost")
    here.specvm("disable", NAME)
    assert coverage(here) is None
    here.virsh("destroy", NAME)
    here.virsh("start", NAME)
    assert "urn:specvm" not in here.virsh("dumpxml", NAME)
    assert "protection:" not in here.attempt("specvm", "doctor").stdout


@pytest.mark.long
def test_renewal_that_keeps_failing_says_why_until_it_works(sites):
    here, there = sites.hosts
    sites.protect(NAME, *PATIENT, "--renew")
    there.close()
    wait_for(lambda: "cannot connect" in (coverage(here).error or ""), "the supervisor's error")
    assert "and fails:" in here.specvm("status", NAME)
    assert parse_metrics(here.specvm("metrics"), NAME)["renewal_failing"] == 1
    there.boot()
    there.start_supervisor()
    wait_for(lambda: coverage(here).state == "protected", "the renewal")
    wait_for(lambda: "error=" not in here.virsh("dumpxml", NAME), "the note to go")


@pytest.mark.long
def test_one_exposure_lasts_from_a_crash_through_a_sync_that_fails(sites):
    old, new = sites.hosts
    sites.protect(NAME, *PATIENT, "--arbiter", "")
    earliest = time.time()
    old.kill_qemu(NAME)
    wait_reason(new, "primary-lost")
    wait_for(lambda: "since=" in new.virsh("dumpxml", NAME), "the supervisor's note")
    latest = time.time()
    left = new.attempt("specvm", "evacuate", "--shutdown")
    assert (left.returncode, "this standby has the guest" in left.stdout) == (1, True)
    new.specvm("takeover", NAME)
    assert wait_reason(new, "takeover").failovers == 1

    # No sync ends while a speculation stays open.
    with specvm.connect(NAME, uri=new.uri) as vm, vm.speculate(), ThreadPoolExecutor() as pool:
        protecting = pool.submit(new.specvm, "protect", NAME)
        assert_exposed_since(new, "syncing", earliest, latest)
        wait_for(lambda: vm.status().replication.link == "up", "the link")
        old.signal_qemu(NAME, "KILL")
        with pytest.raises(LabError):
            protecting.result()
    assert_exposed_since(new, "sync-failed", earliest, latest)
    new.specvm("protect", NAME)
    assert (coverage(new).age, coverage(new).failovers) == (None, 1)


@pytest.mark.long
def test_exposure_needs_no_supervisor_and_ends_while_shut_off(sites):
    here, there = sites.hosts
    sites.protect(NAME, *PATIENT, "--arbiter", "", "--on-loss", "wait")
    here.run("sh", "-c", f"kill {sites.supervisors[0]}")
    there.kill_qemu(NAME)
    assert "the guest waits" in str(wait_reason(here, "waiting"))
    wait_reason(there, "shut-off")

    assert "only this host knows" in there.specvm("unprotect", NAME)
    assert (sites.states(here), sites.states(there)) == ({NAME: "waiting"}, {NAME: "unprotected"})
    assert_fails(there.attempt("specvm", "status", NAME), 1, "not running")
