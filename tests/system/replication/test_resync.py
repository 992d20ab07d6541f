# SPDX-License-Identifier: GPL-2.0-or-later
"""A side that has been in the pair gets only what differs, and ends up exact all the same."""

import os
import random
import shutil
import time

import pytest

from lab.host import run, wait_for
from lab.hosts.cluster import replication
from tests.support.observe import refusal
from tests.support.twins import MIB, twins


@pytest.fixture
def pair(start_guest, tmp_path):
    return start_guest(twins, tmp_path)


def disk_bytes(side):
    return side.counter("raw-bytes") - side.counter("ram-bytes")


def scribble(side, offset=5 * MIB):
    run("qemu-io", "-f", side.format, f"-cwrite -q -P 99 {offset} 512", side.image)


@pytest.mark.parametrize("format", ["raw", "qcow2"])
@pytest.mark.parametrize("xsync", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_after_a_switchover_only_changed_blocks_are_read_and_sent(
    start_guest, tmp_path, format, xsync
):
    pair = start_guest(twins, tmp_path, format=format, xsync=xsync)
    pair.protect()
    assert disk_bytes(pair.primary) == pair.size
    for turn in range(2):
        pair.switch_over()
        pair.primary.write(MIB, pattern=turn + 1)
        pair.primary.write(9 * MIB, pattern=turn + 1)
        pair.standby.start(incoming=True)
        pair.protect(x_verify=True)
        assert 0 < disk_bytes(pair.primary) <= pair.primary.counter("compared-bytes") < MIB / 8
    assert pair.end()


def test_writes_that_a_deposed_primary_never_sent_are_undone(pair):
    pair.protect(on_loss="wait")
    pair.link.cut()
    pair.primary.write(3 * MIB)
    pair.lose_link()
    pair.primary.write(7 * MIB)
    pair.take_over()
    pair.standby.vm.quit()
    assert pair.primary.content() != pair.standby.content()
    pair.standby.start(incoming=True)
    pair.protect()
    assert pair.primary.counter("compared-bytes") < MIB / 8
    assert pair.end()


def edited(side):
    scribble(side)


def edited_behind_its_mtime(side):
    before = side.image.stat()
    scribble(side)
    os.utime(side.image, ns=(before.st_atime_ns, before.st_mtime_ns))


def replaced(side):
    copy = shutil.copy2(side.image, side.image.with_suffix(".copy"))
    copy.replace(side.image)
    edited_behind_its_mtime(side)


def edited_before_an_idle_start(side):
    scribble(side)
    side.start().quit()


def run_and_crashed(side):
    side.start().qmp("speculation-unprotect")
    side.write(5 * MIB)
    side.io("flush")
    side.vm.kill()


@pytest.mark.parametrize(
    "fate",
    [edited, edited_behind_its_mtime, replaced, edited_before_an_idle_start, run_and_crashed],
)
@pytest.mark.thorough_cases("edited", "replaced")
def test_image_that_may_have_changed_is_compared_whole(pair, fate):
    pair.protect()
    pair.switch_over()
    fate(pair.standby)
    pair.standby.start(incoming=True)
    # Vouching covers only the time since the last QEMU ended.
    pair.listen(untouched=fate in (edited_before_an_idle_start, run_and_crashed, replaced))
    pair.replicate()
    pair.wait_synced()
    assert pair.primary.counter("compared-bytes") == pair.size
    assert 0 < disk_bytes(pair.primary) < MIB / 8
    assert pair.end()


def written_in_place(side):
    with side.image.open("r+b") as image:
        image.write(b"foreign")


def renamed_over(side):
    other = side.image.with_suffix(".other")
    other.write_bytes(bytes(side.image.stat().st_size))
    other.replace(side.image)


@pytest.mark.parametrize(
    ("fate", "restarts"),
    [(written_in_place, False), (written_in_place, True), (renamed_over, True)],
)
def test_image_that_changes_under_a_waiting_standby_is_compared_whole(pair, fate, restarts):
    pair.protect()
    pair.lose_link()
    fate(pair.standby)
    if restarts:
        pair.standby.vm.quit()
        pair.standby.start(incoming=True)
    pair.listen(untouched=True)
    pair.replicate()
    pair.wait_synced()
    assert pair.end()


def test_control_an_edit_that_is_vouched_for_goes_unnoticed(pair):
    pair.protect()
    pair.switch_over()
    scribble(pair.standby)
    pair.standby.start(incoming=True)
    pair.listen(untouched=True)
    pair.replicate()
    pair.wait_synced()
    assert not pair.end()


def test_after_a_short_loss_only_changed_pages_are_sent(pair):
    pair.primary.ram.dirty(4096)
    pair.protect(x_verify=True)
    assert pair.primary.counter("ram-bytes") >= 16 * MIB
    # These leave in an epoch that never arrives.
    pair.link.cut()
    pair.primary.ram.dirty(3, first=100)
    pair.primary.write(MIB)
    sent = disk_bytes(pair.primary)
    wait_for(lambda: disk_bytes(pair.primary) > sent, "an epoch")
    pair.lose_link()
    pair.primary.ram.dirty(3, first=200)
    with pair.primary.vm.speculate() as attempt:
        pair.primary.ram.dirty(3, first=300)
        pair.primary.write(2 * MIB)
        attempt.fail()
    pair.primary.write(3 * MIB)

    pair.protect(x_verify=True)
    assert pair.primary.counter("raw-bytes") < MIB
    wait_for(lambda: pair.standby.counter("verified"), "a comparison of RAM and disks")
    assert pair.end()


def test_rewind_while_alone_is_part_of_the_difference(pair):
    pair.primary.ram.dirty(5)
    pair.vm.keep("before")
    pair.primary.write(MIB)
    pair.primary.ram.dirty(5)
    pair.protect()
    pair.lose_link()
    pair.vm.rewind("before")
    pair.protect(x_verify=True)
    assert 0 < disk_bytes(pair.primary) <= pair.primary.counter("compared-bytes") < MIB / 8
    assert pair.end()


def noise(pair, size):
    """Unlike a pattern, this does not shrink on the link."""
    source = pair.primary.image.with_suffix(".noise")
    source.write_bytes(random.Random(size).randbytes(size))
    pair.primary.io(f"write -q -s {source} 0 {size}")


def start_long_resync(pair):
    """The link stands still once 6 MiB of 12 have passed. Returns the old content."""
    pair.protect()
    pair.switch_over()
    old = pair.standby.content()
    noise(pair, 12 * MIB)
    pair.standby.start(incoming=True)
    pair.listen()
    pair.link.budget = 6 * MIB
    pair.replicate(max_bandwidth=16 * MIB)
    wait_for(lambda: disk_bytes(pair.standby) >= 4 * MIB, "a part of the difference")
    return old


@pytest.mark.parametrize("end", ["quit", "kill"])
def test_old_copy_stays_usable_until_the_new_one_is_whole(pair, end):
    old = start_long_resync(pair)
    assert replication(pair.standby.vm)["old-copy"]
    getattr(pair.standby.vm, end)()
    pair.standby.start().qmp("speculation-unprotect")
    assert pair.standby.content() == old


def test_control_old_copy_that_finds_no_room_is_given_up_and_says_so(start_guest, tmp_path):
    pair = start_guest(twins, tmp_path, journal_size=2 * MIB)
    old = start_long_resync(pair)
    assert not replication(pair.standby.vm)["old-copy"]
    assert "no room" in pair.standby.vm.qemu_output()
    pair.standby.vm.quit()
    assert "incomplete copy" in refusal(pair.standby.start().qmp, "speculation-unprotect")
    assert pair.standby.content() != old


@pytest.mark.parametrize("restarts", [False, True])
def test_interrupted_resync_goes_on(pair, restarts):
    start_long_resync(pair)
    pair.lose_link()
    if restarts:
        pair.standby.vm.quit()
        pair.standby.start(incoming=True)
    pair.protect(x_verify=True)
    assert disk_bytes(pair.primary) <= (12 if restarts else 8) * MIB
    assert pair.end()


def test_sync_keeps_to_its_bandwidth(start_guest, tmp_path):
    pair = start_guest(twins, tmp_path, size_mib=4)
    pair.listen()
    assert "at least 65536" in refusal(lambda: pair.replicate(max_bandwidth=1000))
    started = time.monotonic()
    pair.replicate(max_bandwidth=4 * MIB)
    pair.wait_synced()
    assert pair.primary.counter("wire-bytes") <= (time.monotonic() - started + 0.25) * 4 * MIB
    assert pair.end()


def churn(pair, chance):
    for _ in range(chance.randrange(6)):
        size = 512 * chance.randrange(1, 2000)
        place = f"{512 * chance.randrange((pair.size - size) // 512)} {size}"
        write = f"write -q -P {chance.randrange(256)}"
        command = chance.choice([write, write, "write -q -z", "write -q -z -u", "discard -q"])
        speculation = pair.primary.vm.begin() if chance.random() < 0.3 else None
        pair.primary.io(f"{command} {place}")
        pair.primary.ram.dirty(chance.randrange(1, 50), first=chance.randrange(2000))
        if speculation:
            chance.choice([speculation.commit, speculation.fail])()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.thorough_cases(*map(str, range(1, 8)))
def test_any_history_ends_exact(start_guest, tmp_path, seed):
    chance = random.Random(seed)
    format = ("qcow2", "raw")[seed % 2]
    pair = start_guest(
        twins, tmp_path, format=format, size_mib=8, xsync=seed % 4 > 1, iothread=seed % 3 == 0
    )
    for _ in range(8):
        pair.listen()
        pair.link.budget = chance.choice([None, None, chance.randrange(MIB // 4, 2 * MIB)])
        pair.replicate(x_verify=True)
        churn(pair, chance)
        if pair.link.budget is None:
            pair.wait_synced()
            churn(pair, chance)
            assert pair.standby.counter("mismatches") == 0
        if pair.link.budget is None and chance.random() < 0.5:
            pair.switch_over()
            pair.standby.start(incoming=True)
        else:
            pair.lose_link()
            if end := chance.choice([None, pair.standby.vm.quit, pair.standby.vm.kill]):
                end()
                if chance.random() < 0.5:
                    pair.standby.start().quit()
                    scribble(pair.standby, chance.randrange(8) * MIB)
                pair.standby.start(incoming=True)
        churn(pair, chance)
    pair.protect(x_verify=True)
    assert pair.end()
