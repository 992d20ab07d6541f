# SPDX-License-Identifier: GPL-2.0-or-later
"""Power events, and other QMP events that the guest causes, are output too."""

import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lab.host import PATIENCE, wait_for
from lab.machines.booted import restore
from lab.machines.devices import Args, Serial
from lab.machines.machine import Machine
from tests.support.observe import (
    QUIET,
    event_names,
    held_items,
    reboot_guest,
    refusal,
    run_state,
    wait_until_waiting,
)

# The guest's command, the event that tells of it, and the run state that follows.
HALTS = {
    "power-off": ("poweroff -f", "SHUTDOWN", "shutdown"),
    "panic": ("echo c >/proc/sysrq-trigger", "GUEST_PANICKED", "guest-panicked"),
    "suspend": ("echo mem >/sys/power/state", "SUSPEND", "suspended"),
}

# QEMU sends some events at most once a second.
EVENT_THROTTLE = 1.1


def machine(*args):
    devices = Args(
        ["-device", "pvpanic", "-device", "i6300esb", *args], ["pvpanic-mmio", "i6300esb"]
    )
    return Machine(devices=[devices, Serial("port", "virtio")])


def lingering_machine():
    """As libvirt runs it: QEMU stays when the guest has ended."""
    return machine("-no-shutdown", "-action", "panic=pause,watchdog=pause")


@contextmanager
def lingering_guest():
    with restore(lingering_machine()) as vm:
        yield SimpleNamespace(vm=vm)


def guest_events(vm):
    return [name for name in event_names(vm) if not name.startswith("SPECULATION_")]


@pytest.mark.quick
@pytest.mark.parametrize("halt", HALTS)
def test_halt_in_a_failed_speculation_is_never_seen(start_guest, halt):
    vm = start_guest(lingering_guest).vm
    speculation = vm.begin()
    vm.agent.start("sh", HALTS[halt][0])
    assert vm.wait_event("SPECULATION_WAITING").data == {"reasons": ["power-event"]}
    assert vm.status().waiting == ("power-event",)
    assert run_state(vm) == "running"
    assert refusal(vm.begin)

    speculation.fail()
    assert vm.status().waiting == ()
    assert vm.agent.call("echo", "alive") == "alive"
    assert guest_events(vm) == []


@pytest.mark.parametrize(
    ("command", "event"), [("hwclock -w", "RTC_CHANGE"), (": </dev/port2", "VSERPORT_CHANGE")]
)
def test_event_that_the_guest_causes_is_held(start_guest, command, event):
    vm = start_guest(lingering_guest).vm
    with vm.speculate() as attempt:
        vm.agent.run(command)
        assert held_items(vm, "events")
        attempt.fail()
    with vm.speculate():
        vm.agent.run(command)
        time.sleep(EVENT_THROTTLE)
        assert event not in guest_events(vm)
    vm.wait_event(event)
    time.sleep(EVENT_THROTTLE)


@pytest.mark.thorough
def test_watchdog_bite_is_held(launch):
    vm = launch(lingering_machine())

    def starve_watchdog():
        # Opening it starts it, and it stays on when its keeper is killed.
        vm.agent.start("sh", "watchdog -T 1 -t 1000 -F /dev/watchdog")
        wait_for(lambda: held_items(vm, "events") or vm.status().waiting, "the watchdog to bite")
        time.sleep(QUIET)
        assert guest_events(vm) == []
        assert run_state(vm) == "running"

    vm.events()
    with vm.speculate() as attempt:
        starve_watchdog()
        attempt.fail()
    assert vm.agent.call("echo", "alive") == "alive"
    with vm.speculate():
        starve_watchdog()
    vm.wait_event("WATCHDOG")
    wait_for(lambda: run_state(vm) == "watchdog", "the watchdog's action")


@pytest.mark.parametrize("halt", HALTS)
@pytest.mark.thorough_cases("panic", "suspend")
def test_halt_takes_effect_when_the_outermost_speculation_commits(launch, halt):
    command, event, state = HALTS[halt]
    vm = launch(lingering_machine())
    vm.events()
    with vm.speculate():
        with vm.speculate():
            vm.agent.start("sh", command)
            wait_until_waiting(vm, "power-event")
        time.sleep(QUIET)
        assert guest_events(vm) == []
        assert run_state(vm) == "running"
    vm.wait_event(event)
    wait_for(lambda: run_state(vm) == state, f"the VM to be in {state}")
    assert vm.status().waiting == ()


@pytest.mark.parametrize(
    ("command", "args", "kernel_args"),
    [
        ("poweroff -f", [], ""),
        ("reboot -f", ["-no-reboot"], ""),
        # A vCPU reports this kind without QEMU's lock.
        ("reboot -f", ["-no-reboot"], "reboot=t"),
    ],
    ids=["off", "reboot", "triple-fault"],
)
@pytest.mark.thorough_cases("reboot")
def test_qemu_exits_only_after_the_commit_and_the_guests_last_words(
    launch, command, args, kernel_args
):
    vm = launch(replace(machine(*args), kernel_args=kernel_args))
    script = f"echo goodbye >/dev/port2; {command}"
    with vm.speculate() as attempt:
        vm.agent.start("sh", script)
        wait_until_waiting(vm, "power-event")
        attempt.fail()

    speculation = vm.begin()
    vm.agent.start("sh", script)
    wait_until_waiting(vm, "power-event")
    assert vm.channel("port").is_silent(QUIET)
    speculation.commit()
    assert vm.process.wait(PATIENCE) == 0
    assert vm.channel("port").receive() == "goodbye"


@pytest.mark.thorough
def test_reboot_happens_at_once_and_its_event_waits_for_the_commit(launch):
    vm = launch(lingering_machine())
    vm.agent.run("touch /first-boot")
    vm.events()

    def reboot():
        reboot_guest(vm)
        assert held_items(vm, "events")
        assert "first-boot" not in vm.agent.run("ls /")
        assert guest_events(vm) == []

    with vm.speculate() as attempt:
        reboot()
        attempt.fail()
    assert "first-boot" in vm.agent.run("ls /")
    assert guest_events(vm) == []
    with vm.speculate():
        reboot()
    assert "RESET" in guest_events(vm)


@pytest.mark.thorough
def test_event_that_the_guest_causes_in_an_iothread_is_held(launch):
    drive = [
        *("-object", "iothread,id=thread", "-blockdev", "null-co,node-name=cd,read-zeroes=on"),
        *("-device", "virtio-scsi-pci,iothread=thread", "-device", "scsi-cd,drive=cd,id=drive"),
    ]
    vm = launch(Machine(devices=[Args(drive, ["sr_mod", "virtio_scsi"])]))
    vm.events()
    with vm.speculate() as attempt:
        vm.agent.call("eject", "/dev/sr0")
        assert guest_events(vm) == []
        attempt.fail()
    with vm.speculate():
        vm.agent.call("eject", "/dev/sr0")
        assert guest_events(vm) == []
    assert guest_events(vm) == ["DEVICE_TRAY_MOVED"]


@pytest.mark.parametrize(
    ("pressed", "events"),
    [
        ("inside", ["RESET", "SHUTDOWN"]),
        pytest.param("before and inside", ["SHUTDOWN"], marks=pytest.mark.thorough),
        pytest.param("inside and after", ["SHUTDOWN"], marks=pytest.mark.thorough),
    ],
)
def test_reset_event_takes_back_a_power_button_that_was_undone(launch, pressed, events):
    """That event is what keeps libvirt from turning the power-off into a reboot."""
    vm = launch(lingering_machine())

    def press(moment):
        if moment in pressed:
            vm.qmp("system_powerdown")
            vm.wait_event("POWERDOWN")

    press("before")
    with vm.speculate() as attempt:
        press("inside")
        attempt.fail()
    assert guest_events(vm) == []
    press("after")
    vm.agent.start("sh", "poweroff -f")
    wait_for(lambda: run_state(vm) == "shutdown", "the power-off")
    assert guest_events(vm) == [*events, "STOP"]
