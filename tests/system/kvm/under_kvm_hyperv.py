# SPDX-License-Identifier: GPL-2.0-or-later
"""Hyper-V's enlightenments, which Linux uses where KVM hides itself. test_kvm.py runs these."""

import re
from contextlib import closing

import pytest

import specvm
from lab.host import wait_for
from lab.machines.devices import Serial
from lab.machines.fork import LabFork
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from tests.support.observe import assert_kernel_is_healthy
from tests.system.kvm.under_kvm import assert_every_cpu_wakes_by_itself, wakeups

# What virt-install gives Windows, but for hv-evmcs, which needs Intel's KVM.
WINDOWS = (
    "qemu64,+rdrand,kvm=off,hv-relaxed,hv-vapic,hv-spinlocks=0x1fff,hv-vpindex,hv-runtime,hv-time,"
    "hv-synic,hv-stimer,hv-stimer-direct,hv-frequencies,hv-tlbflush,hv-ipi,hv-avic"
)
PAGE, OTHER_PAGE = 0x8000000, 0x8001000
CONTROL, MESSAGE_PAGE, END_OF_MESSAGE, FIRST_LINE = 0x40000080, 0x40000083, 0x40000084, 0x40000090
FIRST_TIMER = 0x400000B0
ENABLED, PERIODIC, LINUX_VECTOR, TIMER_EXPIRED = 1, 2, 0xF3, 0x80000010


def machine(cpu=WINDOWS):
    arguments = f"memmap=8K${PAGE:#x} clocksource=hyperv_clocksource_tsc_page"
    return Machine(
        cpus=2, cpu=cpu, devices=[Serial("uart")], modules=["msr"], kernel_args=arguments
    )


class Synic:
    """Of the second vCPU. Linux has timer 0, in direct mode; timer N sends to slot N."""

    def __init__(self, vm, agent=None):
        self._vm, self._agent = vm, agent or vm.agent

    def write(self, *pairs):
        def command(msr, value):
            data = "".join(f"\\{byte:o}" for byte in value.to_bytes(8, "little"))
            place = f"bs=8 seek={msr} oflag=seek_bytes conv=notrunc"
            return f"printf '{data}' | dd of=/dev/cpu/1/msr {place} 2>&-"

        self._agent.run(" && ".join(command(*pair) for pair in pairs))

    def enable(self, page=PAGE):
        self.write((CONTROL, ENABLED), (MESSAGE_PAGE, page | ENABLED))

    def start(self, timer, mode=ENABLED):
        """It expires at once, or every 50 ms."""
        config = FIRST_TIMER + 2 * timer
        self.write(
            (FIRST_LINE + timer, LINUX_VECTOR), (config + 1, 500_000), (config, timer << 16 | mode)
        )
        wait_for(lambda: timer in self.messages(), f"timer {timer}")

    def messages(self, page=PAGE):
        """The slots that have one."""

        def kind(slot):
            command = {"command-line": f"xp /1wx {page + 256 * slot}"}
            return int(self._vm.qmp("human-monitor-command", command).split()[-1], 16)

        return {slot for slot in (1, 2, 3) if kind(slot) == TIMER_EXPIRED}

    def take(self, slot):
        self._agent.run(f"devmem {PAGE + 256 * slot} 32 0")
        self.write((END_OF_MESSAGE, 0))

    def assert_repeats(self, timer):
        def interrupts():
            return re.search(r"HYP: +\d+ +(\d+)", self._agent.run("cat /proc/interrupts"))[1]

        before = interrupts()
        self.take(timer)
        wait_for(lambda: timer in self.messages() and interrupts() != before, "the next message")


@pytest.fixture
def vm(launch):
    vm = launch(machine())
    wakeups(vm)
    return vm


def uptime(vm):
    return float(vm.agent.call("clocks").split()[0])


def test_clock_moves_on_and_direct_timers_fire_after_rollbacks(vm):
    in_use = "cd /sys/devices/system; cat clocksource/*0/current_* clockevents/clockevent1/current*"
    assert vm.agent.run(in_use).split("\n") == ["hyperv_clocksource_tsc_page", "Hyper-V clockevent"]
    for _ in range(10):
        with vm.speculate() as attempt:
            vm.agent.call("on-cpu", 1, "sleep", 300)
            inside = uptime(vm)
            attempt.fail()
        assert inside <= uptime(vm) < inside + 300
    assert_every_cpu_wakes_by_itself(vm)
    assert vm.status().resets == 0
    assert_kernel_is_healthy(vm)


def test_messages_their_page_and_their_timers_go_back(vm):
    synic = Synic(vm)
    with vm.speculate() as attempt:
        synic.enable()
        synic.start(2)
        attempt.fail()
    assert synic.messages() == set()
    synic.enable()
    assert synic.messages() == set()
    synic.start(1)
    synic.start(3, ENABLED | PERIODIC)

    # A reset of the machine clears the page, whether or not the guest has written to it.
    with vm.speculate() as attempt:
        vm.hmp("o /b 0x87 1")
        attempt.fail()
    assert (synic.messages(), vm.status().resets) == ({1, 3}, 1)

    with vm.speculate() as attempt:
        synic.write((FIRST_TIMER + 2 * 3, 0))
        synic.take(1)
        synic.start(2)
        synic.enable(OTHER_PAGE)
        assert (synic.messages(), synic.messages(OTHER_PAGE)) == (set(), {2, 3})
        attempt.fail()
    assert (synic.messages(), synic.messages(OTHER_PAGE)) == ({1, 3}, set())
    synic.assert_repeats(3)
    assert_kernel_is_healthy(vm)


def test_standby_with_another_microcode_has_messages_and_timers(launch, vm, tmp_path):
    standby = launch(incoming(machine(f"{WINDOWS},ucode-rev=2")), booted=False)
    synic = Synic(vm)
    synic.enable()
    synic.start(3, ENABLED | PERIODIC)
    vm.replicate(standby.standby(f"unix:{tmp_path}/link"), link_timeout=600)
    synic.start(1)
    before = uptime(vm)
    # Output leaves once the standby has all that came before it.
    vm.agent.run("echo now >/dev/ttyS1")
    assert vm.channel("uart").receive().strip() == "now"
    vm.kill()
    standby.takeover()
    synic = Synic(standby)
    assert synic.messages() == {1, 3}
    synic.assert_repeats(3)
    assert 0 < uptime(standby) - before < 600
    assert_every_cpu_wakes_by_itself(standby)
    assert_kernel_is_healthy(standby)


def test_points_and_forks_have_messages_and_timers(vm):
    synic = Synic(vm)
    synic.enable()
    synic.start(3, ENABLED | PERIODIC)
    vm.keep("first")
    synic.start(1)
    vm.rewind("first")
    assert synic.messages() == {3}
    synic.assert_repeats(3)
    with vm.racing(1) as race, closing(LabFork(race.forks[0])) as fork:
        Synic(fork.vm, fork.agent).assert_repeats(3)
        Synic(fork.vm, fork.agent).start(2)
        race.adopt(0)
    assert synic.messages() == {2, 3}
    assert_every_cpu_wakes_by_itself(vm)
    assert_kernel_is_healthy(vm)


def test_passthrough_is_rolled_back_and_taken_over(launch, tmp_path):
    """QEMU refuses to migrate such a VM, so it has no saved state to start from."""
    passing = machine("qemu64,+rdrand,kvm=off,hv-passthrough")
    vm, standby = launch(passing, cold=True), launch(incoming(passing), booted=False)
    wakeups(vm)
    synic = Synic(vm)
    synic.enable()
    synic.start(3, ENABLED | PERIODIC)
    with vm.speculate() as attempt:
        synic.start(1)
        attempt.fail()
    lesser = launch(incoming(machine()), booted=False)
    with pytest.raises(specvm.CommandError, match="hv-"):
        vm.replicate(lesser.standby(f"unix:{tmp_path}/lesser"), link_timeout=600)
    vm.replicate(standby.standby(f"unix:{tmp_path}/link"), link_timeout=600)
    vm.kill()
    standby.takeover()
    assert Synic(standby).messages() == {3}
    # KVM gives its own name to this Hyper-V, so Linux ignores it and counts no interrupt.
    Synic(standby).take(3)
    wait_for(lambda: Synic(standby).messages() == {3}, "the next message")
    assert_every_cpu_wakes_by_itself(standby)
