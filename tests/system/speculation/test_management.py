# SPDX-License-Identifier: GPL-2.0-or-later
"""Snapshots, migration and hotplug: refused during a speculation, and intact after many."""

import tempfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import specvm
from lab.guests.service import Service
from lab.host import wait_for
from lab.hosts.cluster import PATIENT_TIMEOUT_MS, wait_state
from lab.machines.booted import restore
from lab.machines.devices import Args, Disk, Nic, create_image
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from lab.machines.state import capture, differences
from lab.network.lines import Lines
from tests.support.observe import (
    assert_held,
    assert_kernel_is_healthy,
    event_names,
    open_ids,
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


def assert_rollback_works(vm):
    memory = vm.agent.call("digest")
    with vm.speculate() as attempt:
        vm.agent.call("dirty", 1000)
        assert vm.agent.call("digest") != memory
        attempt.fail()
    assert vm.agent.call("digest") == memory


def wait_for_migration(vm, status):
    wait_for(lambda: vm.qmp("query-migrate").get("status") == status, f"a {status} migration")


def concluded_jobs(vm):
    return [job for job in vm.qmp("query-jobs") if job["status"] == "concluded"]


def unplug(vm, id):
    vm.qmp("device_del", {"id": id})
    while vm.wait_event("DEVICE_DELETED").data.get("device") != id:
        pass


@contextmanager
def veteran_guest():
    with tempfile.TemporaryDirectory() as folder:
        disk = Disk("disk", create_image(Path(folder) / "disk", 8, "qcow2"), "qcow2")
        removable = Args(["-device", "virtio-rng-pci,id=removable"], ["virtio_net"])
        with restore(Machine(type="pc", devices=[disk, removable])) as vm:
            vm.agent.call("hold", 16)
            roll_back_often(vm)
            yield SimpleNamespace(vm=vm)


@pytest.fixture
def veteran(start_guest):
    """A guest that has been through many rollbacks."""
    return start_guest(veteran_guest).vm


@pytest.mark.thorough
def test_savevm_and_loadvm_work_after_many_rollbacks(veteran):
    vm = veteran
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


def test_snapshots_are_refused_during_a_speculation(veteran):
    vm = veteran
    assert vm.hmp("savevm before") == ""
    with vm.speculate():
        vm.agent.call("dirty", 10)
        memory = vm.agent.call("digest")
        assert "speculation" in vm.hmp("savevm during")
        assert "speculation" in vm.hmp("loadvm before")
        assert run_state(vm) == "running"
        job = {"job-id": "load", "tag": "before", "vmstate": "disk", "devices": ["disk"]}
        with suppress(specvm.CommandError):
            vm.qmp("snapshot-load", job)
            (ended,) = wait_for(lambda: concluded_jobs(vm), "the job to end")
            assert "speculation" in ended["error"]
            vm.qmp("job-dismiss", {"id": "load"})
        assert run_state(vm) == "running"
        assert vm.agent.call("digest") == memory
    assert "during" not in vm.hmp("info snapshots")


def test_migration_and_speculation_exclude_each_other(veteran, tmp_path):
    vm, stream = veteran, tmp_path / "stream"
    with vm.speculate() as speculation:
        assert "speculation" in refusal(vm.qmp, "migrate", {"uri": f"file:{stream}"})
        assert not stream.exists()
        assert (open_ids(vm), run_state(vm)) == ([speculation.id], "running")

    bandwidth = vm.qmp("query-migrate-parameters")["max-bandwidth"]
    vm.qmp("migrate-set-parameters", {"max-bandwidth": 100_000})
    vm.qmp("migrate", {"uri": f"file:{stream}"})
    wait_for_migration(vm, "active")
    assert "migrat" in refusal(vm.begin)
    vm.agent.call("dirty", 1000)
    vm.qmp("migrate_cancel")
    wait_for_migration(vm, "cancelled")
    vm.qmp("migrate-set-parameters", {"max-bandwidth": bandwidth})
    assert_rollback_works(vm)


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


def test_hotplug_is_refused_during_a_speculation(veteran):
    vm = veteran
    with vm.speculate():
        assert "speculation" in refusal(vm.qmp, "device_add", {"driver": "virtio-rng-pci"})
        assert "speculation" in refusal(vm.qmp, "device_del", {"id": "removable"})
        assert vm.agent.call("echo", "alive") == "alive"
    unplug(vm, "removable")
    assert_rollback_works(vm)


def test_hotplugged_port_is_gated_and_can_be_unplugged(veteran, tmp_path):
    vm, path = veteran, tmp_path / "socket"
    address = {"type": "unix", "data": {"path": str(path)}}
    backend = {"type": "socket", "data": {"addr": address, "server": True, "wait": False}}
    vm.qmp("chardev-add", {"id": "late", "backend": backend})
    outside = Lines.unix(path)
    vm.qmp("device_add", {"driver": "virtserialport", "id": "port", "chardev": "late", "nr": 5})
    port = wait_for(lambda: vm.agent.run("find /dev -name 'vport*p5'"), "the port")
    # Linux makes the file before it lists the port, and refuses to open it in between.
    vm.agent.run(f"until (: >{port}) 2>/dev/null; do usleep 10000; done")

    with vm.speculate() as attempt:
        vm.agent.run(f"echo wrong >{port}")
        attempt.fail()
    with vm.speculate():
        vm.agent.run(f"echo right >{port}")
        assert_held(vm, "late", outside)
    assert outside.receive() == "right"
    outside.close()

    unplug(vm, "port")
    vm.qmp("chardev-remove", {"id": "late"})
    assert "late" not in [channel.name for channel in vm.status().channels]
    assert_rollback_works(vm)


def test_hotplugged_nic_is_gated_and_can_be_unplugged(veteran):
    vm = veteran
    forward = [{"str": "tcp:127.0.0.1:0-:7000"}]
    vm.qmp("netdev_add", {"type": "user", "id": "wire", "restrict": True, "hostfwd": forward})
    # With its option ROM, it also brings a RAM block.
    vm.qmp("device_add", {"driver": "virtio-net-pci", "id": "nic", "netdev": "wire"})
    wait_for(lambda: "eth0" in vm.agent.run("ls /sys/class/net"), "the NIC")
    vm.agent.run("ifconfig eth0 10.0.2.15 up")
    service = Service(vm, 7000)
    assert service.outside.ask("add") == "1"

    with vm.speculate() as attempt:
        service.deliver("add")
        assert_held(vm, "wire", service.outside)
        attempt.fail()
    assert service.outside.receive() == "2"

    unplug(vm, "nic")
    vm.qmp("netdev_del", {"id": "wire"})
    wait_for(lambda: all(each.name != "wire" for each in vm.status().channels), "its channel to go")
    assert_rollback_works(vm)


# The machine, the NIC's place, and its slot in the guest.
SLOTS = {
    "acpi": ("pc", [], {"addr": "9"}),
    "pcie": (
        "q35",
        [
            *("-global", "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"),
            *("-device", "pcie-root-port,id=root,slot=9"),
        ],
        {"bus": "root"},
    ),
}


@pytest.mark.parametrize("slot", SLOTS)
@pytest.mark.thorough_cases("pcie")
def test_device_that_the_guest_ejects_stays_until_the_commit(launch, slot):
    type, args, place = SLOTS[slot]
    vm = launch(Machine(type=type, devices=[Args(args), Nic("net", properties=place)]))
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
    type, args, place = next(iter(SLOTS.values()))
    machine = Machine(type=type, devices=[Args(args), Nic("net", properties=place)])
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
