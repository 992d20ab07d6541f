# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm protect` on hosts that are set up in other ways: supervisors, pools, shared folders."""

import json
import re
import shlex
from pathlib import Path

import pytest

from lab.host import wait_for
from lab.hosts.libvirt_host import IMAGES, unit_command
from tests.support.guests.protected import (
    NAME,
    PATIENT,
    inventory,
    kill,
    replication,
    two_sites,
)
from tests.support.specvm_command import assert_fails

pytestmark = [pytest.mark.root, pytest.mark.long]


@pytest.fixture
def sites():
    with two_sites() as sites:
        yield sites
        print(*(host.logs() for host in sites.hosts))


def test_without_systemd_a_supervisor_is_started_here_and_demanded_there(sites):
    here, there = sites.hosts
    sites.enable()
    sites.boot()
    before = inventory(there)
    refused = sites.try_protect("--arbiter", sites.arbiter)
    assert_fails(refused, 1, there.peer_uri, "no supervisor", "systemctl enable")
    assert inventory(there) == before

    there.start_supervisor()
    (note,) = sites.protect(automatic=True)["notes"]
    pid, log = re.search(r"process (\d+), and logs to (\S+)\. ", note).groups()
    assert sites.protect(automatic=True)["notes"] == []
    kill(sites.there)
    sites.count()
    assert "goes on alone" in here.path(log).read_text()

    here.specvm("unprotect", NAME)
    wait_for(lambda: not here.path(f"/proc/{pid}").exists(), "the supervisor to end")


def test_with_systemd_the_service_is_enabled(sites):
    """The lab's hosts have no systemd, so a script stands in for systemctl."""
    here, there = sites.hosts
    sites.enable()
    sites.boot()
    there.start_supervisor()
    here.path("/run/systemd/system").mkdir(parents=True)
    script = here.path("/run/home/systemctl")
    script.write_text(
        '#!/bin/sh\necho "$*" >>/run/home/calls\ncase "$*" in *enable*) ;; *) exit 3 ;; esac\n'
        f"setsid {shlex.join(unit_command())} </dev/null >/dev/null 2>&1 &\n"
    )
    script.chmod(0o755)
    options = ("--to", there.peer_uri, "--arbiter", sites.arbiter, *PATIENT, "--json")
    path = f"PATH=/run/home:{here.environment['PATH']}"
    assert json.loads(here.run("env", path, "specvm", "protect", NAME, *options))["notes"] == []
    assert "enable --now specvm-supervisor.service" in here.path("/run/home/calls").read_text()
    kill(sites.there)
    sites.count()


def test_overlay_and_raw_disk_go_to_a_named_pool_with_xsync_on(sites):
    here, there = sites.hosts
    base, data = f"{IMAGES}/base.raw", f"{IMAGES}/my data, raw"
    for path, text in ((base, "in the base"), (data, "raw data")):
        here.path(path).write_bytes(text.encode().ljust(4 << 20, b"\0"))
    here.run("qemu-img", "create", "-f", "qcow2", "-b", base, "-F", "raw", sites.here.image)
    sites.here.virsh("attach-disk", data, "vdb", "--config")
    there.virsh("pool-define-as", "fast, 'new'", "dir", "--target", "/var/lib/fast")
    there.virsh("pool-build", "fast, 'new'")
    sites.enable("--xsync")
    sites.boot()

    address = ("--address", f"{there.server.address}:7777")
    protection = sites.protect("--pool", "fast, 'new'", *address)
    assert protection["link"] == f"tcp:{address[1]}"
    assert all(path.startswith("/var/lib/fast/") for path in protection["created"])
    here.specvm("switchover", NAME, "--no-protect")
    sites.follow()
    assert sites.there.state() == "shut off"
    assert sites.note() == "in the base"
    assert sites.here.agent.run("head -c 8 /dev/vdb") == "raw data"

    # It is an ordinary domain there: it boots, and `disable` leaves it its own disks.
    sites.here.virsh("destroy")
    sites.boot()
    sites.here.virsh("destroy")
    there.specvm("disable", NAME)
    assert "/var/lib/fast/my data, raw" in sites.here.virsh("domblklist")
    assert there.path("/var/lib/fast/my data, raw").read_bytes().startswith(b"raw data")


def test_hosts_that_share_a_folder_do_not_share_a_file(sites, tmp_path):
    """From a third machine, which reaches both hosts through their sockets."""
    here, there = sites.hosts
    shared = tmp_path / "shared"
    shared.mkdir(mode=0o711)
    Path(shared, Path(sites.here.image).name).write_bytes(here.path(sites.here.image).read_bytes())
    for host in sites.hosts:
        host.run("mount", "--bind", shared, IMAGES)
        host.start_supervisor()
    sites.enable()
    sites.boot()
    before = sorted(shared.rglob("*"))
    with sites.here.connect() as vm:
        protection = vm.protect(there.uri, arbiter=sites.arbiter, link_timeout=120)
        assert {Path(path).name for path in protection.created} >= {"journal.2"}
        assert vm.unprotect() == ()
        assert sorted(shared.rglob("*")) == before
        vm.protect(there.uri, arbiter=sites.arbiter, link_timeout=120)
    sites.write_note("apart")
    kill(sites.here)
    sites.follow()
    assert sites.note() == "apart"


def test_domain_without_a_disk_is_fenced_too(sites):
    sites.here.virsh("detach-disk", "vda", "--config")
    sites.enable()
    sites.boot()
    sites.protect()
    kill(sites.here)
    sites.there.host.specvm("takeover", NAME)
    sites.follow()
    sites.there.virsh("start", "--paused")
    assert replication(sites.there).state == "unconfirmed"


@pytest.mark.parametrize(
    ("installed", "enabled"),
    [
        pytest.param("--osinfo debian11", "--xsync", id="default"),
        pytest.param("--osinfo debian11 --boot uefi", "--no-rollback", id="uefi"),
        pytest.param("--osinfo generic --cpu host-model", "--no-hints", id="generic"),
    ],
)
def test_what_virt_install_writes_moves_out_and_back(sites, installed, enabled):
    here, there = sites.hosts
    sites.here.virsh("undefine")
    xml = here.run(
        *("env", "DISPLAY=:0", "virt-install", "--name", "web1", "--memory", "256", "--import"),
        *("--disk", f"{IMAGES}/web1.qcow2,size=0.1", "--network", "bridge=lan", "--print-xml"),
        *installed.split(),
    )
    here.virsh("define", "/dev/stdin", input=xml)
    here.specvm("enable", "web1", enabled)
    here.virsh("start", "web1")
    before = inventory(there)
    here.specvm("protect", "web1", "--to", there.peer_uri, *PATIENT)
    for primary, standby in ((there, here), (here, there)):
        standby.specvm("switchover", "web1")
        assert [host.virsh("domstate", "web1") for host in (primary, standby)] == [
            "running",
            "paused",
        ]
    here.specvm("unprotect", "web1")
    assert inventory(there) == before
    assert not list(there.path("/var/lib/libvirt/qemu").glob("nvram/*"))
