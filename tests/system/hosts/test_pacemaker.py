# SPDX-License-Identifier: GPL-2.0-or-later
"""ocf:specvm:domain under Debian's Pacemaker and Corosync, set up by the manual's recipe.

The tests share one cluster. Each begins and ends with a protected guest, on either host.
"""

import re
from contextlib import contextmanager

import pytest

from lab.host import REPOSITORY, wait_for
from lab.hosts.debian import SHARED
from lab.hosts.debian.pacemaker import pacemaker
from tests.support.guests.installed import replication, state, two_servers
from tests.system.project.test_docs import blocks

pytestmark = [pytest.mark.root, pytest.mark.long, pytest.mark.downloads]

NEVER = "-INFINITY"


@pytest.fixture(scope="module")
def servers(package):
    with two_servers(package) as servers:
        yield servers


@pytest.fixture(scope="module")
def kept_cluster(servers):
    with pacemaker(servers.hosts) as cluster:
        servers.sh(blocks("pacemaker.md", "pcs resource create")[0])
        yield cluster


@pytest.fixture(autouse=True)
def cluster(kept_cluster, servers):
    kept_cluster.run("pcs", "resource", "cleanup", "web1")
    settle(kept_cluster, servers)
    kept_cluster.fenced.clear()
    yield kept_cluster
    print(*(host.logs() for host in servers.hosts))
    print(kept_cluster.run("crm_mon", "--one-shot", "--inactive", "--operations"))


def settle(cluster, servers):
    """Protected, with the roles and scores to match."""
    servers.wait_protected()
    roles = {servers.here.host.name: "Promoted", servers.there.host.name: "Unpromoted"}
    wait(lambda: cluster.roles("web1") == roles, f"the roles {roles}")
    for host in servers.hosts:
        wait_score(cluster, host, "100")
    servers.count()


def wait(condition, what):
    wait_for(condition, what, longest_pause=1)


def wait_score(cluster, host, score):
    wait(lambda: cluster.attribute(host, "master-web1") == score, f"{host.name} to score {score}")


def wait_log(host, text, since):
    wait(lambda: text in agent_log(host)[since:], f"the agent to say {text!r}")


def agent_log(host):
    return host.journal("--identifier=specvm-pacemaker")


def command(cluster, containing, node=""):
    """One from the manual's table."""
    page = (REPOSITORY / "docs/pacemaker.md").read_text()
    (line,) = re.findall(rf"^\| `(pcs [^`]*{containing}[^`]*)`", page, re.MULTILINE)
    cluster.run(*line.replace("NODE", node).split())


def force_promotion(host):
    """The agent's own action, as a cluster with wrong scores would run it."""
    variables = ("OCF_RESOURCE_INSTANCE=web1", "OCF_RESKEY_domain=web1")
    agent = "/usr/lib/ocf/resource.d/specvm/domain"
    return host.attempt("env", *variables, "OCF_RESKEY_CRM_meta_timeout=1000", agent, "promote")


@contextmanager
def only_corosync(servers):
    """The hosts lose each other's libvirt and the link, and the client loses neither."""
    routes = [f"unreachable {host.server.address}/32" for host in servers.hosts[::-1]]
    for host, route in zip(servers.hosts, routes, strict=True):
        host.server.ip(f"route add {route}")
    try:
        yield
    finally:
        for host, route in zip(servers.hosts, routes, strict=True):
            host.server.ip(f"route delete {route}")


def test_move_is_a_switchover(cluster, servers):
    for _ in range(2):
        host, since = servers.here.host, len(agent_log(servers.here.host))
        command(cluster, "move")
        servers.follow()
        wait_log(host, "switched over", since)
        settle(cluster, servers)
    assert (cluster.failures(), cluster.fenced) == ([], [])


def test_node_in_standby_keeps_neither_guest_nor_standby(cluster, servers):
    for has_guest in (True, False):
        leaving = servers.here if has_guest else servers.there
        command(cluster, "standby", leaving.host.name)
        if has_guest:
            servers.follow()
        wait(lambda: cluster.roles("web1") == {servers.here.host.name: "Promoted"}, "the stop")
        assert leaving.state() == "shut off"
        servers.count()
        cluster.run("pcs", "node", "unstandby", leaving.host.name)
        settle(cluster, servers)
    assert (cluster.failures(), cluster.fenced) == ([], [])


def test_shutdown_of_a_node_is_a_switchover(cluster, servers):
    servers.here.host.shut_down()
    servers.follow()
    servers.there.host.boot()
    settle(cluster, servers)
    assert (cluster.failures(), cluster.fenced) == ([], [])


def test_demoted_guest_is_paused_and_goes_on(cluster, servers):
    command(cluster, "target-role")
    servers.here.wait_state("paused")
    cluster.run("pcs", "resource", "meta", "web1-clone", "target-role=")
    settle(cluster, servers)
    assert cluster.failures() == []


def test_dead_primary_is_fenced_and_its_guest_goes_on_without_supervisors(cluster, servers):
    servers.write_note("released")
    servers.there.host.run("systemctl", "stop", "specvm-supervisor")
    dead = servers.here.host
    dead.close()
    servers.follow()
    assert cluster.fenced == [dead.name]
    assert servers.note() == "released"
    dead.boot()
    settle(cluster, servers)


def test_output_is_held_until_a_dead_standby_is_fenced(cluster, servers):
    dead, since = servers.there.host, len(agent_log(servers.here.host))
    cluster.run("pcs", "property", "set", "stonith-enabled=false")
    dead.close()
    wait(lambda: dead.name not in cluster.roles("web1"), "the cluster to give the node up")
    wait_log(servers.here.host, "output is held", len(agent_log(servers.here.host)))
    assert state(servers.here) == "lost"
    assert "goes on alone" not in agent_log(servers.here.host)[since:]

    cluster.run("pcs", "property", "set", "stonith-enabled=true")
    servers.count()
    assert cluster.fenced == [dead.name]
    dead.boot()
    settle(cluster, servers)


def test_death_of_either_qemu(cluster, servers):
    servers.here.host.signal_qemu("web1", "KILL")
    servers.follow()
    settle(cluster, servers)
    servers.there.host.signal_qemu("web1", "KILL")
    servers.count()
    settle(cluster, servers)
    assert cluster.fenced == []


def test_primary_goes_on_once_the_cluster_has_ended_a_standby_out_of_reach(cluster, servers):
    with only_corosync(servers):
        servers.count()
        assert servers.there.state() == "shut off"
        wait_score(cluster, servers.there.host, NEVER)
        assert "no synced standby" in force_promotion(servers.there.host).stderr
    settle(cluster, servers)
    assert (cluster.failures(), cluster.fenced) == ([], [])


def test_standby_that_missed_output_while_out_of_the_cluster_is_never_promoted(cluster, servers):
    """It still has RAM, and says that it is synced."""
    away = servers.there.host
    command(cluster, "standby", away.name)
    wait(lambda: cluster.attribute(away, "master-web1") is None, "the stop")
    servers.sh("specvm protect web1")
    with only_corosync(servers):
        servers.count()
        cluster.run("pcs", "node", "unstandby", away.name)
        wait_score(cluster, away, NEVER)
        assert replication(servers.there)["synced"]
        assert "knows whether it is up to date" in force_promotion(away).stderr
        assert servers.there.state() == "paused"
    settle(cluster, servers)


def test_partition_leaves_one_guest_with_all_that_was_released(cluster, servers):
    servers.write_note("parted")
    with only_corosync(servers):
        servers.here.host.unplug("replication")
        (loser,) = wait_for(lambda: cluster.fenced, "a fence")
        servers.here.host.plug("replication")
    if loser == servers.here.host.name:
        servers.follow()
    servers.count()
    assert servers.note() == "parted"
    servers.there.host.boot()
    settle(cluster, servers)


def test_disable_shuts_the_guest_down_and_enable_boots_it(cluster, servers):
    servers.write_note("stopped")
    command(cluster, "disable")
    wait(lambda: not cluster.roles("web1") and not replication(servers.there), "the stop")
    assert servers.here.virsh("domstate", "--reason") == "shut off (shutdown)"
    command(cluster, "enable")
    servers.here.wait_state("running")
    servers.greet()
    assert servers.note() == "stopped"
    settle(cluster, servers)
    assert cluster.failures() == []


@pytest.mark.parametrize("took_over", [False, True], ids=["protected", "after-a-failover"])
def test_cold_start_boots_the_newest_disks(cluster, servers, took_over):
    """The host with the older ones comes first, and has the cluster to itself for a time."""
    if took_over:
        servers.here.host.close()
        servers.follow()
    servers.write_note(f"newest-{took_over}")
    old, new = servers.there.host, servers.here.host
    for host in servers.hosts:
        host.close()

    old.boot()
    old.run("corosync-cmapctl", "-s", "quorum.cancel_wait_for_all", "u8", "1")
    wait(lambda: cluster.roles("web1") == {old.name: "Unpromoted"}, "its start")
    wait_score(cluster, old, NEVER)
    assert "cannot run here" in force_promotion(old).stderr

    new.boot()
    servers.here.wait_state("running")
    servers.greet()
    assert servers.note() == f"newest-{took_over}"
    settle(cluster, servers)


def test_roles_follow_a_takeover_that_an_arbiter_has_allowed(cluster, servers):
    claims = f"{SHARED}/claims"
    cluster.run("pcs", "property", "set", "maintenance-mode=true")
    # Until its monitors are cancelled, the agent would protect the VM too.
    cluster.run("crm_resource", "--wait")
    servers.sh(f"mkdir {claims}; specvm unprotect web1 --keep-standby")
    servers.sh(f"specvm protect web1 --arbiter {claims} --renew")
    cluster.run("pcs", "property", "set", "maintenance-mode=false")
    settle(cluster, servers)

    servers.here.host.signal_qemu("web1", "KILL")
    servers.follow()
    settle(cluster, servers)
    assert "took over" in servers.here.host.journal("--unit=specvm-supervisor")

    # Without its supervisor, the agent claims.
    servers.there.host.run("systemctl", "stop", "specvm-supervisor")
    session, dead = replication(servers.here)["session"], servers.here.host
    dead.close()
    servers.follow()
    assert servers.here.host.run("cat", f"{claims}/{session}") == "standby"
    dead.boot()
    settle(cluster, servers)
    command(cluster, "move")
    servers.follow()
    settle(cluster, servers)
