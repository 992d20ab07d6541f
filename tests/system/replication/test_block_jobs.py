# SPDX-License-Identifier: GPL-2.0-or-later
"""Backups, snapshots, a larger disk and another CD, with no gap in protection."""

import random

import pytest

from lab.host import run, wait_for
from lab.hosts.cluster import frozen, replication
from lab.machines.devices import Args, Disk, create_image
from tests.support.guests.replicated import (
    DISK_MIB,
    Replicated,
    replicated_guest,
    replicated_machine,
    wait_epochs,
)
from tests.support.observe import journal_is_active, refusal
from tests.support.twins import MIB, twins

pytestmark = pytest.mark.fresh(guest=replicated_guest)

# So slow that a job stays under way until it is sped up.
CRAWL = 1


@pytest.fixture
def pair(start_guest, tmp_path):
    pair = start_guest(twins, tmp_path, format="qcow2", size_mib=8, iothread=True)
    pair.protect(x_verify=True)
    return pair


def add_image(vm, path, size_mib, **more):
    create_image(path, size_mib, "qcow2")
    file = {"driver": "file", "filename": str(path)}
    vm.qmp("blockdev-add", {"driver": "qcow2", "node-name": path.name, "file": file, **more})
    return path.name


def job_status(vm):
    return [job["status"] for job in vm.qmp("query-jobs")]


def finish_job(vm):
    if job_status(vm) != ["ready"]:
        vm.qmp("block-job-set-speed", {"device": "job", "speed": 0})
    wait_for(lambda: job_status(vm) in ([], ["ready"]), "the job to catch up")
    if job_status(vm):
        vm.qmp("job-complete", {"id": "job"})
    wait_for(lambda: journal_is_active(vm), "the journal to resume")


def start_backup(vm, node, folder, size_mib):
    target = add_image(vm, folder / "backup", size_mib)
    backup = {"job-id": "job", "device": node, "target": target, "sync": "full", "speed": CRAWL}
    bitmap = {"node": node, "name": "since", "persistent": True}
    actions = {"block-dirty-bitmap-add": bitmap, "blockdev-backup": backup}
    vm.qmp("transaction", {"actions": [{"type": k, "data": v} for k, v in actions.items()]})


def start_commit(vm, node, folder, size_mib):
    overlay = add_image(vm, folder / "overlay", size_mib, backing=None)
    vm.qmp("blockdev-snapshot", {"node": node, "overlay": overlay})
    wait_for(lambda: journal_is_active(vm), "the journal to resume")
    vm.qmp("block-commit", {"job-id": "job", "device": overlay, "speed": CRAWL})


def start_copy(vm, node, folder, size_mib):
    target = add_image(vm, folder / "copy", size_mib)
    job = {"job-id": "job", "device": node, "target": target, "sync": "full", "speed": CRAWL}
    vm.qmp("blockdev-mirror", job)


def content(vm, path):
    assert vm.hmp(f"qemu-io {path.name} flush") == ""
    run("qemu-img", "convert", "-U", "-O", "raw", path, path.with_suffix(".raw"))
    return path.with_suffix(".raw").read_bytes()


def test_full_and_incremental_backups_have_their_moments(pair, tmp_path):
    vm = pair.primary.vm
    expected = bytearray(pair.primary.content())
    pair.primary.write(0, pattern=1)
    expected[:4096] = b"\1" * 4096
    start_backup(vm, "disk", tmp_path, 8)
    pair.primary.write(7 * MIB, MIB, pattern=2)
    pair.primary.io(f"discard -q {5 * MIB} {MIB}")
    finish_job(vm)
    pair.primary.write(4096, pattern=3)
    assert content(vm, tmp_path / "backup") == expected

    backup = {"device": "disk", "target": "backup", "sync": "incremental", "bitmap": "since"}
    vm.qmp("blockdev-backup", {"job-id": "job", **backup})
    wait_for(lambda: not job_status(vm), "the backup")
    assert replication(vm)["state"] == "protected"
    backed_up = content(vm, tmp_path / "backup")
    assert pair.end()
    assert backed_up == pair.standby.content() != expected


@pytest.mark.parametrize("start_job", [start_backup, start_commit, start_copy])
@pytest.mark.thorough_cases("start_backup", "start_copy")
def test_busy_guest_stays_protected_through_a_job(guest, start_job, tmp_path):
    standby = guest.pair.protect()
    with guest.loaded():
        start_job(guest.vm, "qcow2", tmp_path, DISK_MIB)
        with frozen(standby):
            guest.request_held_reply()
        guest.expect_reply()
        finish_job(guest.vm)
        wait_epochs(guest.vm, 3)

        # And a takeover in the middle of the next one.
        (tmp_path / "next").mkdir()
        target = add_image(guest.vm, tmp_path / "next" / "other", DISK_MIB)
        job = {"device": "raw", "target": target, "sync": "full"}
        guest.vm.qmp("blockdev-mirror", {"job-id": "job", "speed": CRAWL, **job})
        guest.write_note("meanwhile")
        guest.count()
        assert not journal_is_active(guest.vm)
        guest.fail_over()
    guest.assert_note("meanwhile")
    guest.assert_healthy()


def test_overlapping_writes_during_a_job_end_the_same_on_both_sides(pair, tmp_path):
    start_backup(pair.primary.vm, "disk", tmp_path, 8)
    chance = random.Random(0)
    for _ in range(60):
        place = f"{512 * chance.randrange(4000)} {512 * chance.randrange(1, 4000)}"
        pair.primary.io(f"aio_write -q -P {chance.randrange(256)} {place}")
    pair.primary.io("aio_flush")
    assert pair.end()


def test_standby_is_synced_during_a_backup(pair, tmp_path):
    start_backup(pair.primary.vm, "disk", tmp_path, 8)
    pair.lose_link()
    pair.primary.write(MIB)
    pair.protect(x_verify=True)
    assert pair.primary.counter("compared-bytes") < MIB
    pair.primary.write(2 * MIB)
    finish_job(pair.primary.vm)
    pair.primary.write(3 * MIB)
    assert pair.end()


def test_no_session_starts_during_a_mirror(pair, tmp_path):
    start_copy(pair.vm, "disk", tmp_path, 8)
    pair.lose_link()
    assert "mirror job" in refusal(pair.protect)


def test_commands_that_could_change_a_disk_unseen_are_refused(pair, tmp_path):
    vm = pair.primary.vm
    target = add_image(vm, tmp_path / "target", 8)
    vm.qmp("nbd-server-start", {"addr": {"type": "unix", "data": {"path": f"{vm.folder}/nbd"}}})
    export = {"type": "nbd", "id": "export", "node-name": "disk"}
    larger = {"node": "disk", "overlay": add_image(vm, tmp_path / "larger", 16, backing=None)}
    used = {"node": "disk", "overlay": add_image(vm, tmp_path / "used", 8, backing=None)}
    assert vm.hmp('qemu-io used "write -q 1M 4k"') == ""
    commands = {
        "blockdev-snapshot": larger,
        "transaction": {"actions": [{"type": "blockdev-snapshot", "data": used}]},
        "block-export-add": {**export, "writable": True},
        "blockdev-mirror": {"job-id": "job", "device": "disk", "target": target, "sync": "none"},
        "block_resize": {"node-name": "disk", "size": MIB},
    }
    for command, arguments in commands.items():
        assert "during replication" in refusal(vm.qmp, command, arguments), command
    assert "on the primary" in refusal(pair.standby.vm.qmp, "block-export-add", export)
    grow = {"node-name": "disk", "size": 16 * MIB}
    assert "on the primary" in refusal(pair.standby.vm.qmp, "block_resize", grow)
    assert pair.end()


@pytest.mark.parametrize("bus", ["virtio", "scsi"])
@pytest.mark.thorough_cases("virtio")
def test_disk_grows_on_both_sides(launch_cluster, tmp_path, bus):
    disk = Disk("growing", create_image(tmp_path / "growing", 1, "qcow2"), "qcow2", bus=bus)
    guest = Replicated(launch_cluster(replicated_machine(tmp_path, disk)))
    device = {"virtio": "vdc", "scsi": "sda"}[bus]
    guest.pair.protect()
    guest.vm.qmp("block_resize", {"node-name": "growing", "size": 8 * MIB})
    rescan = f"echo 1 >/sys/block/{device}/device/rescan; cat /sys/block/{device}/size"
    wait_for(lambda: guest.vm.agent.run(f"({rescan}) 2>&-") == "16384", "the guest to notice")
    at_end = f"bs=4k count=1 conv=sync,fsync of=/dev/{device} seek=2047 oflag=direct"
    guest.vm.agent.run(f"echo beyond | dd {at_end}")
    guest.count()
    guest.fail_over()
    read = f"dd if=/dev/{device} bs=4k skip=2047 iflag=direct 2>&- | tr -d '\\0'"
    assert guest.vm.agent.run(read) == "beyond"


def test_standby_grows_although_a_crash_has_spoilt_its_bitmap(pair):
    pair.vm.qmp("block-dirty-bitmap-add", {"node": "disk", "name": "since", "persistent": True})
    pair.switch_over()
    pair.standby.start().kill()
    pair.standby.start(incoming=True)
    pair.protect()
    pair.vm.qmp("block_resize", {"node-name": "disk", "size": 16 * MIB})
    pair.primary.write(15 * MIB)
    assert pair.end()


def test_disk_that_one_side_cannot_grow_stays_as_it_is(pair):
    odd = {"node-name": "disk", "size": 9 * MIB + 1}
    assert "multiple of 512" in refusal(pair.primary.vm.qmp, "block_resize", odd)
    huge = {"node-name": "disk", "size": 1 << 62}
    assert "The standby cannot resize" in refusal(pair.primary.vm.qmp, "block_resize", huge)
    pair.primary.write(MIB)
    assert pair.end()


def medium(vm):
    (drive,) = (each for each in vm.qmp("query-block") if each["qdev"] == "cd")
    return drive.get("inserted", {}).get("file")


@pytest.mark.parametrize("follows", [True, False])
def test_takeover_never_shows_the_guest_another_cd(start_guest, tmp_path, follows):
    for name in ("first", "second"):
        (tmp_path / name).write_bytes(name.encode().ljust(1 << 16))
    drive = f"if=none,id=iso,media=cdrom,format=raw,file={tmp_path / 'first'}"
    pair = start_guest(
        twins, tmp_path, Args(["-drive", drive, "-device", "ide-cd,id=cd,drive=iso"])
    )
    pair.protect()
    change = {"id": "cd", "filename": str(tmp_path / "second"), "format": "raw"}
    for side in (pair.primary, pair.standby)[: 1 + follows]:
        side.vm.qmp("blockdev-change-medium", change)
    pair.switch_over()
    assert medium(pair.primary.vm) == (change["filename"] if follows else None)
    assert ("Insert that one again" in pair.primary.vm.qemu_output()) != follows
