# SPDX-License-Identifier: GPL-2.0-or-later
"""Snapshots, backups, resizing and migration see the writes that only the journal had."""

from contextlib import contextmanager

import pytest

from lab.host import run, wait_for
from lab.machines import saved
from lab.machines.devices import create_image
from lab.machines.vm import start
from lab.storage.disk_rig import Drive, Guest, read_image
from lab.storage.disk_script import Say
from tests.support.disk_checks import MIB, XSYNC, assert_same
from tests.support.observe import refusal


@contextmanager
def undrained(rig):
    """A guest whose latest writes are acknowledged, but not due for write-back yet."""
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.extend(30))
        yield guest, history


def assert_xsync_goes_on(rig, guest, history):
    guest.wait_journal_active()
    before = guest.journal()["early-flushes"]
    guest.client.run(history.flushed_writes(10))
    assert guest.journal()["early-flushes"] > before
    rig.cut(guest)


def add_target(guest, path):
    create_image(path, 4)
    guest.vm.qmp("blockdev-add", {"driver": "file", "node-name": "target", "filename": str(path)})


def test_an_external_snapshot(rig, tmp_path):
    overlay = rig.folder / "overlay.qcow2"
    with undrained(rig) as (guest, history):
        names = {"node-name": "disk0", "snapshot-node-name": "overlay"}
        guest.vm.qmp("blockdev-snapshot-sync", {**names, "snapshot-file": str(overlay)})
        rig.storage.settle()
        snapshot = history.state()[0]
        assert_same(rig.images()[:1], [snapshot])
        assert_xsync_goes_on(rig, guest, history)
    rig.recover()
    assert_same(rig.images(), [snapshot, history.state()[1]])
    assert_same([read_image(overlay, "qcow2", tmp_path)], history.state()[:1])


def test_an_internal_snapshot_and_its_loading(make_rig):
    rig = make_rig(Drive("qcow2"), Drive("qcow2"))
    with undrained(rig) as (guest, history):
        assert guest.vm.hmp("savevm first") == ""
        guest.wait_journal_active()
        guest.client.run(history.extend(30))
        assert guest.vm.hmp("loadvm first") == ""
        history.forget_after(30)
        assert_same(guest.disks(), history.state())
        assert_xsync_goes_on(rig, guest, history)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_backup_while_the_guest_writes(rig, tmp_path):
    with undrained(rig) as (guest, history):
        add_target(guest, tmp_path / "backup")
        job = {"job-id": "job", "device": "disk1", "target": "target", "sync": "full", "speed": 1}
        guest.vm.qmp("blockdev-backup", job)
        at_start = history.state()[1]
        # No discards: as in stock QEMU, a job's own filter may ignore them.
        guest.client.run(history.flushed_writes(30, sectors=64))
        assert refusal(guest.vm.begin)
        guest.vm.qmp("block-job-set-speed", {"device": "job", "speed": 0})
        assert "error" not in guest.vm.wait_event("BLOCK_JOB_COMPLETED").data
        assert_same([read_image(tmp_path / "backup", "raw", tmp_path)], [at_start])
        assert_xsync_goes_on(rig, guest, history)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_mirror_to_a_new_image(rig, tmp_path):
    mirror = rig.folder / "mirror.img"
    with undrained(rig) as (guest, history):
        add_target(guest, mirror)
        rig.storage.settle()
        job = {"job-id": "job", "device": "disk0", "target": "target", "sync": "full"}
        guest.vm.qmp("blockdev-mirror", job)
        guest.vm.wait_event("BLOCK_JOB_READY")
        guest.client.run(history.flushed_writes(30, sectors=64))
        guest.vm.qmp("job-complete", {"id": "job"})
        assert "error" not in guest.vm.wait_event("BLOCK_JOB_COMPLETED").data
        assert_xsync_goes_on(rig, guest, history)
    rig.recover()
    assert_same([read_image(mirror, "raw", tmp_path), rig.images()[1]], history.state())


def test_an_nbd_export(rig, tmp_path):
    address, copy = tmp_path / "export.sock", tmp_path / "copy"
    with undrained(rig) as (guest, history):
        guest.vm.qmp("nbd-server-start", {"addr": {"type": "unix", "data": {"path": str(address)}}})
        guest.vm.qmp("block-export-add", {"type": "nbd", "id": "export", "node-name": "disk1"})
        guest.client.run(history.extend(30))
        run("qemu-img", "convert", "-f", "raw", f"nbd+unix:///disk1?socket={address}", copy)
        assert_same([read_image(copy, "raw", tmp_path)], history.state()[1:])
        guest.vm.qmp("nbd-server-stop")
        # As backup tools do next. A speculation ends the time that they have for it.
        run("qemu-img", "info", "-U", rig.image(1))
        guest.vm.begin().commit()
        assert_xsync_goes_on(rig, guest, history)
    assert_same(rig.disks_after_restart(), history.state())


@pytest.mark.parametrize("disk", [0, 1], ids=["raw", "qcow2"])
def test_a_resize(rig, disk):
    with undrained(rig) as (guest, history):
        guest.vm.qmp("block_resize", {"node-name": f"disk{disk}", "size": 8 * MIB})
        history.start[disk] *= 2
        wait_for(lambda: guest.disks() == history.state(), "the guest to see the new size")
        assert_xsync_goes_on(rig, guest, history)
    rig.recover()
    assert_same(rig.images(), history.state())


def test_migration_to_a_file(rig, tmp_path):
    with undrained(rig) as (guest, history):
        saved.save(guest.vm, tmp_path / "state")
        rig.cut(guest)
    assert_same(rig.images(), history.state())
    with saved.resume(rig.machine(XSYNC), tmp_path / "state") as vm:
        assert_xsync_goes_on(rig, Guest(vm, 2), history)
    assert_same(rig.disks_after_restart(), history.state())


def test_live_migration_on_shared_storage(rig, tmp_path):
    uri = f"unix:{tmp_path / 'migration.sock'}"
    with undrained(rig) as (source, history), start(saved.incoming(rig.machine(XSYNC))) as vm:
        vm.qmp("migrate-incoming", {"uri": uri})
        source.client.send([*history.extend(30), Say("written")])
        assert source.client.channel.receive() == "written"
        saved.migrate(source.vm, uri)
        source.vm.quit()
        destination = Guest(vm, 2)
        assert_same(destination.disks(), history.state())
        assert_xsync_goes_on(rig, destination, history)
    assert_same(rig.disks_after_restart(), history.state())


def test_they_are_refused_during_a_speculation(rig, tmp_path):
    job = {"job-id": "job", "device": "disk0", "target": "target", "sync": "full"}
    overlay = {"snapshot-node-name": "overlay", "snapshot-file": str(tmp_path / "overlay")}
    commands = {
        "block_resize": {"node-name": "disk0", "size": 8 * MIB},
        "blockdev-backup": job,
        "blockdev-mirror": job,
        "blockdev-snapshot-sync": {"node-name": "disk0", **overlay},
        "blockdev-snapshot-internal-sync": {"device": "disk1", "name": "first"},
        "transaction": {"actions": [{"type": "blockdev-backup", "data": job}]},
        "block-export-add": {"type": "nbd", "id": "export", "node-name": "disk0"},
        "migrate": {"uri": f"file:{tmp_path / 'state'}"},
    }
    with undrained(rig) as (guest, history):
        add_target(guest, tmp_path / "target")
        address = {"type": "unix", "data": {"path": str(tmp_path / "export.sock")}}
        guest.vm.qmp("nbd-server-start", {"addr": address})
        with guest.vm.speculate():
            guest.control.run(history.extend(10))
            for command, arguments in commands.items():
                assert "speculation" in refusal(guest.vm.qmp, command, arguments), command
        assert_xsync_goes_on(rig, guest, history)
    assert_same(rig.disks_after_restart(), history.state())
