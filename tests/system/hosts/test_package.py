# SPDX-License-Identifier: GPL-2.0-or-later
"""The manual's recipes on two Debian servers, with the package, its units and qemu+ssh."""

import re

import pytest

from lab.host import run, wait_for
from lab.hosts.etcd import arbiter_name, etcd
from tests.support.guests.installed import state, two_servers
from tests.system.project.test_docs import blocks

pytestmark = [pytest.mark.root, pytest.mark.long, pytest.mark.downloads]

SUPERVISOR, METRICS = "specvm-supervisor.service", "specvm-metrics.service"
EVACUATE = "specvm-evacuate.service"
SCRAPE = (
    "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9477/metrics').read().decode())"
)


@pytest.fixture
def servers(package):
    with two_servers(package) as servers:
        yield servers


@pytest.fixture
def arbiter(servers, tmp_path):
    with etcd(tmp_path / "etcd", host=servers.network.client) as members:
        yield arbiter_name(members)


def protect(servers, *options):
    servers.sh(f"specvm protect web1 --to qemu+ssh://backup/system {' '.join(options)}")


def unit(host, name, field):
    return host.run("systemctl", "show", "--value", f"--property={field}", name)


def metric(host, name):
    shown = host.attempt("python3", "-c", SCRAPE).stdout
    found = re.search(rf'^{name}{{domain="web1"}} (\S+)', shown, re.MULTILINE)
    return found and float(found[1])


def test_fresh_host_is_healthy_and_runs_the_manuals_drill(servers, arbiter):
    for host in servers.hosts:
        findings = host.specvm("doctor", "--arbiter", arbiter).splitlines()
        assert [line for line in findings if not line.startswith("ok") and "kvm:" not in line] == []
        assert any("supervisor:" in line for line in findings)
        assert unit(host, METRICS, "ActiveState") == "inactive"

    recipe = blocks("protect.md", "a drill")[0].replace("etcd://etcd1,etcd2,etcd3", arbiter)
    assert "replica:    protected" in servers.sh(recipe)
    servers.count()
    assert servers.there.host.virsh("list", "--all", "--name") == ""


def test_member_of_the_libvirt_group_needs_no_root(servers):
    for host in servers.hosts:
        host.run("useradd", "--create-home", "--groups=libvirt", "joe")
        host.run("sh", "-ec", "cp -a /root/.ssh /home/joe; chown -R joe: /home/joe/.ssh")
    script = """
        export LIBVIRT_DEFAULT_URI=qemu:///system
        specvm protect web1 --to qemu+ssh://backup/system
        specvm switchover web1
    """
    servers.sh(f"runuser --login joe --command 'set -e; {script}'")
    servers.follow()
    servers.wait_protected()


def test_guest_outlives_each_host_in_turn_and_is_protected_again(servers, arbiter):
    for host in servers.hosts:
        host.run("systemctl", "enable", "--now", METRICS)
    protect(servers, "--arbiter", arbiter, "--renew")
    for turn in ("first", "second"):
        servers.write_note(turn)
        servers.here.host.close()
        servers.follow()
        assert servers.note() == turn
        servers.there.host.boot()
        servers.wait_protected()
        assert wait_for(lambda: metric(servers.there.host, "specvm_up"), "metrics") == 1
    for host in servers.hosts:
        assert [unit(host, name, "NRestarts") for name in (SUPERVISOR, METRICS)] == ["0", "0"]


def test_each_host_reboots_unnoticed(servers):
    """With neither an arbiter nor --renew."""
    protect(servers)
    home = servers.here.host
    home.run("systemctl", "restart", EVACUATE)
    assert state(servers.here) == "protected"

    home.shut_down()
    servers.follow()
    home.boot()
    servers.wait_protected()
    home.specvm("evacuate", "--back")
    servers.follow()

    servers.there.host.shut_down()
    servers.count()
    assert state(servers.here) == "off"
    servers.there.host.boot()
    servers.wait_protected()
    servers.count()


def test_reboot_without_the_evacuation_shuts_the_guest_down_and_renews(servers):
    """The control of the test above."""
    servers.here.virsh("autostart")
    protect(servers, "--renew")
    servers.write_note("before")
    home = servers.here.host
    home.run("systemctl", "disable", "--now", EVACUATE)
    home.shut_down()
    assert state(servers.there) != "off"
    home.boot()
    servers.here.wait_state("running")
    servers.greet()
    assert servers.note() == "before"
    servers.wait_protected()

    # The standby's host starts its domain too.
    servers.there.host.run("systemctl", "disable", "--now", EVACUATE)
    servers.there.host.shut_down()
    servers.count()
    servers.there.host.boot()
    servers.wait_protected()
    servers.count()


def test_upgrade_goes_unnoticed_and_removal_leaves_an_ordinary_domain(
    servers, arbiter, package, tmp_path
):
    protect(servers, "--arbiter", arbiter)
    run("dpkg-deb", "--raw-extract", package, tmp_path / "next")
    run("sed", "--in-place", "/^Version:/s/$/.1/", tmp_path / "next/DEBIAN/control")
    run("dpkg-deb", "-Znone", "--build", tmp_path / "next", tmp_path / "next.deb")
    for host in servers.hosts:
        before = unit(host, SUPERVISOR, "MainPID")
        assert "1 upgraded" in host.install(tmp_path / "next.deb")
        assert unit(host, SUPERVISOR, "MainPID") not in (before, "0")
        assert state(servers.here) == "protected"
        servers.count()
    servers.here.host.signal_qemu("web1", "KILL")
    servers.follow()

    servers.sh("specvm protect web1; specvm switchover web1")
    servers.follow()
    servers.write_note("kept")
    servers.sh("specvm unprotect web1; virsh shutdown web1")
    servers.here.wait_state("shut off")
    servers.sh("specvm disable web1")
    for host in servers.hosts:
        assert "cannot start" not in host.run("sh", "-c", "apt-get purge --yes specvm 2>&1")
        assert host.run("find", "/etc", "/usr", "/var/lib/systemd", "-name", "*specvm*") == ""
        assert host.run("systemctl", "is-system-running") == "running"
    servers.boot()
    assert servers.note() == "kept"
