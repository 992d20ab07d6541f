# SPDX-License-Identifier: GPL-2.0-or-later
"""Power events, and other QMP events that the guest causes, are output too."""

import pytest

from lab.host import PATIENCE, wait_for
from lab.machines.devices import Args, Serial
from lab.machines.vm import held_items
from lab.qtest.guest import bare_guest
from tests.support.guests.bare import assert_held, guest_events
from tests.support.observe import run_state, wait_until_waiting

pytestmark = pytest.mark.quick

# As libvirt runs it: QEMU stays when the guest has ended.
LINGER = ["-no-shutdown", "-action", "panic=pause,watchdog=pause"]
ACPI_CONTROL, RESET_CONTROL, PVPANIC, WATCHDOG = 0x604, 0xCF9, 0x505, 0xF000_0000


def powered_guest(args=LINGER):
    devices = Args(["-device", "pvpanic", "-device", "i6300esb,id=watchdog", *args])
    return bare_guest(devices, Serial("port", "virtio"))


def sleep_state(guest, state):
    lpc_bridge = 0x1F << 3
    guest.bus.configure(lpc_bridge, 0x40, 0x601)  # where ACPI's registers are
    guest.bus.configure(lpc_bridge, 0x44, 0x80, 1)  # that they are on
    guest.bus.port_out(ACPI_CONTROL, 1 << 13 | state << 10, 2)


def power_off(guest):
    sleep_state(guest, 0)


def suspend(guest):
    sleep_state(guest, 1)


def panic(guest):
    guest.bus.port_out(PVPANIC, 1)


def reboot(guest):
    guest.bus.port_out(RESET_CONTROL, 6)


def starve_watchdog(guest):
    bus = guest.bus
    bus.enable("watchdog", WATCHDOG)
    for stage in (0, 4):
        for key in (0x80, 0x86):  # to unlock the next write
            bus.store(WATCHDOG + 0xC, key, 2)
        bus.store(WATCHDOG + stage, 500)  # about as many milliseconds
    bus.configure(bus.pci_function("watchdog"), 0x68, 2, 1)
    guest.step_guest_clock(2)


def set_clock(guest):
    hours = 4
    guest.bus.port_out(0x70, hours)
    guest.bus.port_out(0x71, int(not guest.bus.port_in(0x71)))


def close_port(guest):
    guest.ports["port"].set_open(False)


@pytest.mark.parametrize(
    ("halt", "event", "state"),
    [
        (power_off, "SHUTDOWN", "shutdown"),
        (panic, "GUEST_PANICKED", "guest-panicked"),
        (suspend, "SUSPEND", "suspended"),
        (starve_watchdog, "WATCHDOG", "watchdog"),
    ],
)
def test_halt_takes_effect_when_the_outermost_speculation_commits(start_guest, halt, event, state):
    guest = start_guest(powered_guest)
    vm = guest.vm

    def assert_is_unseen():
        assert (guest_events(guest), run_state(vm)) == ([], "running")

    with vm.speculate() as attempt:
        halt(guest)
        wait_until_waiting(vm, "power-event")
        attempt.fail()
    assert_is_unseen()
    assert vm.status().waiting == ()

    with vm.speculate():
        with vm.speculate():
            halt(guest)
            wait_until_waiting(vm, "power-event")
        assert_is_unseen()
    vm.wait_event(event)
    wait_for(lambda: run_state(vm) == state, f"the VM to be in {state}")
    assert vm.status().waiting == ()


@pytest.mark.parametrize(
    ("cause", "event"),
    [(set_clock, "RTC_CHANGE"), (close_port, "VSERPORT_CHANGE"), (reboot, "RESET")],
)
def test_event_that_the_guest_causes_is_held(start_guest, cause, event):
    guest = start_guest(powered_guest)
    guest_events(guest)
    with guest.vm.speculate() as attempt:
        cause(guest)
        assert guest_events(guest) == []
        assert held_items(guest.vm, "events")
        attempt.fail()
    with guest.vm.speculate():
        cause(guest)
        assert guest_events(guest) == []
    assert event in guest_events(guest)


@pytest.mark.parametrize(("end", "args"), [(power_off, []), (reboot, ["-no-reboot"])])
def test_qemu_exits_only_after_the_commit_and_the_guests_last_words(start_guest, end, args):
    guest = start_guest(powered_guest, args)
    for ending in ("fail", "commit"):
        speculation = guest.vm.begin()
        guest.ports["port"].say(ending)
        end(guest)
        wait_until_waiting(guest.vm, "power-event")
        assert_held(guest, "port")
        getattr(speculation, ending)()
    assert guest.vm.process.wait(PATIENCE) == 0
    assert guest.ports["port"].outside.receive() == "commit"


@pytest.mark.parametrize(
    ("pressed", "events"),
    [
        ("inside", ["RESET", "SHUTDOWN"]),
        ("before and inside", ["SHUTDOWN"]),
        ("inside and after", ["SHUTDOWN"]),
    ],
)
def test_reset_event_takes_back_a_power_button_that_was_undone(start_guest, pressed, events):
    """That event is what keeps libvirt from turning the power-off into a reboot."""
    guest = start_guest(powered_guest)
    vm = guest.vm

    def press(moment):
        if moment in pressed:
            vm.qmp("system_powerdown")
            vm.wait_event("POWERDOWN")

    press("before")
    with vm.speculate() as attempt:
        press("inside")
        attempt.fail()
    assert guest_events(guest) == []
    press("after")
    power_off(guest)
    wait_for(lambda: run_state(vm) == "shutdown", "the power-off")
    assert guest_events(guest) == [*events, "STOP"]
