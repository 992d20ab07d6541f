# SPDX-License-Identifier: GPL-2.0-or-later
"""An image that lacks an acknowledged write is never used unnoticed, by any tool or name."""

import errno
import os
import shutil
import struct
import subprocess

import pytest

from lab.host import run, wait_for
from lab.machines.devices import Args, Disk
from lab.machines.machine import Machine
from lab.storage.disk_history import Step
from lab.storage.disk_rig import IMAGES, MARKERS, Drive, Rig
from tests.support.disk_checks import (
    XSYNC,
    assert_refused,
    assert_same,
    crash,
    start_up_refusal,
    stock_io,
    wait_for_images,
)
from tests.support.observe import refusal

READ = "read 0 512"
LATEST_MTIME = 156  # its place in the header
FOREIGN_WRITE = "write -P 0 4095k 512"


def is_described(image):
    info = ["qemu-img", "info", "-U", image]
    return subprocess.run(info, capture_output=True, check=False).returncode == 0


def crash_after_a_commit(rig):
    """Without xsync, such writes are in the journal alone until the images have synced."""
    history = rig.history()
    with rig.run({}) as guest, rig.storage.stalled_syncs("disk0.img"):
        with guest.vm.speculate():
            guest.control.run(history.flushed_writes(4))
        guest.client.run([])
        rig.cut(guest)
    return history


def kill_with_writes_in_the_journal(rig):
    history = rig.history()
    with rig.run(XSYNC) as guest:
        guest.client.run(history.flushed_writes(4))
    return history


def headers(rig):
    with rig.journal_path.open("rb") as journal:
        return [journal.read(128 << 10) for _ in range(2)]


def has_no_lease(rig):
    """Whether the latest mtime that the headers allow for disk 0 is the one that it has."""
    latest = {struct.unpack_from("<Q", header, LATEST_MTIME)[0] for header in headers(rig)}
    return latest == {rig.image(0).stat().st_mtime_ns}


def write_a_witness(rig, history, guest, sector):
    """Returns once both copies of the header have its offset, and a hash, which is odd."""
    guest.client.run(history.add(Step([history.write(0, sector, 8)])))
    offset = struct.pack("<Q", sector * 512)

    def is_witness():
        return all((rest := each.partition(offset)[2]) and rest[0] % 2 for each in headers(rig))

    wait_for(is_witness, "a witness")


@pytest.fixture
def host_rig(storage, tmp_path):
    """On the host's own file system, which has extended attributes."""
    return lambda *drives: Rig(storage, tmp_path / "host" / "vm", tmp_path, *drives)


@pytest.mark.quick
@pytest.mark.parametrize("way", [crash, crash_after_a_commit])
def test_stock_tools_refuse_qcow2_until_it_is_recovered(rig, way):
    assert stock_io(rig.image(1), "qcow2", READ) == ""
    history = way(rig)
    assert "specvm journal recover" in stock_io(rig.image(1), "qcow2", READ)
    rig.recover()
    assert stock_io(rig.image(1), "qcow2", READ) == ""
    assert_same(rig.images(), history.state())


def test_without_xsync_stock_tools_are_shut_out_only_just_after_a_commit(rig):
    history = rig.history()
    with rig.run({}) as guest:
        guest.client.run(history.extend(10))
        with guest.vm.speculate():
            guest.control.run(history.flushed_writes(4))
            assert is_described(rig.image(1))
        wait_for_images(rig, history.state())
        wait_for(lambda: is_described(rig.image(1)), "a whole image")
    assert stock_io(rig.image(1), "qcow2", READ) == ""


@pytest.mark.parametrize("cluster", [512, 4096, 65536])
def test_the_flag_leaves_the_header_as_it_was(launch, tmp_path, cluster):
    base, image = tmp_path / "base", tmp_path / "image"
    base.write_bytes(b"\7" * 4096)
    backing = ["-b", base, "-F", "raw", "-o", f"cluster_size={cluster},lazy_refcounts=on"]
    run("qemu-img", "create", "-q", "-f", "qcow2", *backing, image)
    before = run("qemu-img", "info", "--output=json", image)
    disk = Disk("disk", image, "qcow2")
    vm = launch(Machine(devices=[disk, Args(["-S"])], speculation=XSYNC), booted=False)
    assert "specvm" in stock_io(shutil.copy(image, tmp_path / "copy"), "qcow2", READ)
    vm.quit()
    after = run("qemu-img", "info", "--output=json", image)
    assert [line for line in after.splitlines() if "actual-size" not in line] == [
        line for line in before.splitlines() if "actual-size" not in line
    ]
    assert stock_io(image, "qcow2", "read -P 7 0 4k") == ""


@pytest.mark.parametrize("xattrs", [False, True], ids=["fuse", "host"])
def test_recovery_stops_at_a_foreign_write_to_a_raw_image(make_rig, host_rig, xattrs):
    rig = (host_rig if xattrs else make_rig)(Drive(), Drive("qcow2"))
    kill_with_writes_in_the_journal(rig)
    assert stock_io(rig.image(0), "raw", FOREIGN_WRITE) == ""
    assert_refused(rig, "another program has written to")


def test_recovery_stops_at_a_foreign_write_after_a_crash_in_write_back(rig, storage):
    history = rig.history()
    with rig.run({**XSYNC, "journal-size": 1 << 20}) as guest, storage.stalled_syncs("disk0.img"):
        guest.client.run(history.flushed_writes(5, sectors=128))
        storage.wait_stalled()
        wait_for(lambda: has_no_lease(rig), "a note that the writes are done")
        rig.cut(guest, keep=1.0)
    assert stock_io(rig.image(0), "raw", FOREIGN_WRITE) == ""
    assert_refused(rig, "another program has written to")


@pytest.mark.parametrize("disk", [0, 1], ids=["raw", "qcow2"])
def test_recovery_stops_at_a_backup_that_was_put_in_the_images_place(host_rig, tmp_path, disk):
    rig = host_rig(Drive(), Drive("qcow2"))
    backup = shutil.copy2(rig.image(disk), tmp_path / "backup")
    history = rig.history()
    with rig.run(None) as stock:
        stock.client.run(history.fill(disk))
        stock.vm.quit()
    kill_with_writes_in_the_journal(rig)
    shutil.copy2(backup, rig.image(disk))
    assert_refused(rig, "or replaced it")


def test_recovery_stops_at_a_backup_from_the_same_run(host_rig, tmp_path):
    rig = host_rig(Drive(), Drive("qcow2"))
    history = rig.history()
    with rig.run(XSYNC) as guest:
        backup = shutil.copy2(rig.image(0), tmp_path / "backup")
        write_a_witness(rig, history, guest, 1000)
        # Has the image written.
        guest.vm.qmp("stop")
        guest.vm.qmp("cont")
        wait_for(lambda: "write-through" not in guest.journal(), "the journal to count again")
        guest.client.run(history.add(Step([history.write(0, 2000, 8)])))
    shutil.copy2(backup, rig.image(0))
    assert_refused(rig, "or replaced it")


def test_a_recovery_that_has_failed_still_stops_at_a_foreign_write(rig, storage):
    crash(rig)
    storage.fail_syncs(errno.EIO, "disk0.img")
    assert rig.journal_command("recover").returncode == 1
    storage.mend()
    assert stock_io(rig.image(0), "raw", FOREIGN_WRITE) == ""
    assert_refused(rig, "another program has written to")


def test_no_job_or_export_reads_an_undrained_image(rig, launch, tmp_path):
    crash(rig)
    vm = launch(Machine(devices=[Args(["-S"])], speculation=None), booted=False)
    file = {"driver": "file", "filename": str(rig.image(1))}
    vm.qmp("blockdev-add", {"driver": "qcow2", "node-name": "node", "file": file})
    vm.qmp("nbd-server-start", {"addr": {"type": "unix", "data": {"path": str(tmp_path / "s")}}})
    backup = {"job-id": "job", "device": "node", "target": str(tmp_path / "copy"), "sync": "full"}
    assert "undrained" in refusal(vm.qmp, "drive-backup", backup)
    assert "undrained" in refusal(vm.qmp, "drive-mirror", backup)
    export = {"type": "nbd", "id": "export", "node-name": "node"}
    assert "undrained" in refusal(vm.qmp, "block-export-add", export)


@pytest.mark.parametrize("sector", [1002, 803], ids=["written-at-boot", "to-be-replayed"])
def test_recovery_stops_at_a_foreign_write_to_a_remote_disk(make_rig, sector):
    rig = make_rig(Drive("nbd"), Drive("nbd"))
    history = rig.history()
    with rig.run(XSYNC) as guest:
        write_a_witness(rig, history, guest, 1000)
        # Ends the session, as a backup does.
        guest.vm.qmp("transaction", {"actions": []})
        guest.wait_journal_active()
        with rig.storage.stalled_syncs(IMAGES):
            write_a_witness(rig, history, guest, 800)
            rig.cut(guest)
    before = rig.image(0).read_bytes()
    assert stock_io(rig.image(0), "raw", f"write -P 9 {sector * 512} 512") == ""
    assert_refused(rig, "another program has written to")

    rig.image(0).write_bytes(before)
    assert_same(rig.disks_after_restart(), history.state())


def test_reading_and_changing_owners_are_no_foreign_writes(host_rig):
    rig = host_rig(Drive(), Drive("qcow2"))
    history = kill_with_writes_in_the_journal(rig)
    assert stock_io(rig.image(0), "raw", READ) == ""
    os.chown(rig.image(0), os.getuid(), os.getgid())
    assert_same(rig.disks_after_restart(), history.state())


@pytest.mark.parametrize("disk", [0, 1], ids=["raw", "qcow2"])
def test_another_name_for_an_undrained_image_is_refused(host_rig, disk):
    rig = host_rig(Drive(), Drive("qcow2"))
    history = kill_with_writes_in_the_journal(rig)
    other = Rig(rig.storage, rig.folder.with_name("other"), rig.folder.parent.parent, *rig.drives)
    other.image(disk).unlink()
    other.image(disk).hardlink_to(rig.image(disk))
    for properties in (XSYNC, None):
        assert "undrained" in start_up_refusal(other, properties)

    rig.recover()
    assert_same([other.disks_after_restart()[disk]], [history.state()[disk]])


def test_a_raw_image_with_two_names_is_refused_where_it_cannot_be_flagged(rig):
    link = rig.folder / "link"
    link.hardlink_to(rig.image(0))
    assert "hard link" in start_up_refusal(rig)
    link.unlink()
    assert_same(rig.disks_after_restart(), rig.history().start)


def test_a_copy_of_qcow2_without_its_marker_is_refused(rig):
    crash(rig)
    for file in [rig.journal_path, *rig.folder.glob(MARKERS)]:
        file.unlink()
    assert "specvm journal discard" in start_up_refusal(rig)


def test_a_clean_exit_leaves_no_flag(host_rig):
    rig = host_rig(Drive(), Drive("qcow2"))
    with rig.run(XSYNC) as guest:
        assert all(os.listxattr(image) for image in rig.folder.glob(IMAGES))
        guest.vm.quit()
    assert not any(os.listxattr(image) for image in rig.folder.glob(IMAGES))
    assert stock_io(rig.image(1), "qcow2", READ) == ""
