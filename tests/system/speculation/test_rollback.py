# SPDX-License-Identifier: GPL-2.0-or-later
"""A failed speculation leaves no trace in RAM, CPUs, devices or disks."""

import pytest

from lab.host import wait_for
from lab.machines.state import capture, differences
from lab.machines.vm import held_items
from tests.support.guests.crowded import BALLOON, UEFI_VARIABLE, crowded_guest
from tests.support.observe import (
    assert_held,
    assert_kernel_is_healthy,
    reboot_guest,
    wait_until_waiting,
)

REPORTING_QUEUE = 3


def use_devices(guest):
    for service in guest.services.values():
        service.deliver("add")
    guest.use_devices()


def unbind_drivers(guest):
    """All but the driver of the agent's own port."""
    guest.write_disks()
    unbound = guest.vm.agent.run(
        "for device in /sys/bus/pci/devices/*; do\n"
        "  if [ -e $device/driver ] && ! [ -e $device/virtio*/virtio-ports ]; then\n"
        "    echo ${device##*/} | tee $device/driver/unbind\n"
        "  fi\n"
        "done"
    )
    assert len(unbound.split()) >= 5


def reboot(guest):
    guest.write_disks()
    reboot_guest(guest.vm)


def panic(guest):
    guest.write_disks()
    guest.vm.agent.start("sh", "echo c >/proc/sysrq-trigger")
    wait_until_waiting(guest.vm, "power-event")


def power_off(guest):
    guest.write_disks()
    guest.vm.agent.start("sh", "poweroff -f")
    wait_until_waiting(guest.vm, "power-event")


def write_uefi_variable(guest):
    # Its attributes say non-volatile, so it goes to the flash.
    guest.vm.agent.run(f"printf '\\7\\0\\0\\0speculative' >{UEFI_VARIABLE}")
    assert "speculative" in guest.vm.agent.run(f"cat {UEFI_VARIABLE}")


def report_free_pages(guest):
    def reports():
        queue = {"path": f"{BALLOON}/virtio-backend", "queue": REPORTING_QUEUE}
        return guest.vm.qmp("x-query-virtio-queue-status", queue)["used-idx"]

    before = reports()
    guest.vm.agent.call("hold", 0)
    wait_for(lambda: reports() != before, "the guest to report free pages")


def inflate_balloon(guest):
    def inflated_pages():
        return int(guest.vm.agent.run("grep balloon_inflate /proc/vmstat").split()[1])

    before = inflated_pages()
    guest.vm.agent.call("hold", 0)
    guest.vm.qmp("balloon", {"value": (guest.machine.memory_mib - 64) << 20})
    wait_for(lambda: inflated_pages() >= before + (64 << 8), "the balloon to inflate")


def roll_back(guest, mischief):
    """Check that nothing differs after the rollback; return what differed before it."""
    vm = guest.vm
    disks = guest.disk_digests()
    vm.qmp("stop")
    checkpoint = capture(vm)
    speculation = vm.begin()
    vm.qmp("cont")
    mischief(guest)
    vm.qmp("stop")
    changed = differences(checkpoint, capture(vm))
    speculation.fail(input="drop")
    assert differences(checkpoint, capture(vm)) == []
    vm.qmp("cont")

    assert guest.disk_digests() == disks
    guest.assert_devices_work()
    assert_kernel_is_healthy(vm)
    return "\n".join(changed)


@pytest.fixture(params=["q35", "pc", "uefi"])
def kind(request):
    return request.param


@pytest.fixture
def guest(start_guest, kind):
    return start_guest(crowded_guest, kind)


@pytest.mark.parametrize("mischief", [use_devices, unbind_drivers, reboot, panic, power_off])
@pytest.mark.thorough_cases(
    "pc-use_devices",
    "pc-unbind_drivers",
    "pc-reboot",
    "pc-panic",
    "pc-power_off",
    "uefi-use_devices",
    "uefi-unbind_drivers",
    "uefi-reboot",
    "uefi-panic",
    "uefi-power_off",
)
def test_whole_state_equals_the_checkpoint_after(guest, mischief):
    changed = roll_back(guest, mischief)
    expected = ["RAM pc.ram", "device cpu", "virtio-blk"]
    if mischief is use_devices:
        expected += ["vga.vram", "/vga#", "virtio-net", "virtio-rng", "virtio-console"]
    for part in expected:
        assert part in changed


def test_devices_work_after_rollbacks_in_the_middle_of_their_work(guest):
    vm = guest.vm
    for disk in guest.disks:
        vm.agent.call("disk-load", disk, 64)
    for round in range(20):
        for service in guest.services.values():
            service.outside.send(f"before {round}")
        speculation = vm.begin()
        for service in guest.services.values():
            service.outside.send(f"during {round}")
        vm.agent.call("sleep", round)
        speculation.fail()
        for service in guest.services.values():
            assert service.outside.receive() == f"before {round}"
            assert service.outside.receive() == f"during {round}"
    written, faults = map(int, vm.agent.call("disk-load-stop").split())
    assert written > 0
    assert faults == 0
    guest.assert_devices_work()


@pytest.mark.thorough_cases("uefi")
def test_every_nic_is_gated(guest):
    with guest.vm.speculate():
        for name in guest.nics:
            guest.services[name].deliver("held")
            assert_held(guest.vm, name, guest.services[name].outside)
    for name in guest.nics:
        assert guest.services[name].outside.receive() == "held"


def test_uefi_variable_is_rolled_back_in_the_flash_and_its_file(start_guest):
    guest = start_guest(crowded_guest, "uefi")
    vm, file = guest.vm, guest.vm.folder / "uefi-variables.fd"
    assert "RAM system.flash1" in roll_back(guest, write_uefi_variable)
    assert "Specvm" not in vm.agent.run("ls /sys/firmware/efi/efivars")

    with vm.speculate():
        vm.agent.run(f"printf '\\7\\0\\0\\0committed' >{UEFI_VARIABLE}")
        assert b"committed" not in file.read_bytes()
    wait_for(lambda: b"committed" in file.read_bytes(), "the variable to reach its file")
    assert b"speculative" not in file.read_bytes()


@pytest.mark.quick
@pytest.mark.parametrize("mischief", [report_free_pages, inflate_balloon])
def test_pages_that_the_balloon_gave_away_come_back(start_guest, mischief):
    guest = start_guest(crowded_guest, "q35")
    guest.vm.agent.call("hold", 96)
    memory = guest.vm.agent.call("digest")
    assert "RAM pc.ram" in roll_back(guest, mischief)
    assert guest.vm.agent.call("digest") == memory
    guest.vm.agent.call("hold", 0)


def test_each_queue_of_a_multi_queue_nic_is_gated(start_guest):
    guest = start_guest(crowded_guest, "q35")
    vm, outside = guest.vm, guest.services["multi"].outside

    def say_on_each_queue(text):
        for cpu in range(2):
            vm.agent.call("on-cpu", cpu, "say", "multi", f"{text} {cpu}")
        wait_for(lambda: held_items(vm, "multi") == 2, "both packets at the gate")
        queues = [each.held_items for each in vm.status().channels if each.name == "multi"]
        assert queues == [1, 1]
        assert_held(vm, "multi", outside)

    with vm.speculate() as attempt:
        say_on_each_queue("wrong")
        attempt.fail()
    with vm.speculate():
        say_on_each_queue("right")
    assert {outside.receive(), outside.receive()} == {"right 0", "right 1"}
