# SPDX-License-Identifier: GPL-2.0-or-later
"""What a fleet does to a protected domain: backups, snapshots, media, resyncs and far standbys."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.guests.qemu_ga import START_QEMU_GA
from lab.host import wait_for
from lab.hosts.libvirt_host import IMAGES, SOCKETS
from tests.support.domains import edit
from tests.support.guests.protected import kill, replication, two_sites, wait_replication
from tests.support.observe import journal_is_active
from tests.support.specvm_command import assert_fails

pytestmark = pytest.mark.root

MIB = 1 << 20
CD_DRIVE = "<disk type='file' device='cdrom'><target dev='sda' bus='sata'/><readonly/></disk>"


@pytest.fixture
def sites(request, monkeypatch):
    """Its parameter has the options of `enable`."""
    # The backup tool makes paths of the name.
    monkeypatch.setattr("tests.support.guests.protected.NAME", "web1")
    with two_sites() as sites:
        for host in sites.hosts:
            host.start_supervisor()
        edit(sites.here, "</devices>", f"{CD_DRIVE}</devices>")
        sites.enable(*getattr(request, "param", ()))
        sites.boot()
        yield sites


def fill(sites, mib):
    sites.here.agent.run(f"dd if=/dev/urandom of=/dev/vda bs=1M count={mib} conv=fsync 2>&-")


def digest(sites):
    return sites.here.agent.run("dd if=/dev/vda bs=1M iflag=direct 2>&- | md5sum").split()[0]


def back_up(guest, level):
    options = ("-U", "qemu:///system", "-d", guest.name, "-l", level, "-o", f"{IMAGES}/backup")
    guest.host.run("virtnbdbackup", "--noprogress", "-f", f"{SOCKETS}/backup", *options)


def restored_digest(host):
    options = ("-a", "restore", "-i", f"{IMAGES}/backup", "-o", f"{IMAGES}/restored")
    host.run("virtnbdrestore", "--noprogress", *options)
    (image,) = host.path(f"{IMAGES}/restored").glob("*.qcow2")
    host.run("qemu-img", "convert", f"{IMAGES}/restored/{image.name}", f"{IMAGES}/restored/raw")
    return host.run("md5sum", f"{IMAGES}/restored/raw").split()[0]


@pytest.mark.parametrize("sites", [(), ("--xsync",)], ids=["plain", "xsync"], indirect=True)
@pytest.mark.thorough_cases("plain")
def test_nightly_backups_go_on_through_switchovers_and_restore(sites):
    first = sites.here
    # The tool freezes the guest through it.
    first.agent.run(START_QEMU_GA)
    first.wait_qemu_ga()
    fill(sites, 8)
    session = sites.protect()["session"]
    back_up(first, "full")
    sites.write_note("tuesday")
    back_up(first, "inc")
    assert (replication(first).state, replication(first).session) == ("protected", session)

    for note in ("away", "back"):
        sites.here.host.specvm("switchover", first.name)
        sites.follow()
        assert replication(sites.here).counters.compared_bytes < MIB
        fill(sites, 2 if note == "away" else 1)
        sites.write_note(note)
    back_up(first, "inc")
    assert restored_digest(first.host) == digest(sites)


@pytest.mark.thorough
@pytest.mark.parametrize("job", ["backup", "commit"])
def test_takeover_in_the_middle_of_a_job_loses_nothing(sites, job):
    first = sites.here
    fill(sites, 8)
    sites.protect(automatic=True)
    if job == "backup":
        pull = f"<server transport='unix' socket='{SOCKETS}/backup'/>"
        first.virsh(
            "backup-begin", "/dev/stdin", input=f"<domainbackup mode='pull'>{pull}</domainbackup>"
        )
    else:
        first.virsh("snapshot-create-as", "nightly", "--disk-only", "--no-metadata")
        fill(sites, 8)
        first.virsh("blockcommit", "vda", "--active", "--bandwidth", "1", "--bytes")
    sites.write_note("meanwhile")
    expected = digest(sites)
    with first.connect() as vm:
        assert not journal_is_active(vm)
    kill(first)
    sites.follow()
    assert (sites.note(), digest(sites)) == ("meanwhile", expected)

    # Whatever the crash has left of the job, that side can be the standby.
    created = json.loads(sites.here.host.specvm("protect", first.name, "--json"))["created"]
    assert all(path.endswith("marker") for path in created)
    kill(sites.here)
    sites.follow()
    assert digest(sites) == expected


@pytest.mark.thorough
def test_backups_begin_anew_after_a_crash(sites):
    first, second = sites.here, sites.there
    sites.protect(automatic=True)
    back_up(first, "full")
    kill(first)
    sites.follow()
    for verb in ("protect", "switchover"):
        second.host.specvm(verb, first.name)
    sites.follow()
    first.virsh("checkpoint-delete", "--metadata", "virtnbdbackup.0")
    first.host.run("rm", "-r", f"{IMAGES}/backup")
    sites.write_note("after")
    back_up(first, "full")
    assert restored_digest(first.host) == digest(sites)


@pytest.mark.thorough
def test_snapshot_commit_growth_and_a_new_cd_reach_the_standby(sites):
    first, second = sites.here, sites.there
    session = sites.protect(automatic=True)["session"]
    first.virsh("snapshot-create-as", "nightly", "--disk-only", "--no-metadata")
    sites.write_note("overlay")
    first.virsh("blockcommit", "vda", "--active", "--pivot")
    first.virsh("blockresize", "vda", "96M")
    wait_for(lambda: first.agent.run("cat /sys/block/vda/size") == "196608", "a larger disk")
    first.agent.run("echo far | dd of=/dev/vda bs=1M seek=95 conv=fsync 2>&-")

    for name in ("one", "two"):
        first.host.path(f"{IMAGES}/{name}.iso").write_bytes(name.encode().ljust(1 << 16))
        first.virsh("change-media", "sda", f"{IMAGES}/{name}.iso", "--live", "--update")
        wait_for(lambda name=name: f"{name}.iso" in second.virsh("domblklist"), "the standby's CD")
    expected = digest(sites)
    assert (replication(first).state, replication(first).session) == ("protected", session)
    kill(first)
    sites.follow()
    assert digest(sites) == expected
    with second.connect() as vm:
        media = [each.get("inserted", {}).get("file") for each in vm.qmp("query-block")]
    assert f"{IMAGES}/two.iso" in media


@pytest.mark.thorough
@pytest.mark.parametrize("automatic", [False, True])
def test_after_a_short_loss_the_same_standby_gets_only_what_has_changed(sites, automatic):
    first, second = sites.here, sites.there
    before = sites.protect("--renew", "--link-timeout", "3s", automatic=automatic)["session"]
    whole, standby = replication(first).counters.ram_bytes, second.virsh("domid")
    second.host.signal_qemu(first.name, "STOP")
    wait_replication(first, state="off")
    sites.write_note("alone")
    second.host.signal_qemu(first.name, "CONT")
    wait_replication(first, state="protected")
    now = replication(first)
    assert now.session != before
    assert second.virsh("domid") == standby
    assert now.counters.ram_bytes < whole / 4
    second.host.specvm("takeover", first.name)
    sites.follow()
    assert sites.note() == "alone"


@pytest.mark.thorough
def test_far_standby_from_protect_to_takeover(sites):
    first, second, name = sites.here, sites.there, sites.here.name
    assert_fails(sites.try_protect("--async", "--arbiter", sites.arbiter), 1, "--sync")
    assert sites.protect("--async", "--max-bandwidth", "100 MiB/s")["asynchronous"]
    assert " behind" in first.host.specvm("status", name)
    assert "specvm_lag_seconds{" in first.host.specvm("metrics")

    # Its host restarts.
    second.virsh("destroy")
    wait_replication(first, state="trailing", link="lost")
    sites.write_note("alone")
    sites.count()
    first.host.specvm("protect", name)
    first.host.specvm("switchover", name)
    sites.follow()
    assert (sites.note(), replication(second).state) == ("alone", "trailing")

    kill(second)
    wait_replication(first, link="lost")
    assert_fails(first.host.attempt("specvm", "takeover", name), 1, "--force")
    assert first.state() == "paused"
    first.host.specvm("takeover", name, "--force")
    first.attach()
    assert first.agent.run("dd if=/dev/vda count=1 iflag=direct 2>&- | tr -d '\\0'") == "alone"


@pytest.mark.thorough
def test_protect_gives_up_a_far_standby_that_ends_during_the_sync(sites):
    with ThreadPoolExecutor(1) as pool:
        protecting = pool.submit(sites.try_protect, "--async", "--max-bandwidth", "1M")
        wait_replication(sites.here, state="syncing", link="up")
        sites.there.virsh("destroy")
        assert_fails(protecting.result(), 1, "has ended during the sync")
    assert replication(sites.here).state == "off"


@pytest.mark.thorough
def test_vm_is_protected_again_after_a_takeover_has_ejected_its_cd(sites):
    first, second = sites.here, sites.there
    for name, size in (("small", "64K"), ("large", "100M")):
        first.host.run("truncate", "--size", size, f"{IMAGES}/{name}.iso")
    first.virsh("change-media", "sda", f"{IMAGES}/small.iso", "--insert")
    sites.protect(automatic=True)
    first.virsh("change-media", "sda", f"{IMAGES}/large.iso", "--update")
    sites.count()
    kill(first)
    sites.follow()
    second.host.specvm("protect", second.name)
    assert ".iso" not in second.virsh("domblklist")


@pytest.mark.thorough
def test_unprotect_removes_a_standby_that_was_once_backed_up(sites):
    first, second = sites.here, sites.there
    sites.protect()
    for host in (first.host, second.host):
        host.specvm("switchover", first.name)
        sites.follow()
        if sites.here is second:
            back_up(second, "full")
    first.host.specvm("unprotect", first.name)
    assert first.name not in second.host.virsh("list", "--all")


@pytest.mark.thorough
def test_disk_that_has_grown_while_the_standby_was_away_grows_there_too(sites):
    first = sites.here
    fill(sites, 8)
    sites.protect()
    sites.there.virsh("destroy")
    wait_replication(first, state="off")
    first.virsh("blockresize", "vda", "96M")
    assert sites.protect()["created"] == []
    sent = replication(first).counters
    assert sent.raw_bytes - sent.ram_bytes < MIB
