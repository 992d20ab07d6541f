# SPDX-License-Identifier: GPL-2.0-or-later
"""Speculation under real KVM: runs other test files in the nested host."""

import re

import pytest
from under_kvm import kvm_machine

from lab.devices import Disk, create_image
from lab.nested import DIRTY_RING, Setting, nested_host

PORTABLE = Setting()
MODULE = Setting(backend="module")


def assert_all_pass(host, *arguments, setting=PORTABLE):
    report = host.pytest("-v", *arguments, setting=setting, timeout=4 * 3600)
    print(report)
    assert re.search(r"= \d+ passed(, \d+ deselected)? in ", report)


@pytest.fixture(autouse=True)
def _inner_initramfs(tmp_path):
    """Built here, where that is quick."""
    kvm_machine(tmp_path).wire(tmp_path)


@pytest.mark.timeout(3600)
def test_speculation_works_under_kvm():
    with nested_host() as host:
        assert_all_pass(host, "tests/under_kvm.py")
        assert_all_pass(host, "tests/under_kvm.py", "-k", "asked_for or goes_back", setting=MODULE)


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("setting", [Setting(DIRTY_RING), MODULE], ids=["ring", "module"])
def test_all_of_it_works_with_the_ring_and_the_module(setting):
    with nested_host() as host:
        assert_all_pass(host, "tests/under_kvm.py", setting=setting)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_rollback_works_where_kvm_shadows_the_guests_page_tables():
    with nested_host(nested_paging=False) as host:
        assert host.run("cat", "/sys/module/kvm_amd/parameters/npt") == "N"
        assert_all_pass(host, "tests/under_kvm.py", "-k", "ram_goes_back or many_rollbacks")


@pytest.mark.long
@pytest.mark.timeout(4 * 3600)
def test_faults_of_similar_tools_are_absent(tmp_path):
    swap = Disk("swap", create_image(tmp_path / "swap", 512))
    with nested_host(devices=[swap]) as host:
        host.vm.agent.run("mkswap /dev/vda && swapon /dev/vda")
        host.vm.agent.run("mount -t cgroup2 cgroup /mnt/sys/fs/cgroup")
        assert_all_pass(host, "-rP", "tests/under_kvm_long.py")


@pytest.mark.long
@pytest.mark.timeout(4 * 3600)
@pytest.mark.parametrize(
    "name", ["rollback", "nesting", "replication_speculation", "replication_takeover"]
)
def test_module_backend_passes_the_portable_ones_tests(name):
    with nested_host(4096) as host:
        assert_all_pass(host, "-m", "not long", f"tests/test_{name}.py", setting=MODULE)
