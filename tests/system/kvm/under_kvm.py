# SPDX-License-Identifier: GPL-2.0-or-later
"""Tests that need KVM. test_kvm.py runs them for each dirty log and RAM backend."""

import os
import re
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from lab.guests.service import Service
from lab.host import wait_for
from lab.hosts.cluster import frozen
from lab.machines.booted import restore
from lab.machines.devices import Disk, Nic, Serial, create_image
from lab.machines.fork import LabFork
from lab.machines.machine import Machine, default_accelerator
from lab.machines.memory import page_faults
from lab.machines.saved import incoming
from lab.machines.vm import LabVM
from tests.support.domains import read_disk, write_disk
from tests.support.observe import (
    assert_held,
    assert_kernel_is_healthy,
    assert_nothing_more,
    lag_of,
)

# For each vCPU more than its dirty ring holds, so that it fills between two checkpoints.
MANY_PAGES = 3000
# With what "-cpu host" would add of KVM's own features.
CPU = (
    "qemu64,+rdrand,+tsc-deadline,+x2apic,"
    "+kvm-asyncpf-int,+kvm-pv-ipi,+kvm-pv-tlb-flush,+kvm-pv-unhalt"
)


@dataclass
class Guest:
    vm: LabVM
    service: Service
    image: Path


def kvm_machine(folder, cpus=2):
    disk = Disk("disk", create_image(folder / "disk.img", 4))
    return Machine(
        cpus=cpus,
        cpu=CPU,
        devices=[disk, Nic("tcp", forward=[7000]), Serial("uart")],
        speculation={"journal-size": 16 << 20},
    )


@contextmanager
def kvm_guest(cpus=2):
    with TemporaryDirectory() as folder, restore(kvm_machine(Path(folder), cpus)) as vm:
        vm.agent.call("hold", 32)
        service = Service(vm, 7000)
        # Or a speculation could hold the connection's handshake.
        assert service.outside.ask("connected") == "connected"
        yield Guest(vm, service, Path(folder, "disk.img"))


pytestmark = pytest.mark.fresh(guest=kvm_guest)


def dirty_on_both_cpus(vm, pages):
    for cpu in (0, 1):
        vm.agent.call("on-cpu", cpu, "dirty", pages // 2)
    return vm.agent.call("digest")


def read_image(guest):
    return guest.image.read_bytes()[:16].decode()


def wakeups(vm):
    return [int(count) for count in vm.agent.call("sleepers").split()]


def assert_every_cpu_wakes_by_itself(vm):
    """The agent's own work could set a lost timer again, so it is asked only afterwards."""
    before = wakeups(vm)
    time.sleep(2)
    assert all(now >= then + 3 for then, now in zip(before, wakeups(vm), strict=True))


def stolen_ticks(vm):
    return int(vm.agent.run("head -1 /proc/stat").split()[8])


@contextmanager
def spinning(vm, pages=1):
    """A vCPU counts in a vector register and in memory meanwhile, and compares the two."""
    request = vm.agent.start("on-cpu", 1, "spin", pages)
    vm.agent.call("spin-on")
    yield
    vm.agent.call("spin-stop")
    assert vm.agent.result(request) == "agree"


def test_qemu_uses_kvm_with_the_dirty_log_and_backend_that_were_asked_for(guest):
    assert guest.vm.qmp("query-kvm")["enabled"]
    assert guest.vm.status().memory.backend == os.environ["SPECVM_RAM_BACKEND"]
    maps = Path(f"/proc/{guest.vm.process.pid}/maps").read_text()
    # A vCPU's file has its run structure at offset 0, and its dirty ring at page 64.
    offsets = [int(at, 16) for at in re.findall(r"rw-s (\w+) .*kvm-vcpu", maps)]
    assert offsets.count(0) == 2
    assert offsets.count(64 * 4096) == (2 if "dirty-ring" in default_accelerator() else 0)


def test_reply_is_held_until_commit(guest):
    before = guest.service.counter()
    with guest.vm.speculate():
        guest.service.deliver("add")
        assert_held(guest.vm, "tcp", guest.service.outside)
    assert guest.service.outside.receive() == str(before + 1)


def test_connection_goes_on_after_a_failure(guest):
    before = guest.service.counter()
    with guest.vm.speculate() as attempt:
        guest.service.deliver("add")
        assert_held(guest.vm, "tcp", guest.service.outside)
        attempt.fail()
    assert guest.service.outside.receive() == str(before + 1)
    assert_nothing_more(guest.service)
    assert guest.service.counter() == before + 1


@pytest.mark.parametrize("pages", [100, MANY_PAGES])
def test_ram_goes_back_on_failure_and_stays_on_commit(guest, pages):
    vm = guest.vm
    at_outer = dirty_on_both_cpus(vm, pages)
    outer = vm.begin()
    at_inner = dirty_on_both_cpus(vm, pages)
    inner = vm.begin()
    assert len({at_outer, at_inner, dirty_on_both_cpus(vm, pages)}) == 3
    inner.fail()
    assert vm.agent.call("digest") == at_inner
    outer.fail()
    assert vm.agent.call("digest") == at_outer

    with vm.speculate():
        committed = dirty_on_both_cpus(vm, pages)
    with vm.speculate() as attempt:
        assert dirty_on_both_cpus(vm, pages) != committed
        attempt.fail()
    assert vm.agent.call("digest") == committed


def test_disk_goes_back_on_failure_and_reaches_the_image_on_commit(guest):
    vm = guest.vm
    before = write_disk(vm)
    wait_for(lambda: read_image(guest) == before, "the first write to reach the image")
    with vm.speculate() as attempt:
        failed = write_disk(vm)
        assert (read_disk(vm), read_image(guest)) == (failed, before)
        attempt.fail()
    assert read_disk(vm) == before

    with vm.speculate():
        committed = write_disk(vm)
    wait_for(lambda: read_image(guest) == committed, "the commit to reach the image")


@pytest.mark.thorough
def test_points_and_forks_have_ram_disk_time_and_timers(guest):
    vm = guest.vm

    def change(vm):
        return dirty_on_both_cpus(vm, 100), write_disk(vm)

    def assert_is(vm, state):
        assert (vm.agent.call("digest"), read_disk(vm)) == state
        assert lag_of(vm.agent).least < most_lag + 1
        assert_every_cpu_wakes_by_itself(vm)

    vm.agent.call("sleepers")
    most_lag, first = lag_of(vm.agent).most, change(vm)
    vm.keep("first")
    second = change(vm)
    vm.keep("second")
    assert len({first, second, change(vm)}) == 3
    vm.rewind("first")
    assert_is(vm, first)
    vm.rewind("second")
    assert_is(vm, second)

    with vm.racing(1) as race, closing(LabFork(race.forks[0])) as fork:
        assert_is(fork, second)
        with fork.vm.speculate() as attempt:
            change(fork)
            attempt.fail()
        assert fork.agent.call("digest") == second[0]
        won = change(fork)
        race.adopt(0)
    assert_is(vm, won)
    assert guest.service.outside.ask("still there") == "still there"
    assert_kernel_is_healthy(vm)


def test_clock_moves_on_and_timers_fire_after_a_failure(guest):
    vm = guest.vm
    before = vm.agent.call("clocks").split()
    with vm.speculate() as attempt:
        time.sleep(3)
        inside = vm.agent.call("clocks").split()
        attempt.fail()
    after = vm.agent.call("clocks").split()
    for earlier, speculative, later in zip(before, inside, after, strict=True):
        assert float(earlier) + 2 < float(speculative) <= float(later)
    for cpu in (0, 1):
        vm.agent.call("on-cpu", cpu, "sleep", 50)


def test_timers_registers_and_steal_time_are_right_after_rollbacks(guest):
    vm = guest.vm
    assert "tsc_deadline_timer" in vm.agent.run("cat /proc/cpuinfo")
    wakeups(vm)
    stolen, resets = stolen_ticks(vm), vm.status().resets
    started = time.monotonic()
    with spinning(vm):
        for _ in range(10):
            with vm.speculate() as attempt:
                vm.agent.call("spin-on")
                attempt.fail()
    assert_every_cpu_wakes_by_itself(vm)
    assert 0 <= stolen_ticks(vm) - stolen <= 2 * 100 * (time.monotonic() - started)
    assert vm.status().resets == resets


def test_interrupt_between_two_checkpoints_of_a_standing_vm_is_kept(guest):
    vm, line = guest.vm, "enough to fill the FIFO"
    vm.agent.run("(head -n1 </dev/ttyS1 >/tmp/line 2>&1 &) >/dev/null 2>&1; sleep 1")
    vm.qmp("stop")
    with vm.speculate():
        vm.channel("uart").send(line)
        wait_for(lambda: int(vm.hmp("i /b 0x2fd").split("=")[1], 16) & 1, "the UART to have input")
        vm.begin().fail(input="drop")
    vm.qmp("cont")
    wait_for(lambda: vm.agent.run("cat /tmp/line") == line, "the guest to read it", 20)


def test_hot_pages_fault_again_only_where_the_log_cannot_spare_them(guest):
    vm, pages, rounds = guest.vm, 256, 12
    # Inside a speculation only checkpoints read the log, however slow the host is.
    with spinning(vm, pages), vm.speculate():
        for round in range(-3, rounds):
            if round == 0:
                before = page_faults(vm)
            with vm.speculate():
                vm.agent.call("spin-on")
        faults = page_faults(vm) - before
    if default_accelerator() == "kvm" and vm.status().memory.backend == "portable":
        assert faults < pages * rounds / 2
    else:
        assert faults >= pages * rounds


def test_first_speculation_leaves_the_guest_its_mappings(guest):
    vm, pages = guest.vm, 32 * 256
    vm.agent.call("digest")
    with vm.speculate():
        before = page_faults(vm)
        vm.agent.call("digest")
        reading = page_faults(vm) - before
        vm.agent.call("dirty", pages // 4)
        assert page_faults(vm) - before - reading >= pages // 4
    # With the ring they are not given back, and the module's write protection drops them.
    keeps = default_accelerator() == "kvm" and vm.status().memory.backend == "portable"
    assert (reading < pages // 4) == keeps


def test_many_rollbacks_under_disk_load_leave_a_healthy_guest(guest):
    vm = guest.vm
    vm.agent.call("disk-load", "/dev/vda", 64)
    for round in range(20):
        with vm.speculate() as attempt:
            vm.agent.call("sleep", 20)
            if round % 3:
                attempt.fail()
    steps, faults = map(int, vm.agent.call("disk-load-stop").split())
    assert steps > 0
    assert faults == 0
    assert_nothing_more(guest.service)
    assert_kernel_is_healthy(vm)


def test_standby_takes_over_from_a_killed_primary(launch, guest, tmp_path):
    primary, uri = guest.vm, f"unix:{tmp_path / 'link'}"
    standby = launch(incoming(kvm_machine(tmp_path)), booted=False)
    standby.standby(uri)
    primary.replicate(uri, link_timeout=600)
    wakeups(primary)
    spin = primary.agent.start("on-cpu", 1, "spin")
    with primary.speculate() as attempt:
        dirty_on_both_cpus(primary, 100)
        attempt.fail()
    memory = dirty_on_both_cpus(primary, 2 * MANY_PAGES)
    replicated = write_disk(primary)
    counted = int(guest.service.outside.ask("add"))
    before = float(primary.agent.call("clocks").split()[0])
    with frozen(standby):
        guest.service.outside.send("held")
        assert_held(primary, "tcp", guest.service.outside)
        primary.kill()

    standby.takeover()
    assert standby.agent.call("digest") == memory
    assert read_disk(standby) == replicated
    assert standby.connect(7000).ask("add") == str(counted + 1)
    standby.agent.call("spin-on")
    standby.agent.call("spin-stop")
    assert standby.agent.result(spin) == "agree"
    assert_every_cpu_wakes_by_itself(standby)
    assert 0 < float(standby.agent.call("clocks").split()[0]) - before < 300
    assert dirty_on_both_cpus(standby, MANY_PAGES) != memory
    assert_kernel_is_healthy(standby)


@pytest.mark.thorough
def test_busy_guest_loses_no_store_as_its_ram_is_shared_again(guest):
    vm = guest.vm
    with spinning(vm, 6000):
        vm.begin().commit()
        wait_for(lambda: not vm.status().memory.copy_on_write, "RAM to be shared")
        vm.agent.call("spin-on")
    assert_kernel_is_healthy(vm)
