# SPDX-License-Identifier: GPL-2.0-or-later
"""What does not go back: the clock and the VM generation ID."""

import time

import pytest

from lab.devices import Args, Serial
from lab.machine import Machine

# Longer than the ACPI timer takes to wrap, and than RAM stays copy-on-write.
LONG = 12


def clocks(vm):
    return [float(seconds) for seconds in vm.agent.call("clocks").split()]


@pytest.mark.parametrize(
    ("kernel_args", "duration"),
    [("", LONG), ("clocksource=hpet nolapic_timer", 3)],
    ids=["apic", "hpet"],
)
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


def test_clocks_move_on_across_a_rollback(talker):
    vm = talker.vm
    read_rtc = "cat /sys/class/rtc/rtc0/since_epoch"
    before, rtc_before = clocks(vm), int(vm.agent.run(read_rtc))
    with vm.speculate() as attempt:
        vm.agent.call("sleep", 2000)
        during, rtc_during = clocks(vm), int(vm.agent.run(read_rtc))
        attempt.fail()
    for old, speculative, new in zip(before, during, clocks(vm), strict=True):
        assert old + 2 <= speculative <= new
    assert rtc_before < rtc_during <= int(vm.agent.run(read_rtc))


def random_number_repeats(vm):
    def draw():
        # The guest learns of a new generation through an interrupt, and then a worker.
        vm.agent.call("sleep", 300)
        return vm.agent.call("random")

    with vm.speculate() as attempt:
        speculative = draw()
        attempt.fail()
    return draw() == speculative


def test_random_numbers_differ_after_a_rollback_with_vmgenid(launch):
    vm = launch(Machine(devices=[Args(["-device", "vmgenid"])]))

    def generation():
        return vm.qmp("query-vm-generation-id")["guid"]

    generations = [generation()]
    vm.begin().commit()
    assert generation() == generations[0]
    for _ in range(8):
        assert not random_number_repeats(vm)
        generations.append(generation())
    assert len(set(generations)) == len(generations)
    assert vm.agent.run("dmesg").count("reseeded due to virtual machine fork") == 8


def test_random_numbers_repeat_without_vmgenid(talker):
    # Now and then the guest reseeds by itself.
    assert any(random_number_repeats(talker.vm) for _ in range(20))
