# SPDX-License-Identifier: GPL-2.0-or-later
"""The storage that the power-cut tests rest on must forget what real storage may."""

import errno
import fcntl
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.storage import powercut

SECTOR = 512


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def overwrite(path, data, offset=0):
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), data, offset)


def cut(storage, seed=0, keep=0.0):
    storage.power_off()
    storage.power_on(seed, keep)


@pytest.fixture
def file(storage):
    """Sixteen stable sectors of "a"."""
    path = storage.path / "file"
    path.write_bytes(b"a" * 16 * SECTOR)
    storage.settle()
    return path


@pytest.mark.parametrize("seed", range(3))
def test_behaves_like_a_file_and_keeps_what_was_synced(storage, file, seed):
    chance = random.Random(seed)
    model = bytearray(file.read_bytes())
    stable = bytes(model)
    for _ in range(300):
        offset = chance.randrange(40_000)
        match chance.choice(["write", "write", "write", "resize", "sync", "cut"]):
            case "write":
                data = chance.choice([bytes, chance.randbytes])(chance.randrange(1, 13_000))
                overwrite(file, data, offset)
                model = model.ljust(offset, b"\0")
                model[offset : offset + len(data)] = data
            case "resize":
                os.truncate(file, offset)
                model = model[:offset].ljust(offset, b"\0")
            case "sync":
                sync(file)
                stable = bytes(model)
            case "cut":
                cut(storage)
                model = bytearray(stable)
        assert file.read_bytes() == model


def test_unsynced_writes_are_lost_reordered_and_torn_between_sectors(storage, file):
    outcomes = set()
    for seed in range(100):
        overwrite(file, b"a" * 16 * SECTOR)
        sync(file)
        overwrite(file, b"b" * 8 * SECTOR)
        overwrite(file, b"c" * 8 * SECTOR, 8 * SECTOR)
        cut(storage, seed, keep=0.5)
        data = file.read_bytes()
        assert data == b"".join(bytes([first]) * SECTOR for first in data[::SECTOR])
        outcomes.add(data[::SECTOR].decode())
    assert {"a" * 16, "a" * 8 + "c" * 8, "b" * 8 + "a" * 8, "b" * 8 + "c" * 8} < outcomes


def test_the_seed_decides(tmp_path):
    def outcome(seed):
        with powercut.mount(tmp_path / "mount") as storage:
            path = storage.path / "file"
            path.write_bytes(bytes(64 * SECTOR))
            storage.settle()
            for sector in range(64):
                overwrite(path, b"x" * SECTOR, sector * SECTOR)
            cut(storage, seed, keep=0.5)
            return path.read_bytes()

    assert outcome(1) == outcome(1) != outcome(2)
    assert not os.path.ismount(tmp_path / "mount")


def test_names_need_a_sync_of_their_folder(storage, file):
    for synced, expected in [("new", ["file"]), (".", ["new", "renamed"])]:
        (storage.path / "new").write_bytes(b"x")
        file.rename(storage.path / "renamed")
        sync(storage.path / synced)
        cut(storage)
        assert sorted(path.name for path in storage.path.iterdir()) == expected
    assert (storage.path / "new").read_bytes() == b""


def test_a_failed_sync_drops_the_data_and_the_next_one_succeeds(storage, file):
    overwrite(file, b"b")
    storage.fail_syncs(errno.EIO, times=1)
    with pytest.raises(OSError, match="Input/output error"):
        sync(file)
    sync(file)
    assert file.read_bytes()[:1] == b"b"
    storage.evict()
    assert file.read_bytes()[:1] == b"a"
    cut(storage, keep=1.0)
    assert file.read_bytes()[:1] == b"a"


def test_write_faults_strike_by_name_until_mended(storage, file):
    storage.fail_writes(errno.ENOSPC, "fi*")
    (storage.path / "other").write_bytes(b"x")
    with pytest.raises(OSError, match="No space"):
        overwrite(file, b"b")
    storage.mend()
    overwrite(file, b"b")
    assert storage.counters("file").errors == 1


def test_a_sync_does_not_cover_a_write_that_overlaps_it(storage, file):
    overwrite(file, b"b")
    script = "import os, sys; os.fdatasync(os.open(sys.argv[1], os.O_RDWR))"
    with storage.stalled_syncs("file"):
        syncer = subprocess.Popen([sys.executable, "-c", script, file], env=storage.environment)
        storage.wait_stalled()
        overwrite(file, b"c", 1)
    assert syncer.wait() == 0
    cut(storage)
    assert file.read_bytes()[:3] == b"baa"


def test_a_cut_fails_the_syncs_in_flight(storage, file):
    with ThreadPoolExecutor() as pool, storage.stalled_syncs():
        syncing = pool.submit(sync, file)
        storage.wait_stalled()
        storage.power_off()
        assert syncing.exception().errno == errno.EIO


def test_the_power_can_go_at_a_chosen_step(storage, file):
    storage.power_off_at(3)
    overwrite(file, b"b")
    sync(file)
    with pytest.raises(OSError, match="Input/output error"):
        overwrite(file, b"c")
    assert not storage.powered


def test_syncs_and_writes_take_their_time(storage, file):
    storage.set_sync_latency(0.03)
    storage.set_write_rate(1_000_000)
    start = time.monotonic()
    overwrite(file, bytes(50_000))
    sync(file)
    assert time.monotonic() - start >= 0.08
    assert storage.counters("file").syncs == 1


def test_allocation_and_locks_work(file):
    with file.open("r+b") as first, file.open("r+b") as second:
        os.posix_fallocate(first.fileno(), 0, 1 << 30)
        assert file.stat().st_size == 1 << 30
        assert os.lseek(first.fileno(), 0, os.SEEK_HOLE) == 16 * SECTOR
        fcntl.flock(first, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
