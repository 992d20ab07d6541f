# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest's clocks and timers go on through a rollback, however long the speculation was."""

import time

import pytest

from lab.host import wait_for
from lab.machines.devices import Serial
from lab.machines.machine import Machine, uses_kvm
from tests.support.guests.talker import talker_guest
from tests.support.observe import assert_kernel_is_healthy, wait_until_waiting

pytestmark = pytest.mark.fresh(guest=talker_guest)

# Longer than the ACPI timer takes to wrap, and than RAM stays copy-on-write.
LONG = 12
CLOCK_IN_USE = "cat /sys/devices/system/clocksource/clocksource0/current_clocksource"


def clocks(vm):
    return [float(seconds) for seconds in vm.agent.call("clocks").split()]


@pytest.mark.parametrize(
    ("kernel_args", "duration"),
    [("", LONG), ("clocksource=hpet nolapic_timer", 3)],
    ids=["apic", "hpet"],
)
@pytest.mark.thorough
def test_idle_guests_timers_fire_after_a_long_speculation_fails(launch, kernel_args, duration):
    port = Serial("ticks", "virtio")
    vm = launch(Machine(cpus=2, interleave=True, devices=[port], kernel_args=kernel_args))
    ticks = vm.channel("ticks")
    vm.agent.start("sh", "n=0; while sleep 0.5; do echo $((n += 1)); done >/dev/port2")
    assert ticks.receive() == "1"

    speculation = vm.begin()
    time.sleep(duration)
    before = list(iter(lambda: ticks.receive(0), None))
    assert vm.status().held_bytes > 0
    speculation.fail()
    # Nothing is sent to the guest from here on, because that would wake it.
    first = len(before) + 2
    assert [ticks.receive() for _ in range(3)] == [str(first + n) for n in range(3)]


def test_clocks_move_on_across_a_rollback(guest):
    vm = guest.vm
    # Until then Linux may read the HPET, and such a guest makes up the time in steps.
    wait_for(lambda: vm.agent.run(CLOCK_IN_USE) != "tsc-early", "the TSC's calibration")
    read_rtc = "cat /sys/class/rtc/rtc0/since_epoch"
    before, rtc_before = clocks(vm), int(vm.agent.run(read_rtc))
    with vm.speculate() as attempt:
        vm.agent.call("sleep", 1100)
        during, rtc_during = clocks(vm), int(vm.agent.run(read_rtc))
        attempt.fail()
    for old, speculative, new in zip(before, during, clocks(vm), strict=True):
        assert old + 1.1 <= speculative <= new
    assert rtc_before < rtc_during <= int(vm.agent.run(read_rtc))


def clock_lag(vm):
    """How far the guest's monotonic clock is behind ours: at least, and at most."""
    before = time.monotonic()
    guest = clocks(vm)[0]
    return before - guest, time.monotonic() - guest


def machine_with_clock(source, **options):
    hpet = "on" if source == "hpet" else "off"
    return Machine(f"q35,hpet={hpet}", kernel_args=f"clocksource={source}", **options)


def boot_with_clock(launch, source, **options):
    vm = launch(machine_with_clock(source, **options))
    assert vm.agent.run(CLOCK_IN_USE) == source
    return vm


@pytest.mark.skipif(uses_kvm(), reason="a guest of KVM has kvmclock, which does not wrap")
@pytest.mark.parametrize(
    ("source", "duration", "meanwhile"),
    [
        ("acpi_pm", 5, "idles"),
        pytest.param("acpi_pm", LONG, "spins", marks=pytest.mark.thorough),
        pytest.param("acpi_pm", LONG, "powers off", marks=pytest.mark.thorough),
        pytest.param("acpi_pm", 180, "idles", marks=pytest.mark.long),
        pytest.param("hpet", 50, "idles", marks=pytest.mark.long),
    ],
)
def test_clock_that_wraps_loses_no_time_in_a_rollback(launch, source, duration, meanwhile):
    vm = boot_with_clock(launch, source)
    if meanwhile == "spins":
        vm.agent.start("spin")
    least_before, most_before = clock_lag(vm)
    with vm.speculate(deadline=2 * duration + 60) as attempt:
        if meanwhile == "powers off":
            vm.agent.start("sh", "poweroff -f")
        time.sleep(duration)
        attempt.fail()
    # The shortest wrap, and so the least loss, is 4.7 s.
    wait_for(lambda: clock_lag(vm)[1] < most_before + 1, "the clock to be right")
    assert clock_lag(vm)[1] > least_before - 2
    vm.agent.call("sleep", 100)
    assert_kernel_is_healthy(vm)


@pytest.mark.thorough
@pytest.mark.skipif(uses_kvm(), reason="a guest of KVM has kvmclock, which does not wrap")
def test_clock_that_wraps_loses_no_time_while_the_vm_waits(launch):
    vm = boot_with_clock(launch, "acpi_pm", speculation={"layer-limit": 4 << 20})
    vm.agent.call("hold", 16)
    _, lag_before = clock_lag(vm)
    with vm.speculate():
        vm.agent.call("dirty", 4096)
        with vm.speculate():
            wait_until_waiting(vm, "layer-limit")
            time.sleep(LONG)
    wait_for(lambda: clock_lag(vm)[1] < lag_before + 1, "the clock to be right")


@pytest.mark.thorough
@pytest.mark.skipif(uses_kvm(), reason="a guest of KVM has kvmclock, which does not wrap")
def test_clock_that_wraps_loses_no_time_in_a_late_takeover(launch_cluster):
    pair = launch_cluster(machine_with_clock("acpi_pm"))
    standby = pair.protect()
    _, lag_before = clock_lag(pair.primary)
    pair.primary.kill()
    time.sleep(LONG)
    standby.qmp("speculation-takeover")
    wait_for(lambda: clock_lag(standby)[1] < lag_before + 2, "the clock to be right")
