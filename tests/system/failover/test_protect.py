# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm protect` and its verbs, between two real libvirt hosts."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from lab.guests.qemu_ga import START_QEMU_GA
from lab.host import PATIENCE, wait_for
from lab.hosts.libvirt_host import IMAGES, SOCKETS
from specvm import ReplicationError
from specvm.protection.link import Address, parse_address
from specvm.protection.lock import hold_lock
from tests.support.guests.protected import (
    NAME,
    PATIENT,
    console,
    inventory,
    kill,
    replication,
    two_sites,
    wait_replication,
)
from tests.support.specvm_command import assert_fails
from tests.support.supervision import SUPERSEDED

pytestmark = pytest.mark.root
long = pytest.mark.long


@pytest.fixture(scope="module")
def _kept():
    with ExitStack() as stack:
        yield {"stack": stack}


@pytest.fixture
def sites(request, _kept):
    """The domain runs unprotected, and each host has the supervisor's service."""
    if "sites" in _kept:
        _kept["sites"].be_alone()
    else:
        sites = _kept["stack"].enter_context(two_sites())
        for host in sites.hosts:
            host.start_supervisor()
        sites.enable()
        sites.boot()
        _kept["sites"] = sites
    failures = request.session.testsfailed
    yield _kept["sites"]
    if request.session.testsfailed > failures:
        print(*(host.logs() for host in _kept.pop("sites").hosts))
        _kept["stack"].close()


def specvm(guest, verb, *words):
    return guest.host.attempt("specvm", verb, NAME, *words)


def assert_stays_paused(guest):
    """`virsh start` succeeds, but the guest has not run, and `virsh resume` says why."""
    guest.virsh("start")
    refused = guest.host.attempt("virsh", "resume", NAME)
    assert refused.returncode
    assert "another host may run the VM" in refused.stderr
    assert (guest.state(), replication(guest).state) == ("paused", "unconfirmed")
    assert console(guest) == ""


def wait_ended(guest):
    """Its supervisor ends a side that has lost, and that has said nothing."""
    guest.wait_state("shut off")
    assert console(guest) == ""


@pytest.mark.thorough
def test_with_renew_the_supervisors_protect_again_until_unprotect(sites):
    first, second = sites.here, sites.there
    session = sites.protect(automatic=True)["session"]
    assert sites.protect("--renew", automatic=True)["session"] == session
    with second.connect() as vm, hold_lock(vm._monitor.domain, NAME):
        kill(first)
        sites.follow()
        assert_fails(specvm(second, "protect"), 1, "is protecting it now")
        sites.write_note("alone")
    wait_replication(second, state="protected")
    assert replication(second).session != session

    second.host.specvm("switchover", NAME, "--no-protect")
    sites.follow()
    assert sites.note() == "alone"
    assert "renew" not in first.xml()
    sites.protect("--renew", automatic=True)
    first.host.specvm("unprotect", NAME, "--keep-standby")
    assert "renew" not in first.xml()


@pytest.mark.quick
def test_try_protect_crash_fail_over_and_protect_again(sites):
    first, second = sites.here, sites.there
    first.agent.run(START_QEMU_GA)
    first.wait_qemu_ga()
    sites.write_note("before")
    failing = ("--", "sh", "-c", "echo spoilt | dd of=/dev/vda conv=fsync; false")
    assert specvm(first, "try", *failing).returncode
    first.virsh("autostart")

    protection = sites.protect(automatic=True)
    assert (protection["peer"], protection["on-loss"]) == (second.host.peer_uri, "wait")
    assert second.state() == "paused"
    assert "supervisor: ready" in second.host.specvm("status", NAME)
    assert sites.protect(automatic=True)["session"] == protection["session"]
    assert sites.note() == "before"
    sites.write_note("protected")
    sites.count()

    first.host.close()
    sites.follow()
    assert sites.note() == "protected"
    assert NAME in second.host.virsh("list", "--autostart", "--name")

    # Autostart brings the old primary back before its supervisor.
    first.host.boot()
    first.wait_state("paused")
    assert replication(first).state == "unconfirmed"
    assert_fails(specvm(first, "unprotect"), SUPERSEDED, "new sync")
    first.host.start_supervisor()
    wait_ended(first)

    # It knows the way back, the arbiter, and the old primary's images.
    sites.write_note("alone")
    again = json.loads(second.host.specvm("protect", NAME, "--json"))
    assert (again["arbiter"], again["created"]) == (sites.arbiter, [])
    kill(second)
    sites.follow()
    assert sites.note() == "alone"


@pytest.mark.parametrize("automatic", [True, pytest.param(False, marks=long)])
@pytest.mark.thorough
def test_switchover_is_a_drill_that_ends_where_it_began(sites, automatic):
    home, before = sites.here, inventory(sites.there.host)
    sites.protect(automatic=automatic)
    for note in ("out", "back"):
        sites.write_note(note)
        done = json.loads(home.host.specvm("switchover", NAME, "--json"))
        assert done["pause"] > 0
        sites.follow()
        assert sites.note() == note
        assert (replication(sites.here).state, sites.there.state()) == ("protected", "paused")

    assert home.host.specvm("unprotect", NAME) == ""
    assert inventory(sites.there.host) == before
    assert "protection" not in home.virsh("dumpxml") + home.virsh("dumpxml", "--inactive")
    sites.count()


@pytest.mark.thorough
def test_virsh_cannot_make_two_primaries_without_an_arbiter(sites):
    old, standby = sites.here, sites.there
    sites.protect()
    refused = standby.host.attempt("virsh", "resume", NAME)
    assert refused.returncode
    assert "is a standby" in refused.stderr
    assert_fails(specvm(old, "takeover"), 1, "only a standby")

    standby.virsh("destroy")
    wait_replication(old, state="off")
    assert_stays_paused(standby)
    assert_fails(specvm(standby, "unprotect"), 1, "was the standby", "--force")

    sites.protect()
    sites.write_note("last")
    old.virsh("destroy")
    assert standby.state() == "paused"
    standby.host.specvm("takeover", NAME)
    sites.follow()
    assert sites.note() == "last"
    old.virsh("start")
    wait_ended(old)

    # QEMU keeps it from running, and needs neither a supervisor nor <metadata> for that.
    old.virsh("metadata", "--uri", "urn:specvm:protection:1", "--remove", "--config")
    assert_stays_paused(old)
    old.virsh("destroy")
    # The control: it is the file beside the journal that does it.
    old.host.run("find", IMAGES, "-name", "*.replica", "-delete")
    old.virsh("start", "--paused")
    assert replication(old).state == "off"


def test_what_virsh_does_to_a_protected_domain(sites):
    primary, standby = sites.here, sites.there
    sites.protect("--on-loss", "wait")
    for host in sites.hosts:
        host.run("qemu-img", "create", "-q", "-f", "raw", "/var/lib/libvirt/extra", "1M")
    refused = [
        ("save", NAME, "/var/lib/libvirt/saved"),
        ("managedsave", NAME),
        ("snapshot-create-as", NAME, "internal"),
        ("attach-disk", NAME, "/var/lib/libvirt/extra", "vdb"),
        ("detach-disk", NAME, "vda"),
    ]
    for words in refused:
        done = primary.host.attempt("virsh", *words)
        assert done.returncode, words
        assert "replication" in done.stderr, words
    assert primary.host.attempt(
        "virsh", "migrate", "--live", NAME, standby.host.peer_uri
    ).returncode
    snapshot = ("snapshot-create-as", NAME, "external", "--disk-only")
    on_the_primary = [snapshot, ("blockresize", NAME, "vda", "128M"), ("reset", NAME)]
    for words in [*refused, *on_the_primary, ("shutdown", NAME)]:
        assert standby.host.attempt("virsh", *words).returncode, words
    assert_fails(specvm(primary, "disable"), 1, "unprotect")
    assert (primary.state(), standby.state()) == ("running", "paused")

    primary.virsh("suspend")
    primary.virsh("resume")
    sites.count()
    assert replication(primary).state == "protected"
    standby.host.specvm("takeover", NAME)
    sites.follow()
    assert primary.state() == "shut off"

    # Nothing of its time as a standby is left to get in the way.
    assert "-incoming" not in standby.virsh("dumpxml")
    standby.virsh("snapshot-create-as", "after")
    standby.virsh("snapshot-delete", "after")
    sites.count()


def test_failover_works_after_both_libvirtds_have_restarted(sites):
    sites.protect(automatic=True)
    for host in sites.hosts:
        host.stop_libvirtd("KILL")
    sites.count()
    sites.here.host.start_libvirtd()
    wait_replication(sites.here, state="protected")
    kill(sites.here)
    sites.there.host.start_libvirtd()
    sites.follow()


@pytest.mark.thorough
def test_power_off_dismisses_the_standby_and_the_next_start_asks_nobody(sites):
    sites.protect(automatic=True)
    sites.write_note("kept")
    sites.here.virsh("shutdown")
    sites.here.wait_state("shut off")
    wait_ended(sites.there)
    sites.here.virsh("start")
    assert (sites.here.state(), replication(sites.here).role) == ("running", None)
    # The standby takes part in the boot.
    sites.here.host.specvm("protect", NAME)
    sites.greet()
    kill(sites.here)
    sites.follow()
    assert sites.note() == "kept"


@long
@pytest.mark.parametrize("verb", ["reboot", "reset"])
def test_reboot_keeps_the_protection(sites, verb):
    session = sites.protect(automatic=True)["session"]
    with sites.here.connect() as vm:
        sites.here.virsh(verb)
        wait_for(lambda: (event := vm.next_event(1)) and event.name == "RESET", "the reset")
    sites.greet()
    now = replication(sites.here)
    assert (now.state, now.session) == ("protected", session)
    kill(sites.here)
    sites.follow()


@long
@pytest.mark.parametrize("automatic", [True, False])
def test_destroyed_primary_starts_again_and_its_standby_ends(sites, automatic):
    sites.protect(automatic=automatic)
    sites.write_note("flushed")
    sites.here.virsh("destroy")
    sites.boot()
    wait_ended(sites.there)
    assert sites.note() == "flushed"


@long
def test_after_a_crash_without_an_arbiter_a_person_chooses(sites):
    sites.protect()
    kill(sites.here)
    assert_stays_paused(sites.here)
    wait_for(lambda: "still has the guest" in specvm(sites.here, "status").stdout, "the reason")
    sites.here.host.specvm("unprotect", NAME)
    assert NAME not in sites.there.host.virsh("list", "--all", "--name")
    sites.greet()


@long
def test_after_both_have_crashed_the_primary_asks_the_standbys_disks(sites):
    sites.protect("--on-loss", "wait")
    sites.write_note("flushed")
    for guest in (sites.there, sites.here):
        kill(guest)
    sites.there.host.stop_libvirtd()
    assert_stays_paused(sites.here)
    assert_fails(specvm(sites.here, "unprotect"), 1, "cannot connect", "--force")
    sites.there.host.start_libvirtd()
    sites.greet()
    assert sites.note() == "flushed"


@long
def test_standby_is_forced_to_boot_when_the_primary_is_gone_for_good(sites):
    sites.protect(automatic=True)
    sites.write_note("flushed")
    # Without its arbiter, the primary cannot go on between the two deaths.
    sites.here.host.stop_libvirtd()
    sites.there.virsh("destroy")
    sites.here.host.close()
    assert_stays_paused(sites.there)
    sites.here, sites.there = sites.there, sites.here
    sites.here.host.specvm("unprotect", NAME, "--force")
    sites.greet()
    assert sites.note() == "flushed"
    sites.there.host.boot()
    sites.there.host.start_supervisor()
    sites.there.virsh("start")
    wait_ended(sites.there)


@long
def test_takeover_is_refused_if_the_primarys_host_answers_but_its_link_does_not(sites):
    port = sites.protect()["link"].rpartition(":")[2]
    cut = ("ipproto", "tcp", "sport", port, "blackhole")
    sites.there.host.run("ip", "rule", "add", *cut)
    assert_fails(specvm(sites.there, "takeover"), 1, "may be running", "--force")
    sites.there.host.run("ip", "rule", "del", *cut)
    sites.count()
    sites.there.host.specvm("takeover", NAME)
    sites.follow()


@long
def test_takeover_is_refused_once_the_primary_has_gone_on_alone(sites):
    port = sites.protect("--link-timeout", "4s")["link"].rpartition(":")[2]
    sites.there.host.signal_qemu(NAME, "STOP")
    wait_replication(sites.here, state="off")
    sites.there.host.signal_qemu(NAME, "CONT")
    wait_replication(sites.there, link="lost")
    assert_fails(specvm(sites.there, "takeover"), 1, "gone on alone")
    # Neither a host that answers in the wrong way nor a silent one is known to be dead.
    record = ("metadata", "--uri", "urn:specvm:protection:1")
    saved, uri = sites.there.virsh(*record), sites.here.host.peer_uri
    sites.there.virsh(*record, "--key", "p", "--set", saved.replace(uri, f"{uri}-typo"))
    assert_fails(specvm(sites.there, "takeover"), 1, "may be running", "--force")
    sites.there.virsh(*record, "--key", "p", "--set", saved)
    assert sites.protect()["link"].endswith(f":{port}")

    sites.here.host.close()
    assert_fails(specvm(sites.there, "takeover"), 1, "may be running", "--force")
    assert "did not answer" in sites.there.host.specvm("takeover", NAME, "--force")
    sites.follow()
    sites.there.host.boot()
    sites.there.host.start_supervisor()


@long
def test_clone_of_a_protected_domain_owns_none_of_its_files(sites):
    sites.protect()
    host, uuid = sites.there.host, sites.there.virsh("domuuid")
    xml = sites.there.virsh("dumpxml", "--inactive").replace(f"<uuid>{uuid}</uuid>", "")
    host.virsh("define", "/dev/stdin", input=xml.replace("<name>web 1", "<name>web 2"))
    clone = NAME.replace("1", "2")
    assert "own-file" in host.virsh("dumpxml", clone)
    assert_fails(host.attempt("specvm", "supervise", clone), 1, "not protected")
    host.virsh("undefine", clone)


@pytest.mark.thorough
def test_failed_protect_leaves_nothing_behind(sites):
    here, there = sites.here.host, sites.there.host
    before = [inventory(host) for host in sites.hosts]

    def assert_refused(options, *words):
        assert_fails(sites.try_protect(*options), 1, *words)

    assert_fails(here.attempt("specvm", "protect", "web2", "--to", there.peer_uri), 1, "no such")
    assert_fails(specvm(sites.here, "protect"), 1, "--to")
    assert_refused(["--to", f"qemu+tcp://{there.server.link_address}:1/system"], "cannot connect")
    assert_refused(["--to", here.peer_uri], "is running")
    assert_refused(["--pool", "no, 'pool'"], "no, 'pool'", "--pool")
    assert_refused(["--arbiter", "/var/lib/not mounted/claims"], "No such file")
    # The last step but one: the standby is defined by then.
    assert_refused(["--address", "127.0.0.1"], "Connection refused", "--address")
    for host in sites.hosts:
        host.path("/var/lib/claims").mkdir(exist_ok=True)
    assert_refused(["--arbiter", "/var/lib/claims"], "another arbiter")
    there.run("mv", SOCKETS, "/run/away")
    assert_refused([], "cannot start the standby", SOCKETS)
    there.run("mv", "/run/away", SOCKETS)

    assert [inventory(host) for host in sites.hosts] == before
    assert replication(sites.here).state == "off"
    sites.count()


@long
def test_other_domains_and_files_on_the_peer_are_left_alone(sites):
    there = sites.there.host
    namesake = sites.here.virsh("dumpxml", "--inactive")
    uuid = sites.here.virsh("domuuid")
    for xml, word in (
        (namesake.replace(f"<uuid>{uuid}</uuid>", ""), "another"),
        (namesake, "newer"),
    ):
        there.virsh("define", "/dev/stdin", input=xml)
        before = inventory(there)
        assert_fails(sites.try_protect(), 1, word)
        assert inventory(there) == before
        sites.there.virsh("undefine")

    theirs = there.path(sites.here.virsh("domblklist").split(maxsplit=1)[1])
    theirs.write_text("somebody's")
    assert str(theirs.with_suffix(".2.qcow2").name) in sites.protect()["created"][0]
    sites.here.host.specvm("unprotect", NAME)
    assert [each.read_text() for each in there.path(IMAGES).iterdir()] == ["somebody's"]


@long
@pytest.mark.parametrize("signal", ["INT", "TERM"])
def test_interrupted_sync_is_undone(sites, signal):
    here, there = sites.here.host, sites.there.host
    before = [inventory(host) for host in sites.hosts]
    # Slow enough to be caught in the middle.
    limit = ("root", "tbf", "rate", "8mbit", "burst", "64k", "latency", "1s")
    here.run("tc", "qdisc", "add", "dev", "replication", *limit)
    script = 'echo $$; exec env --default-signal specvm protect "$@"'
    command = [*here.launcher, "sh", "-c", script, "sh", NAME, "--to", there.peer_uri, *PATIENT]
    with subprocess.Popen(command, env=here.environment, stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        wait_replication(sites.here, state="syncing", link="up")
        here.run("sh", "-c", f"kill -{signal} {pid}")
        assert process.wait(PATIENCE) == 130
    here.run("tc", "qdisc", "del", "dev", "replication", "root")
    assert [inventory(host) for host in sites.hosts] == before
    assert replication(sites.here).state == "off"
    sites.count()


def test_addresses_as_people_write_them():
    for text in ("backup:7400", " backup:7400\n", "tcp:backup:7400"):
        assert parse_address(text) == Address("backup", 7400)
    assert parse_address("fd00::1") == parse_address("[fd00::1]") == Address("fd00::1")
    assert parse_address("[fd00::1]:1") == Address("fd00::1", 1)
    assert parse_address(":7400") == Address(None, 7400)
    for bad in ("a:0", "a:65536", "a:b", "a b", "a:1,ipv6=on", "[::1", "a:"):
        with pytest.raises(ReplicationError, match="HOST:PORT"):
            parse_address(bad)
