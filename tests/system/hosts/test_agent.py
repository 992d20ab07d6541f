# SPDX-License-Identifier: GPL-2.0-or-later
"""The resource agent by itself, as the OCF standard has a cluster run it."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support.guests.installed import two_servers

AGENT = [sys.executable, "-c", "from specvm.pacemaker.agent import main; main()"]
CLONE = {"CRM_meta_notify": "true", "CRM_meta_clone_max": "2", "CRM_meta_promoted_max": "1"}
SUCCESS, FAILED, WRONG_HERE, UNIMPLEMENTED, MISCONFIGURED = 0, 1, 2, 3, 6
NOT_RUNNING, PROMOTED, FAILED_PROMOTED = 7, 8, 9


def command(action, resource="vm:0", **parameters):
    variables = [f"OCF_RESKEY_{name}={value}" for name, value in parameters.items()]
    return ["env", f"OCF_RESOURCE_INSTANCE={resource}", *variables, *AGENT, action]


def without_libvirt(action, **options):
    return subprocess.run(command(action, **options), capture_output=True, text=True, check=False)


@pytest.mark.quick
def test_meta_data_needs_nothing_and_describes_a_promotable_clone():
    done = without_libvirt("meta-data", resource="")
    assert done.returncode == SUCCESS
    root = ElementTree.fromstring(done.stdout)
    assert [each.get("name") for each in root.iterfind(".//parameter[@required='1']")] == ["domain"]
    names = {each.get("name") for each in root.iterfind("actions/action")}
    assert names >= {"start", "stop", "promote", "demote", "notify", "validate-all"}
    monitors = root.findall("actions/action[@name='monitor']")
    assert {each.get("role") for each in monitors} == {"Promoted", "Unpromoted"}
    # Pacemaker tells the two apart by it.
    assert len({each.get("interval") for each in monitors}) == 2


@pytest.mark.parametrize(
    ("action", "options", "code", "words"),
    [
        ("migrate_to", {"domain": "web1"}, UNIMPLEMENTED, "use one of"),
        ("validate-all", {}, MISCONFIGURED, "domain=web1"),
        ("validate-all", {"domain": "web1", "resource": "../vm"}, MISCONFIGURED, "must be a name"),
        ("start", {"domain": "web1", **CLONE, "CRM_meta_notify": "false"}, WRONG_HERE, "notify="),
        ("start", {"domain": "web1", **CLONE, "CRM_meta_clone_max": 3}, WRONG_HERE, "clone-max=2"),
    ],
)
def test_wrong_use_is_refused_with_a_reason(action, options, code, words):
    done = without_libvirt(action, **options)
    assert done.returncode == code
    assert done.stderr.startswith("ocf-exit-reason:")
    assert words in done.stderr


def test_roles_of_a_domain_with_no_cluster_to_ask(libvirt, define):
    guest = define("ocf")
    libvirt.specvm("enable", "ocf", "--journal-size", "32M")

    def agent(action, domain="ocf", timeout=120_000, interval=5000):
        meta = {**CLONE, "CRM_meta_timeout": timeout, "CRM_meta_interval": interval}
        return libvirt.attempt(*command(action, domain=domain, **meta))

    assert agent("monitor", domain="nowhere", interval=0).returncode == NOT_RUNNING
    assert agent("start").returncode == SUCCESS
    refused = agent("promote", timeout=0)
    assert (refused.returncode, guest.state()) == (FAILED, "shut off")
    assert "'specvm protect'" in refused.stderr

    guest.virsh("start")
    assert agent("monitor", interval=0).returncode == PROMOTED
    assert (agent("demote").returncode, guest.state()) == (SUCCESS, "paused")
    assert agent("monitor").returncode == SUCCESS
    assert (agent("promote").returncode, guest.state()) == (SUCCESS, "running")
    libvirt.kill_qemu("ocf")
    assert agent("monitor").returncode == FAILED_PROMOTED

    # This guest ignores its power button.
    guest.virsh("start")
    assert (agent("stop", timeout=1000).returncode, guest.state()) == (SUCCESS, "shut off")
    assert agent("monitor").returncode == NOT_RUNNING


@pytest.mark.thorough
def test_node_without_libvirtd_has_nothing_to_stop(libvirt):
    """The cluster would fence it."""
    libvirt.stop_libvirtd()
    try:
        probe, stop = (libvirt.attempt(*command(each, domain="a")) for each in ("monitor", "stop"))
    finally:
        libvirt.start_libvirtd()
    assert (probe.returncode, stop.returncode) == (NOT_RUNNING, SUCCESS)


@pytest.mark.root
@pytest.mark.long
@pytest.mark.downloads
def test_ocf_tester_passes_it(package):
    with two_servers(package) as servers:
        servers.sh("specvm protect web1 --to qemu+ssh://backup/system")
        servers.sh("specvm unprotect web1 --keep-standby")
        parameters = {"domain": "web1", "CRM_meta_timeout": 30_000, **CLONE}
        options = " ".join(f"-o {name}={value}" for name, value in parameters.items())
        shown = servers.sh(f"ocf-tester -n web1 {options} /usr/lib/ocf/resource.d/specvm/domain")
        assert "passed all tests" in shown
        assert "promotable" not in shown
