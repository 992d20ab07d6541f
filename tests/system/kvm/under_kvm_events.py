# SPDX-License-Identifier: GPL-2.0-or-later
"""Checkpoints and rollbacks of a vCPU with an event in flight. test_kvm.py runs these."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.host import wait_for
from lab.machines import ptrace
from lab.machines.machine import Machine
from tests.support.observe import assert_kernel_is_healthy
from tests.system.kvm.under_kvm import kvm_guest

KVM_SET_VCPU_EVENTS = 0x4040AEA0
HV_REENLIGHTENMENT_CONTROL = 0x40000106
ONLINE = "/sys/devices/system/cpu/cpu1/online"


@pytest.fixture
def vm(start_guest):
    return start_guest(kvm_guest).vm


def test_exception_in_flight_is_the_checkpoints_own(vm):
    """A pause finds a page fault in flight about every other time."""
    load, resets = vm.agent.start("on-cpu", 1, "fault-load"), vm.status().resets
    for _ in range(100):
        with vm.speculate() as attempt:
            vm.agent.call("echo")
            attempt.fail()
        vm.agent.call("echo")
    vm.agent.call("events-stop")
    assert vm.agent.result(load) == "0"
    assert vm.status().resets == resets
    assert_kernel_is_healthy(vm)


@pytest.mark.parametrize(("then", "now"), [(0, 1), (1, 0), (1, 1)])
def test_rollback_enters_and_leaves_smm(vm, then, now):
    def is_in_smm():
        return int(re.search(r"SMM=(\d)", vm.hmp("info registers 0"))[1])

    def stop_where(smm):
        def attempt():
            vm.qmp("cont")
            vm.agent.call("echo")
            vm.qmp("stop")
            return is_in_smm() == smm

        wait_for(attempt, f"a moment with SMM={smm}")

    load = vm.agent.start("on-cpu", 0, "smi-load")
    stop_where(then)
    speculation = vm.begin()
    stop_where(now)
    speculation.fail()
    assert is_in_smm() == then
    vm.qmp("cont")
    vm.agent.call("events-stop")
    vm.agent.result(load)
    assert_kernel_is_healthy(vm)


@pytest.mark.parametrize("checkpoint_between", [False, True])
def test_vcpu_that_is_slow_to_be_written_back_loses_no_init(vm, checkpoint_between):
    vm.agent.run(f"echo 0 >{ONLINE}; dmesg -c")
    thread = vm.qmp("query-cpus-fast")[1]["thread-id"]
    outer = vm.begin()
    with ThreadPoolExecutor() as pool:
        with ptrace.stopped(thread) as vcpu:
            # A checkpoint writes a vCPU back only if it has an event. Any other reading does.
            reading = pool.submit(vm.hmp, "info registers -a")
            vcpu.run_until_ioctl(KVM_SET_VCPU_EVENTS)
            reading.result()
            online = vm.agent.start("sh", f"echo 1 >{ONLINE}")
            # Linux says so, and sends the INIT and its SIPIs within some milliseconds.
            vm.agent.run("until dmesg | grep -q 'Booting Node'; do :; done; sleep 0.5")
            if checkpoint_between:
                second = pool.submit(vm.begin)
                wait_for(vcpu.has_pending_signal, "the next pause")
        if checkpoint_between:
            second.result().fail()
    outer.commit()
    vm.agent.result(online)
    assert vm.agent.run("nproc") == "2"


def test_guest_that_expects_hyper_v_reenlightenment_is_rolled_back(launch):
    """QEMU refuses to migrate such a guest unless its TSC frequency is fixed."""
    vm = launch(Machine(cpu="qemu64,+rdrand,hv-reenlightenment", modules=["msr"]))
    place = f"bs=8 count=1 seek={HV_REENLIGHTENMENT_CONTROL} oflag=seek_bytes conv=notrunc"
    vm.agent.run(rf"printf '\360\0\1\0\0\0\0\0' | dd of=/dev/cpu/0/msr {place}")
    vm.begin().fail()
    assert vm.agent.call("echo", "alive") == "alive"
