# SPDX-License-Identifier: GPL-2.0-or-later
"""What must not be recovered or started is refused with the cause, and nothing is written."""

import os
import shutil
import struct

import pytest

from lab.machines.vm import StartError
from lab.storage.disk_rig import Drive
from tests.support.disk_checks import (
    MIB,
    XSYNC,
    assert_refused,
    assert_same,
    command_refusal,
    crash,
    nothing_written,
    start_and_quit,
    start_up_refusal,
)

HEADER_COPIES = (0, 128 * 1024)


@pytest.fixture
def rig(make_rig):
    """Two disks that nothing but their markers tells apart."""
    return make_rig(Drive(), Drive())


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_damage_in_the_middle(rig):
    history = crash(rig)
    (write,) = history.steps[5].changes
    word = struct.pack("<II", write.first, write.stamp)
    offset = rig.journal_path.read_bytes().index(word * 2)
    patch(rig.journal_path, offset, bytes([word[0] ^ 1]))
    assert_refused(rig, "is damaged")
    assert "is damaged" in command_refusal(rig, "inspect")

    patch(rig.journal_path, offset, word)
    assert_same(rig.disks_after_restart(), history.state())


def test_a_truncated_journal(rig):
    crash(rig)
    os.truncate(rig.journal_path, 270_000)
    assert_refused(rig, "is damaged")


def test_a_newer_format(rig):
    crash(rig)
    for header in HEADER_COPIES:
        patch(rig.journal_path, header + 8, struct.pack("<I", 1000))
    assert_refused(rig, "newer format")


def test_a_file_that_is_no_journal(rig):
    rig.journal = rig.folder / "notes"
    rig.journal.write_bytes(b"precious\n" * 200_000)
    assert_refused(rig, "notes")


def test_another_vms_journal(rig, make_rig):
    other = make_rig(Drive(), Drive(), folder="other")
    crash(rig)
    crash(other, seed=1)
    shutil.copyfile(other.journal_path, rig.journal_path)
    assert_refused(rig, "another VM")


def test_another_vms_journal_for_images_that_never_had_one(rig, make_rig):
    other = make_rig(Drive(), Drive(), folder="other")
    crash(other)
    rig.journal = other.journal_path
    assert "another VM" in start_up_refusal(rig)


def test_swapped_disks(rig):
    history = crash(rig)

    def swap():
        for suffix in ("", ".specvm-marker"):
            first, second = (f"{rig.image(disk)}{suffix}" for disk in (0, 1))
            for source, target in [(first, f"{first}~"), (second, first), (f"{first}~", second)]:
                shutil.move(source, target)

    swap()
    assert_refused(rig, "swapped")
    swap()
    assert_same(rig.disks_after_restart(), history.state())


def test_a_resized_disk(rig):
    crash(rig)
    os.truncate(rig.image(1), 8 * MIB)
    assert_refused(rig, "resized")


def test_a_disk_that_is_left_out(rig):
    crash(rig)
    rig.drives = rig.drives[:1]
    with nothing_written(rig), pytest.raises(StartError, match="disk1"):
        start_and_quit(rig)


def test_two_qemus_on_one_journal(rig, make_rig):
    other = make_rig(Drive(), Drive(), folder="other")
    other.journal = rig.journal_path
    history = rig.history()
    with rig.run(XSYNC) as guest:
        assert_refused(other, "in use by another")
        guest.client.run(history.extend(10))
        guest.vm.quit()
    assert_same(rig.images(), history.state())


def test_a_missing_journal(rig):
    crash(rig)
    rig.journal_path.unlink()
    assert "is missing" in start_up_refusal(rig)
    assert rig.journal_path.name in command_refusal(rig)


def test_a_new_journal_for_images_with_an_undrained_one(rig):
    crash(rig)
    rig.journal = rig.folder / "new.specvm-journal"
    assert "undrained" in start_up_refusal(rig)


def test_no_speculation_object_for_images_with_an_undrained_journal(rig):
    crash(rig)
    assert "undrained" in start_up_refusal(rig, None)
