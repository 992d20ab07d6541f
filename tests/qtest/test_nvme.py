# SPDX-License-Identifier: GPL-2.0-or-later
"""What an NVMe controller keeps for itself goes back with a rollback, and reaches a standby."""

import random
from dataclasses import replace

import pytest

from lab.host import LabError, wait_for
from lab.machines.devices import Args, Disk, Serial, create_image
from lab.machines.saved import incoming, load, save
from lab.qtest.guest import BareGuest, BareMachine, bare_guest
from lab.qtest.nvme import Nvme
from tests.support.guests.bare import assert_held
from tests.support.guests.historic import Historic

GET_LOG, IDENTIFY, SET_FEATURE, GET_FEATURE, AWAIT_EVENT, ATTACH, FORMAT = 2, 6, 9, 10, 12, 21, 128
TEMPERATURE, ERROR_RECOVERY, WRITE_CACHE, EVENTS = 4, 5, 6, 11
HEALTH_LOG, CHANGES_LOG, KEEP_EVENT = 2, 4, 1 << 15
DELETE_QUEUE, FLUSH = 0, 0
TOO_HOT = 0x020101
EJECT_SLOTS = 0xAE08


def nvme(folder, name="disk"):
    return Disk("d", create_image(folder / name, 1), bus="nvme")


@pytest.fixture
def guest(start_guest, tmp_path):
    return start_guest(bare_guest, nvme(tmp_path), journal_size=16 << 20)


def settings(disk):
    admin = disk.admin
    features = (TEMPERATURE, WRITE_CACHE, EVENTS)
    logs = (HEALTH_LOG, CHANGES_LOG)
    return {
        **{each: admin.send(GET_FEATURE, [each]).result() for each in features},
        "recovery": admin.send(GET_FEATURE, [ERROR_RECOVERY], nsid=1).result(),
        "namespace": admin.send(IDENTIFY, [0], 4096, 1).wait(),
        "logs": [
            admin.send(GET_LOG, [127 << 16 | KEEP_EVENT | each], 512, 0xFFFFFFFF).wait()
            for each in logs
        ],
    }


def overheat(disk):
    disk.admin.send(SET_FEATURE, [EVENTS, 0xFF]).wait()
    disk.admin.send(SET_FEATURE, [TEMPERATURE, 1]).wait()


def detach_and_attach(disk):
    for selection in (1, 0):
        disk.admin.send(ATTACH, [selection], b"\1\0\0\0".ljust(4096, b"\0"), 1).wait()


CHANGES = {
    "write": lambda disk: disk.write(0, b"wrong", fua=True),
    "features": overheat,
    "write-cache": lambda disk: disk.admin.send(SET_FEATURE, [WRITE_CACHE, 0]).wait(),
    "recovery": lambda disk: disk.admin.send(SET_FEATURE, [ERROR_RECOVERY, 7], nsid=1).wait(),
    "format": lambda disk: disk.admin.send(FORMAT, [4], nsid=1).wait(),
    "attach": detach_and_attach,
}


@pytest.mark.quick
def test_all_that_the_guest_can_change_goes_back(guest):
    vm, disk = guest.vm, guest.disks["d"]
    disk.write(0, b"right")
    for name, change in CHANGES.items():
        before = settings(disk)
        with vm.speculate() as attempt:
            change(disk)
            assert settings(disk) != before, name
            attempt.fail()
        assert settings(disk) == before, name
        assert disk.read(0).startswith(b"right")
    for end in (disk.shut_down, disk.disable):
        with vm.speculate() as attempt:
            end()
            attempt.fail()
        assert disk.read(0).startswith(b"right")
    assert vm.status().resets == 0


def leave_work_undone(guest):
    """Returns what checks that each command is completed once, after which it can run again."""
    disk, event = guest.disks["d"], guest.disks["d"].admin.send(AWAIT_EVENT)
    for sector in range(20):
        disk.write(512 * sector, bytes([sector]) * 512)
    reads = [disk.start_read(512 * sector) for sector in range(20)]

    def finish():
        assert [each.wait()[0] for each in reads] == list(range(20))
        assert not event.is_done()
        overheat(disk)
        assert event.result() == TOO_HOT

    return finish


def test_commands_that_await_an_event_or_room_for_their_completion_go_back(guest):
    finish = leave_work_undone(guest)
    for reset in (False, True):
        with guest.vm.speculate() as attempt:
            finish()
            if reset:
                guest.bus.port_out(0x87, 1)  # of the ISA DMA controller, which is not exempt
            attempt.fail()
        assert guest.vm.status().resets == reset
    finish()


def test_event_that_awaits_a_command_goes_back(guest):
    disk = guest.disks["d"]
    overheat(disk)
    for _ in range(2):
        with guest.vm.speculate() as attempt:
            assert disk.admin.send(AWAIT_EVENT).result() == TOO_HOT
            attempt.fail()


def test_stopped_vm_takes_no_command_until_it_runs(guest):
    guest.vm.qmp("stop")
    write = guest.disks["d"].start_write(0, b"late")
    guest.bus.settle()
    guest.vm.begin().fail()
    guest.bus.settle()
    assert not write.is_done()
    guest.vm.qmp("cont")
    write.wait()


@pytest.mark.parametrize("way", ["takeover", "migration"])
def test_undone_work_moves_to_another_qemu(launch, tmp_path, way):
    machine = BareMachine(devices=[nvme(tmp_path)], speculation={"journal-size": 16 << 20})
    first = launch(machine, booted=False)
    guest = BareGuest(first, machine.devices)
    finish = leave_work_undone(guest)
    if way == "migration":
        save(first, tmp_path / "state")
        first.quit()
        second = launch(incoming(machine), booted=False)
        load(second, tmp_path / "state")
    else:
        second = launch(incoming(replace(machine, devices=[nvme(tmp_path, "copy")])), booted=False)
        first.replicate(second.standby(f"unix:{tmp_path}/link"), link_timeout=600)
        first.kill()
        second.takeover()
    guest.bus.follow(second.channel("qtest"))
    finish()
    assert guest.disks["d"].read(512 * 19)[0] == 19


def test_points_and_forks_have_the_disk_as_it_was(tmp_path):
    with Historic(tmp_path, nvme(tmp_path), formats=()).start() as root:
        root.change(random.Random(0))
        first = root.keep("first")
        root.change(random.Random(1))
        assert root.contents().disks != first.disks
        root.fork(root, "first").assert_is(first)
        root.vm.rewind("first")
        root.assert_is(first)


DURABLE = {
    "flush": lambda disk: (disk.write(0, b"kept"), disk.flush()),
    "fua": lambda disk: disk.write(0, b"kept", fua=True),
    "shutdown": lambda disk: (disk.write(0, b"kept"), disk.shut_down()),
}


@pytest.mark.parametrize("how", [*DURABLE, "control"])
def test_output_waits_until_what_was_flushed_is_durable(start_guest, storage, how):
    disk = nvme(storage.path)
    storage.settle()
    guest = start_guest(bare_guest, disk, Serial("uart"), storage, xsync=True, journal_size=1 << 20)
    uart = guest.ports["uart"]
    with storage.stalled_syncs():
        DURABLE.get(how, lambda disk: disk.write(0, b"lost"))(guest.disks["d"])
        uart.say("done")
        if how == "control":
            assert uart.outside.receive() == "done"
            return
        assert_held(guest, "uart")
    assert uart.outside.receive() == "done"


@pytest.mark.parametrize("fua", [True, False], ids=["fua", "control"])
def test_fua_write_survives_a_power_cut(start_guest, storage, fua):
    disk = nvme(storage.path)
    storage.settle()
    guest = start_guest(bare_guest, disk, storage, journal_size=1 << 20)
    guest.disks["d"].write(0, b"kept", fua)
    storage.power_off()
    guest.vm.kill()
    storage.power_on(seed=0, keep=0.0)
    assert disk.source.read_bytes().startswith(b"kept") == fua


def test_monitor_answers_while_a_shutdown_finds_the_storage_stalled(start_guest, storage):
    disk = nvme(storage.path)
    storage.settle()
    guest = start_guest(bare_guest, disk, Serial("uart"), storage, journal_size=1 << 20)
    guest.disks["d"].write(0, b"kept")
    with storage.stalled_syncs():
        guest.disks["d"].shut_down()
        guest.ports["uart"].say("done")
        assert_held(guest, "uart")
    assert guest.ports["uart"].outside.receive() == "done"


def test_monitor_answers_while_a_deleted_queue_finds_the_storage_stalled(start_guest, storage):
    """Linux does so when a flush has timed out."""
    image = nvme(storage.path)
    storage.settle()
    guest = start_guest(bare_guest, image, Serial("uart"), storage, journal_size=1 << 20)
    disk = guest.disks["d"]
    disk.write(0, b"kept")
    with storage.stalled_syncs():
        flush = disk.io.send(FLUSH, nsid=1)
        guest.bus.settle()
        assert not flush.is_done()
        disk.admin.send(DELETE_QUEUE, [1]).wait()
        guest.ports["uart"].say("done")
        assert_held(guest, "uart")
    assert guest.ports["uart"].outside.receive() == "done"


def test_namespaces_that_are_devices_go_back_too(start_guest, tmp_path):
    image = create_image(tmp_path / "disk", 1)
    options = f"-blockdev file,node-name=d,filename={image} -device nvme,id=c,serial=1"
    guest = start_guest(bare_guest, Args([*options.split(), "-device", "nvme-ns,drive=d"]))
    disk = Nvme(guest.bus, "c")
    disk.write(0, b"right")
    with guest.vm.speculate() as attempt:
        disk.write(0, b"wrong")
        disk.admin.send(ATTACH, [1], b"\1\0\0\0".ljust(4096, b"\0"), 1).wait()
        with pytest.raises(LabError, match="failed a command"):
            disk.read(0)
        attempt.fail()
    assert disk.read(0).startswith(b"right")


@pytest.mark.parametrize("namespace", [False, True])
def test_controller_that_was_rolled_back_is_unplugged_whole(launch, tmp_path, namespace):
    disk = ["-blockdev", f"file,node-name=d,filename={create_image(tmp_path / 'disk', 1)}"]
    disk += ["-device", "nvme,id=c,serial=1" + ("" if namespace else ",drive=d")]
    disk += ["-device", "nvme-ns,drive=d"] * namespace
    vm = launch(BareMachine("pc", devices=[Args(disk)]), booted=False)
    guest = BareGuest(vm)
    guest.disks["d"] = Nvme(guest.bus, "c")
    leave_work_undone(guest)
    with vm.speculate() as attempt:
        guest.disks["d"].start_read(0)
        attempt.fail()
    vm.qmp("device_del", {"id": "c"})
    guest.bus.port_out(EJECT_SLOTS, 1 << (guest.bus.pci_function("c") >> 3), 4)
    wait_for(lambda: "journal" not in vm.qmp("query-speculation"), "the disk to go")
    vm.begin().fail()
    standby = launch(incoming(BareMachine("pc")), booted=False)
    vm.replicate(standby.standby(f"unix:{tmp_path}/link"), link_timeout=600)
    assert vm.status().replication.state == "protected"
