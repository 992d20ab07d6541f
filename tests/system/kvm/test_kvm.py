# SPDX-License-Identifier: GPL-2.0-or-later
"""Speculation under real KVM: this machine's if it has what a test needs, else nested."""

import functools
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from lab.host import REPOSITORY
from lab.hosts.kvm_suite import fill_cache
from lab.hosts.nested import DIRTY_RING, Setting, nested_host, runs_here
from lab.machines.devices import Disk, create_image

pytestmark = [pytest.mark.own_host, pytest.mark.timeout(4 * 3600)]

PORTABLE = Setting()
MODULE = Setting(backend="module")
VHOST = Setting(needs_vhost=True)
WITH_VHOST = "tests/system/kvm/with_vhost.py"

# Rollback, the gate, disks and replication are in under_kvm.py. These are the other features.
SAMPLES = [
    "command/test_cli_libvirt.py::test_try_commits_or_rolls_back",
    "disk/test_xsync.py::test_packets_and_power_off_wait_for_the_disk_too",
    "hints/test_hints.py::test_bystander_answers_while_the_writer_is_held[ipv4]",
    "hints/test_hints.py::test_hints_survive_a_rollback",
    "hints/test_mounts.py::test_reply_to_a_write_without_fsync_waits_for_the_disk[ext4]",
    "display/test_display.py::test_failed_frame_is_never_seen_and_viewers_stay[VGA]",
    "predict/test_predict.py::test_the_same_call_returns_the_real_answer",
    "replication/test_async.py::test_guest_runs_on_without_the_link_and_the_standby_catches_up",
    "replication/test_resync.py::test_after_a_short_loss_only_changed_pages_are_sent",
    "tpm/test_rollback.py::test_sealed_keys_and_measurements_go_back[tpm-crb]",
    "rules/test_rules.py::test_connection_from_within_is_reset_by_a_rollback_and_outlasts_a_commit",
    "verify/test_verify.py::test_marker_in_memory_is_rolled_back_and_the_evidence_kept",
]


def assert_all_passed(report):
    print(report)
    assert re.search(r"= \d+ passed(, \d+ deselected)? in [^\n]*=$", report.strip()), report


def pytest_here(*arguments, setting):
    command = [sys.executable, "-m", "pytest", "-p", "no:xdist", *arguments]
    environment = os.environ | setting.environment
    done = subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, check=False
    )
    return done.stdout


@pytest.fixture(scope="module")
def kvm():
    """kvm(*arguments, setting=...) runs pytest, and all of those tests must pass."""
    with ExitStack() as stack:
        host = functools.cache(lambda: stack.enter_context(filled_host(4096)))

        def kvm(*arguments, setting=PORTABLE):
            if runs_here(setting):
                assert_all_passed(pytest_here("-v", *arguments, setting=setting))
            else:
                assert_pass_in(host(), *arguments, setting=setting)

        yield kvm


def filled_host(*arguments, **options):
    fill_cache()
    return nested_host(*arguments, **options)


def assert_pass_in(host, *arguments, setting=PORTABLE):
    assert_all_passed(host.pytest("-v", *arguments, setting=setting, timeout=4 * 3600))


@pytest.mark.timeout(2700)
def test_rollback_gate_disks_and_takeover_work_under_kvm(kvm):
    kvm("tests/system/kvm/under_kvm.py", WITH_VHOST, "-m", "not thorough", setting=VHOST)


@pytest.mark.thorough
@pytest.mark.timeout(2700)
def test_busy_guest_gets_shared_ram_and_vhost_back(kvm):
    kvm("tests/system/kvm/under_kvm.py", WITH_VHOST, "-m", "thorough", setting=VHOST)


@pytest.mark.thorough
@pytest.mark.timeout(2700)
def test_checkpoints_work_with_the_host_module(kvm):
    kvm(
        "tests/system/kvm/under_kvm.py",
        "tests/qtest/test_timeline.py",
        "-k",
        "asked_for or ram_goes_back and 100 or loaded_as_often or points_and_forks",
        setting=MODULE,
    )


@pytest.mark.thorough
@pytest.mark.timeout(2700)
def test_every_other_feature_works_under_kvm(kvm):
    kvm("-m", "not long", *(f"tests/system/{sample}" for sample in SAMPLES))


@pytest.mark.long
@pytest.mark.parametrize(
    "setting", [PORTABLE, Setting(DIRTY_RING), MODULE], ids=["bitmap", "ring", "module"]
)
def test_each_dirty_log_and_backend_works(kvm, setting):
    kvm("tests/system/kvm/under_kvm.py", setting=setting)


@pytest.mark.thorough
def test_events_in_flight_are_neither_lost_nor_kept(kvm):
    kvm(
        "tests/system/kvm/under_kvm_events.py",
        "tests/system/speculation/test_power.py",
        "-k",
        "under_kvm or triple",
    )


@pytest.mark.thorough
def test_hyper_v_enlightenments_survive_rollbacks_takeovers_and_forks(kvm):
    kvm("tests/system/kvm/under_kvm_hyperv.py")


@pytest.mark.thorough
def test_ram_in_huge_pages_is_rolled_back():
    with filled_host(2048) as host:
        host.run("sh", "-c", "echo 256 >/proc/sys/vm/nr_hugepages")
        host.run("sh", "-c", "mkdir -p /dev/hugepages && mount -t hugetlbfs huge /dev/hugepages")
        assert_pass_in(host, "tests/system/kvm/with_huge_pages.py")


@pytest.mark.long
def test_faults_of_similar_tools_are_absent(kvm):
    kvm("-rP", "tests/system/kvm/under_kvm_long.py", "-k", "not swapped")


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "speculation/test_rollback",
        "speculation/test_nesting",
        "replication/test_speculation",
        "replication/test_takeover",
    ],
    ids=["rollback", "nesting", "replication_speculation", "replication_takeover"],
)
def test_module_backend_passes_the_portable_ones_tests(kvm, name):
    kvm("-m", "not long", f"tests/system/{name}.py", setting=MODULE)


@pytest.mark.long
def test_rollback_works_on_a_host_that_swaps(tmp_path):
    with filled_host(devices=[Disk("swap", create_image(tmp_path / "swap", 512))]) as host:
        host.vm.agent.run("mkswap /dev/vda && swapon /dev/vda")
        assert_pass_in(host, "tests/system/kvm/under_kvm_long.py", "-k", "swapped")


@pytest.mark.long
def test_ksm_merges_pages():
    with filled_host(2048) as host:
        assert_pass_in(host, "tests/system/kvm/with_ksm.py")
