# SPDX-License-Identifier: GPL-2.0-or-later
"""A `try` that writes more than a journal of default size holds at first."""

import os
from contextlib import contextmanager

import pytest

from lab.host import run
from lab.machines.devices import Disk, create_image
from tests.support.guests.commanded import commanded_machine, take_command
from tests.support.specvm_command import assert_fails, command

pytestmark = pytest.mark.long

MIB = 1 << 20
WRITTEN_MIB = 1280
WRITE = f"dd if=/dev/zero of=/dev/vda bs=1M count={WRITTEN_MIB} oflag=direct conv=fsync"
OLD = b"old"
SAMPLED = range(0, WRITTEN_MIB * MIB, 16 * MIB)


@pytest.fixture
def image(tmp_path):
    path = create_image(tmp_path / "disk.raw", WRITTEN_MIB)
    with path.open("r+b") as file:
        for offset in SAMPLED:
            file.seek(offset)
            file.write(OLD)
    yield path
    for each in tmp_path.glob("disk.raw*"):
        each.unlink()


def samples(image):
    with image.open("rb") as file:
        return {os.pread(file.fileno(), len(OLD), offset) for offset in SAMPLED}


def machine(image, **properties):
    return commanded_machine(devices=[Disk("disk", image)], **properties)


def write(vm, *options):
    words = ("try", vm.spare_qmp, *options, "--", "sh", "-c", f"{WRITE} 2>/dev/null")
    return command(*words)


@contextmanager
def tmpfs(folder, size):
    folder.mkdir()
    run("mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder)
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


@pytest.mark.parametrize("keep", [True, False], ids=["commit", "dry run"])
def test_journal_grows_for_it(launch, image, keep):
    vm = take_command(launch(machine(image))).vm
    done = write(vm, *([] if keep else ["--dry-run"]))
    assert done.stderr.endswith("0; committed\n" if keep else "0; rolled back\n")
    if keep:
        assert vm.qmp("query-speculation")["journal"]["journalled-bytes"] >= WRITTEN_MIB * MIB
    vm.qmp("stop")
    assert samples(image) == {bytes(len(OLD)) if keep else OLD}


@pytest.mark.root
def test_lack_of_room_is_named_and_room_is_the_fix(launch, image, tmp_path):
    with tmpfs(tmp_path / "small", "1500M") as folder:
        vm = take_command(launch(machine(image, journal=str(folder / "journal")))).vm
        assert_fails(write(vm), 1, "journal-full", f"2.0 GiB free beside {folder}", "Nothing was")
        assert samples(image) == {OLD}
        run("mount", "-o", "remount,size=3100M", folder)
        assert write(vm).returncode == 0


def test_standby_is_named_and_unprotect_is_the_fix(launch_cluster, image):
    pair = launch_cluster(machine(image))
    vm = take_command(pair.primary).vm
    pair.protect()
    assert_fails(write(vm), 1, "journal-full", "1.0 GiB", "'specvm unprotect'", "Nothing was")
    assert command("unprotect", vm.spare_qmp).returncode == 0
    assert write(vm).returncode == 0
