# SPDX-License-Identifier: GPL-2.0-or-later
"""The block filter in unusual graphs. HMP's qemu-io writes in the guest's place."""

import re
import subprocess

import pytest

from lab.host import run, wait_for
from lab.machines.devices import Args, create_image, escape
from lab.machines.machine import Machine
from tests.support.observe import refusal

MIB = 1 << 20


@pytest.fixture
def with_drive(launch):
    """Starts a paused VM with `image` as the drive "disk"."""

    def start(image, options, *more):
        drive = ["-drive", f"id=disk,if=virtio,file={escape(image)},{options}"]
        machine = Machine(devices=[Args([*drive, *more, "-S"])], speculation={"xsync": True})
        return launch(machine, booted=False)

    return start


def io(vm, *commands):
    for command in commands:
        assert vm.hmp(f'qemu-io disk "{command}"') == ""


def journal_state(vm):
    return vm.qmp("query-speculation")["journal"]["state"]


def holds(image, *reads):
    commands = [word for read in reads for word in ("-c", f"read -P {read}")]
    done = subprocess.run(["qemu-io", "-r", *commands, image], capture_output=True, check=False)
    return done.returncode == 0


def test_huge_and_unaligned_ranges_without_the_hosts_cache(with_drive, tmp_path):
    image = create_image(tmp_path / "image", 2 * MIB, "qcow2")
    vm = with_drive(image, "format=qcow2,discard=unmap,cache=none")
    with vm.speculate():
        io(vm, "write -P 5 1001 3000000", "write -P 6 1T 4k")
        io(vm, "discard 9001 1G", "write -z -u 1099511627777 1G")
    assert vm.qmp("query-speculation")["journal"]["used"] < 4 * MIB
    vm.quit()
    assert holds(image, "5 1001 8000", "0 9001 4M", "6 1T 1", "0 1099511627777 4k")
    assert not holds(image, "5 1001 8001")
    assert image.stat().st_blocks * 512 < 4 * MIB


def test_a_sync_of_the_journal_is_traced(with_drive, tmp_path):
    image = create_image(tmp_path / "image", 1)
    vm = with_drive(image, "format=raw", "-trace", "speculation_journal_sync")

    def syncs():
        line = r"speculation_journal_sync records (\d+) bytes (\d+) \d+ us error 0"
        return [(int(records), int(size)) for records, size in re.findall(line, vm.qemu_output())]

    assert not any(records for records, _ in syncs())
    with vm.speculate():
        io(vm, "write -P 1 0 8k")
    vm.quit()
    # Its head and padding make the batch one block longer than its data.
    assert [sync for sync in syncs() if sync[0]] == [(1, 12 << 10)]


def test_a_temporary_disk_leaves_no_files(with_drive, tmp_path):
    image = create_image(tmp_path / "image", 1)
    vm = with_drive(image, "format=raw,snapshot=on")
    with vm.speculate():
        io(vm, "write -P 1 0 512")
    attempt = vm.begin()
    io(vm, "write -P 2 0 1024")
    attempt.fail()
    assert list(tmp_path.iterdir()) == [image]
    assert not any(image.read_bytes())

    assert vm.hmp("commit disk") == ""
    assert image.read_bytes()[:513] == b"\1" * 512 + b"\0"


def test_queries_name_the_image_and_not_the_filter(with_drive, tmp_path):
    image = create_image(tmp_path / "image", 1, "qcow2")
    vm = with_drive(image, "format=qcow2,node-name=top")
    assert "speculation" in [node["drv"] for node in vm.qmp("query-named-block-nodes")]
    ((block,), (statistics,)) = vm.qmp("query-block"), vm.qmp("query-blockstats")
    assert (block["inserted"]["drv"], block["inserted"]["file"]) == ("qcow2", str(image))
    assert block["inserted"]["node-name"] == statistics["node-name"] == "top"


def test_media_change_only_outside_a_speculation(with_drive, tmp_path):
    image, medium = (create_image(tmp_path / name, 1) for name in ("image", "medium"))
    cd = ["-drive", "id=cd,if=none,media=cdrom", "-device", "ide-cd,id=tray,drive=cd"]
    vm = with_drive(image, "format=raw", *cd)
    change = {"id": "tray", "filename": str(medium), "format": "raw"}
    with vm.speculate():
        assert "while speculation" in refusal(vm.qmp, "blockdev-change-medium", change)
        assert "while speculation" in vm.hmp("eject cd")
    vm.qmp("blockdev-change-medium", change)
    assert str(medium) in vm.hmp("info block cd")
    vm.begin().fail()


def test_an_overlay_on_a_drives_name_outlives_the_filter(with_drive, tmp_path):
    image, overlay = (create_image(tmp_path / name, 1, "qcow2") for name in ("image", "overlay"))
    vm = with_drive(image, "format=qcow2")
    io(vm, "write -P 1 0 512")
    file = {"driver": "file", "filename": str(overlay)}
    vm.qmp("blockdev-add", {"driver": "qcow2", "node-name": "old", "file": file, "backing": "disk"})
    vm.qmp("blockdev-backup", {"job-id": "job", "device": "disk", "target": "old", "sync": "none"})
    io(vm, "write -P 2 0 512")
    assert journal_state(vm) == "suspended"

    address = tmp_path / "export.sock"
    vm.qmp("nbd-server-start", {"addr": {"type": "unix", "data": {"path": str(address)}}})
    vm.qmp("block-export-add", {"type": "nbd", "id": "export", "node-name": "old"})
    run("qemu-img", "convert", "-f", "raw", f"nbd+unix:///old?socket={address}", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes()[:513] == b"\1" * 512 + b"\0"

    vm.qmp("nbd-server-stop")
    vm.qmp("job-cancel", {"id": "job"})
    wait_for(lambda: journal_state(vm) == "active", "the journal to be active")
    vm.quit()
    assert holds(image, "2 0 512")


def test_deleting_a_drive_drains_it(with_drive, tmp_path):
    image = create_image(tmp_path / "image", 1)
    vm = with_drive(image, "format=raw")
    io(vm, "write -P 1 0 512")
    assert vm.hmp("drive_del disk") == ""
    assert image.read_bytes()[:512] == b"\1" * 512
    assert not list(tmp_path.glob("*.specvm-marker"))
    vm.begin().fail()
