# SPDX-License-Identifier: GPL-2.0-or-later
"""Faults that take a while to show under KVM. test_kvm.py runs these in its long tests."""

import os
import random
import time
from pathlib import Path

import pytest

from lab.host import wait_for
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from lab.programs.tenant import tenant_binary
from tests.support.guests.replicated import counters
from tests.support.observe import assert_kernel_is_healthy
from tests.system.kvm.under_kvm import (
    assert_every_cpu_wakes_by_itself,
    dirty_on_both_cpus,
    kvm_guest,
    kvm_machine,
    wakeups,
)

STALLS = ("soft lockup", "rcu_preempt self-detected", "detected stall", "kthread starved")


@pytest.fixture
def vm(start_guest):
    return start_guest(kvm_guest, 4).vm


def test_sleep_loops_on_four_vcpus_keep_running_after_rollbacks(vm):
    chance = random.Random(1)
    assert len(wakeups(vm)) == 4
    for _ in range(5):
        for _ in range(10):
            with vm.speculate() as attempt:
                time.sleep(chance.uniform(0, 0.25))
                attempt.fail()
        assert_every_cpu_wakes_by_itself(vm)


def test_long_speculation_that_fails_causes_no_lockup_or_stall_warning(vm):
    # Both detectors get less patient, and a busy vCPU gives them something to watch.
    vm.agent.run("""
        echo 10 >/sys/module/rcupdate/parameters/rcu_cpu_stall_timeout
        echo 5 >/proc/sys/kernel/watchdog_thresh
        dmesg -c
    """)
    spin = vm.agent.start("on-cpu", 1, "spin")
    with vm.speculate() as attempt:
        time.sleep(40)
        attempt.fail()
    assert_every_cpu_wakes_by_itself(vm)
    vm.agent.call("spin-stop")
    assert vm.agent.result(spin) == "agree"
    log = vm.agent.run("dmesg")
    assert not [sign for sign in STALLS if sign in log], log
    vm.agent.run("echo 60 >/sys/module/rcupdate/parameters/rcu_cpu_stall_timeout")


def test_vm_inside_the_guest_goes_on_after_rollbacks(launch):
    vendor = "intel" if " vmx" in Path("/proc/cpuinfo").read_text() else "amd"
    files = {"bin/tenant": tenant_binary()}
    vm = launch(Machine(cpu="host", modules=[f"kvm_{vendor}"], files=files))

    def roll_back(times):
        for _ in range(times):
            time.sleep(0.05)
            with vm.speculate() as attempt:
                vm.agent.call("sleep", 20)
                attempt.fail()

    # The first load writes registers that the guest has never used.
    roll_back(1)
    resets = vm.status().resets
    roll_back(3)
    assert vm.status().resets == resets, "having KVM loaded must cost nothing"

    with vm.speculate() as attempt:
        assert vm.agent.run("tenant 1") == "agree"
        attempt.fail()
    vm.agent.run("tenant 0 >/tmp/verdict 2>&1 &")
    wait_for(lambda: vm.agent.run("cat /tmp/verdict"), "the guest's VM")
    roll_back(30)
    vm.agent.run("killall tenant; while pidof tenant; do sleep 0.1; done")
    assert vm.agent.run("cat /tmp/verdict").split() == ["running", "agree"]
    assert vm.status().resets > resets
    assert_kernel_is_healthy(vm)


def clock_offset(vm):
    """Bounds for the guest's monotonic clock minus ours, narrowed by many readings."""
    low, high = float("-inf"), float("inf")
    for _ in range(100):
        before = time.monotonic()
        guest = float(vm.agent.call("clocks").split()[0])
        low, high = max(low, guest - time.monotonic()), min(high, guest - before)
    return low, high


def test_clock_keeps_with_the_hosts_over_20000_epochs(launch, tmp_path):
    primary, standby = (tmp_path / side for side in ("primary", "standby"))
    primary.mkdir()
    standby.mkdir()
    vm, uri = launch(kvm_machine(primary, cpus=1)), f"unix:{tmp_path / 'link'}"
    launch(incoming(kvm_machine(standby, cpus=1)), booted=False).standby(uri)
    low_before, high_before = clock_offset(vm)

    vm.qmp("speculation-replicate", {"uri": uri, "timeout-ms": 600_000, "x-epoch-ms": 1})
    wait_for(lambda: time.sleep(1) or counters(vm)["epochs"] >= 20_000, "the epochs", 7200)
    # A clock that lost each pause would be out by much more than the limit.
    assert counters(vm)["pause-ns"] > 1e9
    vm.unprotect()

    low, high = clock_offset(vm)
    print(f"the offset has moved by {low - high_before:.4f} to {high - low_before:.4f} s")
    assert -0.05 < low - high_before <= high - low_before < 0.05


def test_tasks_that_wait_for_swapped_pages_wake_after_rollbacks(vm):
    """Needs swap on the host, which the nested host has."""

    def announcements():
        return sum(map(int, vm.agent.run("grep HYP: /proc/interrupts").split()[1:5]))

    group = Path(f"/sys/fs/cgroup/specvm-{os.getpid()}")
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+memory")
    group.mkdir()
    (group / "cgroup.procs").write_text(str(vm.process.pid))
    # Pages that the guest touches from now on are this group's.
    vm.agent.call("hold", 96)
    digest, before = dirty_on_both_cpus(vm, 100), announcements()

    (group / "memory.high").write_text("48M")
    for _ in range(3):
        request = vm.agent.start("digest")
        for _ in range(10):
            with vm.speculate() as attempt:
                time.sleep(0.1)
                attempt.fail()
            time.sleep(0.1)
        assert vm.agent.result(request) == digest
    (group / "memory.high").write_text("max")
    assert announcements() > before
    assert_kernel_is_healthy(vm)
