# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm evacuate`, and a host's reboot and upgrade, as the guests' clients see them."""

import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

import specvm
from lab.host import PATIENCE, REPOSITORY, wait_for
from lab.hosts.fleet import fleet
from lab.hosts.libvirt_guest import define_guest
from tests.support.guests.protected import NAME, PATIENT
from tests.support.installing import installed
from tests.support.specvm_command import assert_fails, command

pytestmark = pytest.mark.root

UNIT = REPOSITORY / "packaging/systemd/specvm-evacuate.service.in"
# It runs on the host, since only that can reach the other.
MEDDLE = """
import sys, specvm
vm, begun = specvm.connect(sys.argv[1]), []

def meddle(_, remark):
    if remark == "switching over" and not begun:
        begun.append(vm.begin())
    elif remark.startswith("waits"):
        begun[0].commit()

print(specvm.evacuate(shutdown=True, patience=float(sys.argv[2]), progress=meddle))
"""


@pytest.fixture
def sites():
    with fleet() as sites:
        for host in sites.hosts:
            host.start_supervisor()
        yield sites
        print(*(host.logs() for host in sites.hosts))


def evacuate(host, *options):
    done = host.attempt("specvm", "evacuate", "--json", *options, timeout=5 * PATIENCE)
    print(done.stderr)
    return done.returncode, json.loads(done.stdout)


def count(members):
    for member in members:
        member.count()


def stop_unit(host, system_state):
    """The lab's hosts have no systemd, so a script stands in for systemctl."""
    script = host.path("/run/home/systemctl")
    script.write_text(f"#!/bin/sh\necho {system_state}\n")
    script.chmod(0o755)
    line = re.search(r"(?m)^ExecStop=-(.*)", UNIT.read_text().replace("\\\n", ""))[1]
    words = shlex.split(line.replace("$$", "$").replace("@BINDIR@/", ""))
    path = f"PATH=/run/home:{host.environment['PATH']}"
    return host.run("env", path, *words, timeout=5 * PATIENCE)


def test_what_can_move_does_and_comes_back_and_the_rest_is_named(sites):
    here, there = sites.hosts
    members = sites.boot(sites.define(NAME))
    sites.start_blank("busy")
    for name in (NAME, "busy"):
        sites.protect(name, *PATIENT)
    define_guest(here, "plain").virsh("start", "--paused")

    with specvm.connect("busy", uri=here.uri) as vm, vm.speculate() as attempt:
        status, done = evacuate(here, "--patience", "0", "--at-once", "1")
    assert (status, done["moved"], done["problems"]) == (1, {NAME: there.peer_uri}, {})
    assert done["stayed"].keys() == {"busy", "plain"}
    assert f"speculation {attempt.id} is open" in done["stayed"]["busy"]
    assert "not protected" in done["stayed"]["plain"]
    assert "monitor" not in here.virsh("dominfo", "plain")
    assert sites.states(here) == {"busy": "protected", NAME: "standby"}
    count(members)

    assert evacuate(there, "--back") == (0, {"moved": {}, "stayed": {}, "problems": {}})
    back = here.attempt("specvm", "evacuate", "--back")
    assert (back.returncode, back.stdout) == (0, "1 VM came back.\n")
    assert f"{NAME}: stood still for" in back.stderr
    assert sites.states(here) == {"busy": "protected", NAME: "protected"}
    count(members)


@pytest.mark.thorough
def test_speculation_that_begins_at_the_last_moment_is_waited_for(sites):
    here, there = sites.hosts
    sites.start_blank(NAME)
    sites.protect(NAME, *PATIENT)
    done = here.run(sys.executable, "-c", MEDDLE, NAME, str(PATIENCE))
    assert done == repr(specvm.Evacuation({NAME: there.peer_uri}, {}, {}))
    assert specvm.coverage(there.uri)[NAME].switchovers == 1


@pytest.mark.thorough
def test_only_a_shutdown_breaks_off_a_backup(sites):
    here, there = sites.hosts
    sites.start_blank(NAME)
    sites.protect(NAME, *PATIENT)
    backup = "<domainbackup mode='pull'><server name='127.0.0.1' port='10809'/></domainbackup>"
    here.virsh("backup-begin", NAME, "/dev/stdin", input=backup)
    status, done = evacuate(here, "--patience", "0")
    assert (status, "backup" in done["stayed"].get(NAME, "")) == (1, True)
    assert evacuate(here, "--shutdown", "--patience", "0")[1]["moved"] == {NAME: there.peer_uri}


@pytest.mark.long
def test_reboot_of_each_host_in_turn_is_noticed_by_no_guest(sites):
    """One of them would hold its output for good if it simply lost its standby."""
    first, second = sites.hosts
    ours, theirs = sites.define("ours"), sites.define("theirs", second)
    members = sites.boot(ours, theirs, sites.define("renewed"))
    for guest in (ours, theirs):
        guest.virsh("autostart")
    sites.protect("ours", *PATIENT)
    sites.protect("renewed", *PATIENT, "--renew")
    sites.protect("theirs", *PATIENT, "--arbiter", "", "--on-loss", "wait", host=second)
    names = [member.name for member in members]

    assert stop_unit(first, "running") == ""
    for host in sites.hosts:
        other = sites.other(host)
        assert "No guest runs on this host" in stop_unit(host, "stopping")
        assert host.virsh("list", "--name") == ""
        wait_for(
            lambda other=other: all(
                "is shutting down" in (now.error or "")
                for now in specvm.coverage(other.uri).values()
            ),
            "the supervisors to leave that host alone",
        )
        host.close()
        count(members)
        host.boot()
        host.start_supervisor()
        wait_for(
            lambda other=other: sites.states(other) == dict.fromkeys(names, "protected"),
            "all to be protected again",
        )
        count(members)

    assert evacuate(second, "--back")[0] == 0
    assert sites.states(first) == {"ours": "protected", "renewed": "protected", "theirs": "standby"}
    assert {now.failovers for now in specvm.coverage(first.uri).values()} == {0}
    count(members)

    # The control: without the unit, that guest falls silent. And the renewal was for one time.
    assert "resume=" not in first.virsh("dumpxml", "ours")
    first.close()
    wait_for(lambda: sites.states(second)["theirs"] == "waiting", "the primary to wait")


@pytest.mark.long
def test_one_that_fails_stays_as_it_was_and_the_others_go_on(sites):
    here, there = sites.hosts
    members = sites.boot(*map(sites.define, ("a", "b", "c")))
    for member in members:
        sites.protect(member.name, *PATIENT)
    record = ("metadata", "a", "--uri", "urn:specvm:protection:1")
    wrong = here.virsh(*record).replace(there.peer_uri, f"{there.peer_uri}-typo")
    here.virsh(*record, "--key", "p", "--set", wrong)
    here.virsh("suspend", "b")

    status, done = evacuate(here, "--at-once", "1")
    assert (status, list(done["moved"])) == (1, ["c"])
    assert "cannot connect" in done["stayed"]["a"]
    assert "paused" in done["stayed"]["b"]
    assert sites.states(here) == {"a": "protected", "b": "protected", "c": "standby"}
    here.virsh("resume", "b")
    count(members)


@pytest.mark.long
def test_shutdown_that_is_called_off_is_undone(sites):
    here, there = sites.hosts
    members = sites.boot(sites.define("ours"), sites.define("theirs", there))
    sites.protect("ours", *PATIENT)
    sites.protect("theirs", *PATIENT, host=there)
    assert evacuate(here, "--shutdown")[0] == 0
    assert sites.states(there) == {"ours": "switchover", "theirs": "standby-lost"}
    assert evacuate(here, "--back")[0] == 0
    assert sites.states(here) == {"ours": "protected", "theirs": "standby"}
    count(members)


@pytest.mark.long
def test_vm_with_a_far_standby_stays_and_gets_it_back_after_that_hosts_reboot(sites):
    near, far = sites.hosts
    sites.start_blank(NAME)
    sites.protect(NAME, *PATIENT, "--arbiter", "", "--async")
    status, done = evacuate(near)
    assert (status, "asynchronous" in done["stayed"][NAME]) == (1, True)

    assert evacuate(far, "--shutdown")[0] == 0
    far.close()
    far.boot()
    far.start_supervisor()
    wait_for(lambda: sites.states(near) == {NAME: "protected"}, "a new standby")
    assert " behind" in near.specvm("status", NAME)
    far.kill_qemu(NAME)
    wait_for(lambda: sites.states(near) == {NAME: "link-down"}, "the link's loss")


@pytest.mark.long
def test_upgrade_under_running_vms_and_their_move_to_the_new_qemu():
    prefix = "/run/usr"
    with tempfile.TemporaryDirectory() as stage:
        Path(stage).chmod(0o755)
        installed(PREFIX=prefix, DESTDIR=stage)
        with fleet({prefix: Path(f"{stage}{prefix}")}) as sites:
            first, second = sites.hosts
            supervise = (f"{prefix}/bin/specvm", "supervise", "--all")
            supervisors = [host.start("supervisor", *supervise) for host in sites.hosts]
            guest = sites.define(NAME, first, "--emulator", f"{prefix}/bin/specvm-qemu")
            members = sites.boot(guest)
            sites.protect(NAME, *PATIENT)

            def are_old():
                binaries = ((host.qemu_process(NAME) / "exe").readlink() for host in sites.hosts)
                return [each.name.endswith("(deleted)") for each in binaries]

            installed(PREFIX=prefix, DESTDIR=stage)
            for host, old in zip(sites.hosts, supervisors, strict=True):
                host.run("sh", "-c", f"kill {old}")
                host.start("supervisor", *supervise)
            count(members)
            assert (sites.states(first), are_old()) == ({NAME: "protected"}, [True, True])

            assert evacuate(first)[0] == evacuate(first, "--back")[0] == 0
            count(members)
            assert (sites.states(first), are_old()) == ({NAME: "protected"}, [False, False])
            first.close()
            count(members)
            assert sites.states(second) == {NAME: "takeover"}


def test_wrong_usage(tmp_path):
    assert_fails(command("evacuate", "--shutdown", "--back"), 2, "not both")
    assert_fails(command("evacuate", "--at-once", "0"), 2, "--at-once")
    absent = f"qemu+unix:///system?socket={tmp_path}/none"
    assert_fails(command("evacuate", "-c", absent), 1, "cannot connect")
    with pytest.raises(ValueError, match="at least one"):
        specvm.evacuate(absent, at_once=0)
