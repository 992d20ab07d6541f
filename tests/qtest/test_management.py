# SPDX-License-Identifier: GPL-2.0-or-later
"""Snapshots, migration and hotplug: refused during a speculation, and intact after one."""

import socket
from contextlib import closing, suppress

import pytest

import specvm
from lab.host import wait_for
from lab.machines.devices import Args, Disk, Nic, Serial, create_image
from lab.network.lines import Frames, Lines
from lab.qtest.guest import bare_guest
from lab.qtest.ports import NetPort, SerialPort
from tests.support.guests.bare import assert_heard_only, assert_held, assert_nothing_more
from tests.support.observe import event_names, open_ids, refusal, run_state

pytestmark = pytest.mark.quick

ACPI_EJECT = 0xAE08


@pytest.fixture
def guest(start_guest, tmp_path):
    """It has been through a rollback."""
    disk = Disk("disk", create_image(tmp_path / "disk", 8, "qcow2"), "qcow2")
    removable = Args(["-device", "virtio-rng-pci,id=removable"])
    devices = disk, removable, Serial("first", "virtio"), Nic("net")
    guest = start_guest(bare_guest, *devices, type="pc", journal_size=16 << 20)
    assert_rollback_works(guest)
    return guest


def assert_rollback_works(guest):
    guest.ram.dirty(20)
    memory = guest.ram.digest()
    with guest.vm.speculate() as attempt:
        guest.ram.dirty(200)
        assert guest.ram.digest() != memory
        attempt.fail()
    assert guest.ram.digest() == memory


def assert_is_gated(guest, name):
    port = guest.ports[name]
    with guest.vm.speculate() as attempt:
        port.deliver("replayed")
        port.say("wrong")
        attempt.fail()
    assert_heard_only(port, "replayed")
    with guest.vm.speculate():
        port.say("right")
        assert_held(guest, name)
    assert port.outside.receive() == "right"


def wait_for_migration(vm, status):
    wait_for(lambda: vm.qmp("query-migrate").get("status") == status, f"a {status} migration")


def concluded_jobs(vm):
    return [job for job in vm.qmp("query-jobs") if job["status"] == "concluded"]


def is_plugged(vm, id):
    return id in [child["name"] for child in vm.qmp("qom-list", {"path": "/machine/peripheral"})]


def eject(guest, id):
    guest.bus.port_out(ACPI_EJECT, 1 << (guest.bus.pci_function(id) >> 3), 4)


def wait_deleted(vm, id):
    while vm.wait_event("DEVICE_DELETED").data.get("device") != id:
        pass


def unplug(guest, id):
    guest.vm.qmp("device_del", {"id": id})
    eject(guest, id)
    wait_deleted(guest.vm, id)


def test_snapshots_are_refused_during_a_speculation(guest):
    vm = guest.vm
    assert vm.hmp("savevm before") == ""
    with vm.speculate():
        guest.ram.dirty(10)
        memory = guest.ram.digest()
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
        assert guest.ram.digest() == memory
    assert "during" not in vm.hmp("info snapshots")


def test_migration_and_speculation_exclude_each_other(guest, tmp_path):
    vm, stream = guest.vm, tmp_path / "stream"
    with vm.speculate() as speculation:
        assert "speculation" in refusal(vm.qmp, "migrate", {"uri": f"file:{stream}"})
        assert not stream.exists()
        assert (open_ids(vm), run_state(vm)) == ([speculation.id], "running")

    # At this rate it would take minutes.
    guest.ram.dirty(4000)
    vm.qmp("migrate-set-parameters", {"max-bandwidth": 100_000})
    vm.qmp("migrate", {"uri": f"file:{stream}"})
    wait_for_migration(vm, "active")
    assert "migrat" in refusal(vm.begin)
    guest.ram.dirty(1000)
    vm.qmp("migrate_cancel")
    wait_for_migration(vm, "cancelled")
    assert_rollback_works(guest)


def test_hotplug_is_refused_during_a_speculation(guest):
    vm = guest.vm
    with vm.speculate():
        assert "speculation" in refusal(vm.qmp, "device_add", {"driver": "virtio-rng-pci"})
        assert "speculation" in refusal(vm.qmp, "device_del", {"id": "removable"})
        assert run_state(vm) == "running"
    unplug(guest, "removable")
    assert_rollback_works(guest)


def test_hotplugged_port_is_gated_and_can_be_unplugged(guest):
    vm, path = guest.vm, guest.vm.folder / "late.sock"
    address = {"type": "unix", "data": {"path": str(path)}}
    backend = {"type": "socket", "data": {"addr": address, "server": True, "wait": False}}
    vm.qmp("chardev-add", {"id": "late", "backend": backend})
    with closing(Lines.unix(path)) as outside:
        vm.qmp("device_add", {"driver": "virtserialport", "id": "port", "chardev": "late", "nr": 5})
        guest.ports["late"] = SerialPort(guest.serial_controller, "late", 5)
        guest.ports["late"].outside = outside
        assert_is_gated(guest, "late")

    vm.qmp("device_del", {"id": "port"})
    wait_deleted(vm, "port")
    vm.qmp("chardev-remove", {"id": "late"})
    assert "late" not in [channel.name for channel in vm.status().channels]
    assert_rollback_works(guest)


def test_hotplugged_nic_is_gated_and_can_be_unplugged(guest):
    vm = guest.vm
    ours, theirs = ({"type": "unix", "path": str(vm.folder / end)} for end in ("ours", "theirs"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as wire:
        wire.bind(ours["path"])
        vm.qmp("netdev_add", {"type": "dgram", "id": "wire", "local": theirs, "remote": ours})
        wire.connect(theirs["path"])
        # With its option ROM, it also brings a RAM block.
        vm.qmp("device_add", {"driver": "virtio-net-pci", "id": "nic", "netdev": "wire"})
        guest.ports["wire"] = NetPort(guest.bus, "wire", "nic")
        guest.ports["wire"].outside = Frames(wire)
        assert_is_gated(guest, "wire")

    unplug(guest, "nic")
    vm.qmp("netdev_del", {"id": "wire"})
    wait_for(lambda: all(each.name != "wire" for each in vm.status().channels), "its channel to go")
    assert_rollback_works(guest)


def test_device_that_the_guest_ejects_stays_until_the_commit(guest):
    vm, nic = guest.vm, guest.ports["net"]

    def eject_in_vain():
        eject(guest, "net-nic")
        guest.bus.settle()
        assert is_plugged(vm, "net-nic")
        assert "DEVICE_DELETED" not in event_names(vm)

    with vm.speculate() as attempt:
        eject_in_vain()
        attempt.fail()
    assert_nothing_more(nic)
    with vm.speculate():
        nic.say("last words")
        eject_in_vain()
    wait_deleted(vm, "net-nic")
    assert nic.outside.receive() == "last words"
    assert_rollback_works(guest)
