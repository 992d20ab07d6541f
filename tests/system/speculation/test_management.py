# SPDX-License-Identifier: GPL-2.0-or-later
"""Starting, saving and migrating a running guest, and the devices that it ejects."""

from dataclasses import replace

import pytest

from lab.guests.service import Service
from lab.host import wait_for
from lab.hosts.cluster import PATIENT_TIMEOUT_MS, wait_state
from lab.machines.devices import Args, Disk, Nic, create_image
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from lab.machines.state import capture, differences
from lab.machines.vm import qemu_binary
from tests.support.guests.rollback import assert_rollback_works
from tests.support.observe import (
    assert_kernel_is_healthy,
    event_names,
    refusal,
    run_state,
)

ROLLBACKS = 100


def roll_back_often(vm):
    """Leaves committed changes behind too, which a snapshot must not miss."""
    for _ in range(ROLLBACKS):
        with vm.speculate():
            vm.agent.call("dirty", 20)
        with vm.speculate() as attempt:
            vm.agent.call("dirty", 50)
            attempt.fail()


def wait_for_migration(vm, status):
    wait_for(lambda: vm.qmp("query-migrate").get("status") == status, f"a {status} migration")


@pytest.mark.thorough
def test_savevm_and_loadvm_work_after_many_rollbacks(launch, tmp_path):
    disk = Disk("disk", create_image(tmp_path / "disk", 8, "qcow2"), "qcow2")
    vm = launch(Machine(type="pc", devices=[disk]))
    vm.agent.call("hold", 16)
    roll_back_often(vm)
    read_disk = "dd if=/dev/vda bs=4k count=1 iflag=direct 2>&- | head -n 1"

    def write_disk(text):
        vm.agent.run(f"echo {text} | dd of=/dev/vda bs=4k conv=sync,fsync oflag=direct")

    with vm.speculate():
        write_disk("saved")
    memory = vm.agent.call("digest")
    assert vm.hmp("savevm saved") == ""
    assert_rollback_works(vm)

    with vm.speculate():
        write_disk("later")
        vm.agent.call("dirty", 2000)
    assert vm.agent.call("digest") != memory
    assert vm.hmp("loadvm saved") == ""
    assert (vm.agent.call("digest"), vm.agent.run(read_disk)) == (memory, "saved")
    assert_rollback_works(vm)
    assert vm.agent.run(read_disk) == "saved"
    assert_kernel_is_healthy(vm)


def test_live_migration_carries_all_memory_after_many_rollbacks(launch, tmp_path):
    machine = Machine()
    source = launch(machine)
    source.agent.call("hold", 16)
    roll_back_often(source)
    uri = f"unix:{tmp_path / 'socket'}"
    target = launch(replace(machine, devices=[Args(["-S", "-incoming", uri])]), booted=False)
    assert refusal(target.begin)

    source.qmp("migrate", {"uri": uri})
    wait_for_migration(source, "completed")
    wait_for(lambda: run_state(target) == "paused", "the target to load")
    changed = differences(capture(source), capture(target))
    assert [line for line in changed if line.startswith("RAM")] == []
    target.qmp("cont")
    assert_rollback_works(target)


@pytest.mark.thorough
def test_device_that_the_guest_ejects_from_a_pcie_slot_stays_until_the_commit(launch):
    slot = [
        *("-global", "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"),
        *("-device", "pcie-root-port,id=root,slot=9"),
    ]
    vm = launch(Machine(devices=[Args(slot), Nic("net", properties={"bus": "root"})]))
    service = Service(vm, "net")

    def plugged():
        children = vm.qmp("qom-list", {"path": "/machine/peripheral"})
        return "net-nic" in [child["name"] for child in children]

    def eject():
        vm.agent.run("echo 0 >/sys/bus/pci/slots/9/power")
        assert "net" not in vm.agent.run("ls /sys/class/net").split()
        assert plugged()
        assert "DEVICE_DELETED" not in event_names(vm)

    with vm.speculate() as attempt:
        eject()
        attempt.fail()
    assert service.outside.ask("still here") == "still here"
    with vm.speculate():
        vm.agent.call("say", "net", "last words")
        eject()
    wait_for(lambda: not plugged(), "the device to go")
    assert service.outside.receive() == "last words"
    vm.begin().fail()
    assert_kernel_is_healthy(vm)


@pytest.mark.thorough
def test_held_eject_is_dropped_if_replication_begins_before_the_commit(launch):
    machine = Machine(type="pc", devices=[Nic("net", properties={"addr": "9"})])
    vm, standby = launch(machine), launch(incoming(machine), booted=False)
    uri = standby.standby(f"unix:{standby.folder}/link")
    with vm.speculate():
        vm.agent.run("echo 0 >/sys/bus/pci/slots/9/power")
        vm.qmp("speculation-replicate", {"uri": uri, "timeout-ms": PATIENT_TIMEOUT_MS})
    wait_state(vm, "protected")
    assert "net-nic" in [
        each["name"] for each in vm.qmp("qom-list", {"path": "/machine/peripheral"})
    ]
    vm.kill()
    standby.takeover()
    assert_kernel_is_healthy(standby)


@pytest.mark.thorough
def test_vm_can_speculate_before_its_first_instruction(launch):
    vm = launch(Machine(devices=[Args(["-S"])]), booted=False)
    speculation = vm.begin()
    assert speculation.id == 1
    vm.qmp("cont")
    vm.wait_booted()
    vm.agent.run("touch /first-boot")
    speculation.fail()
    vm.wait_booted()
    assert "first-boot" not in vm.agent.run("ls /")


@pytest.mark.thorough
def test_firmware_is_found_through_a_symlink(launch, tmp_path):
    link = tmp_path / "a folder" / "qemu-system-x86_64"
    link.parent.mkdir()
    link.symlink_to(qemu_binary().absolute())
    roms = Args(["-device", "VGA", "-device", "virtio-net-pci"])
    vm = launch(Machine(devices=[roms]), qemu=link)
    assert vm.agent.run("uname") == "Linux"
