# SPDX-License-Identifier: GPL-2.0-or-later
"""Power events of a running guest. tests/qtest/test_power.py has the further cases."""

import pytest

from lab.host import PATIENCE, wait_for
from lab.machines.devices import Args, Serial
from lab.machines.machine import Machine
from lab.machines.vm import held_items
from tests.support.guests.talker import talker_guest
from tests.support.observe import (
    assert_nothing_more,
    event_names,
    reboot_guest,
    refusal,
    run_state,
    wait_until_waiting,
)
from tests.support.sentinels import assert_silent

HALTS = {
    "power-off": "poweroff -f",
    "panic": "echo c >/proc/sysrq-trigger",
    "suspend": "echo mem >/sys/power/state",
}

# As libvirt runs it: QEMU stays when the guest has ended.
LINGERING = Machine(
    devices=[
        Args(["-device", "pvpanic", "-no-shutdown", "-action", "panic=pause"], ["pvpanic-mmio"]),
        Serial("port", "virtio"),
    ]
)


def guest_events(vm):
    return [name for name in event_names(vm) if not name.startswith("SPECULATION_")]


@pytest.mark.quick
@pytest.mark.parametrize("halt", HALTS)
def test_halt_in_a_failed_speculation_is_never_seen(launch, halt):
    vm = launch(LINGERING)
    vm.events()
    speculation = vm.begin()
    vm.agent.start("sh", HALTS[halt])
    assert vm.wait_event("SPECULATION_WAITING").data == {"reasons": ["power-event"]}
    assert vm.status().waiting == ("power-event",)
    assert run_state(vm) == "running"
    assert refusal(vm.begin)

    speculation.fail()
    assert vm.status().waiting == ()
    assert vm.agent.call("echo", "alive") == "alive"
    assert guest_events(vm) == []


def test_qemu_exits_after_a_triple_fault_only_on_commit_and_after_the_guests_last_words(launch):
    """A vCPU reports this kind of reset without QEMU's lock."""
    vm = launch(LINGERING)
    vm.qmp("set-action", {"reboot": "shutdown", "shutdown": "poweroff"})
    script = "echo triple >/sys/kernel/reboot/type && echo goodbye >/dev/port2 && reboot -f"
    with vm.speculate() as attempt:
        vm.agent.start("sh", script)
        wait_until_waiting(vm, "power-event")
        attempt.fail()

    speculation = vm.begin()
    vm.agent.start("sh", script)
    wait_until_waiting(vm, "power-event")
    assert_silent(vm, vm.channel("port"))
    speculation.commit()
    assert vm.process.wait(PATIENCE) == 0
    assert vm.channel("port").receive() == "goodbye"


@pytest.mark.thorough
def test_reboot_happens_at_once_and_its_event_waits_for_the_commit(launch):
    vm = launch(LINGERING)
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


@pytest.mark.fresh(guest=talker_guest)
def test_operators_reset_inside_a_speculation_is_rolled_back(guest):
    vm = guest.vm
    memory = vm.agent.call("digest")
    with vm.speculate() as attempt:
        vm.qmp("system_reset")
        wait_for(lambda: held_items(vm, "events"), "the reset")
        attempt.fail()
    assert vm.agent.call("digest") == memory
    for service in guest.services.values():
        assert_nothing_more(service)
