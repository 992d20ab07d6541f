# SPDX-License-Identifier: GPL-2.0-or-later
"""What the tests of disks, xsync and the journal share."""

import errno
import hashlib
import itertools
import os
import subprocess
from contextlib import contextmanager

import pytest

from lab.host import wait_for
from lab.machines.devices import Args
from lab.machines.vm import StartError, start
from lab.storage.disk_rig import IMAGES, Drive

XSYNC = {"xsync": True}
MIB = 1 << 20

with_and_without_xsync = pytest.mark.parametrize("properties", [{}, XSYNC], ids=["plain", "xsync"])

# Each new arrangement of buses costs a boot, so there are only these two.
FILE_AND_NBD = (Drive("qcow2", cache="none"), Drive("nbd"))
EVERY_BUS = (
    Drive("qcow2", "virtio", iothread=True),
    Drive("nbd", "scsi"),
    Drive("raw", "ahci"),
    Drive("qcow2", "ide"),
    Drive("raw", "virtio", "writethrough"),
    Drive("qcow2", "scsi", "writethrough", iothread=True),
    Drive("nbd", "ahci", "writethrough"),
)


def assert_same(found, expected):
    """Compares the stamps of disks, and names the first runs of sectors that differ."""
    __tracebackhide__ = True
    runs = []
    for disk, pair in enumerate(zip(found, expected, strict=True)):
        first = 0
        for (stamp, wanted), run in itertools.groupby(zip(*pair, strict=True)):
            count = len(list(run))
            if stamp != wanted:
                runs.append(f"disk {disk}, sectors {first}+{count}: {stamp} instead of {wanted}")
            first += count
    if runs:
        pytest.fail("\n".join([f"{len(runs)} runs of sectors differ", *runs[:8]]))


def wait_for_images(rig, expected):
    wait_for(lambda: rig.images() == expected, "the writes to reach the images")


def wait_for_journal_file(vm):
    """Until it has every record. The count of syncs rises before each has written anything."""
    wait_for(lambda: not vm.qmp("query-speculation")["journal"]["pending-bytes"], "a sync")


def completed_flushes(guest):
    """As the guest sees them."""
    return sum(disk["stats"]["flush_operations"] for disk in guest.vm.qmp("query-blockstats"))


def wait_for_flushes(guest, count):
    wait_for(lambda: completed_flushes(guest) >= count, f"{count} flushes to complete")


def await_error(guest, file, error):
    event = guest.vm.wait_event("SPECULATION_STORAGE_ERROR").data
    assert file.name in event["file"]
    assert event["reason"] == os.strerror(error)
    assert event["nospace"] == (error == errno.ENOSPC)
    wait_for(lambda: "storage-error" in guest.vm.status().waiting, "the VM to wait")
    return event


def start_and_quit(rig):
    with start(rig.machine({}, Args(["-S"]))) as vm:
        vm.quit()


def allocate(rig, history):
    """Fills the images. Otherwise a write to qcow2 may itself wait for a sync of metadata."""
    with rig.run(None) as stock:
        for disk in range(len(rig.drives)):
            stock.client.run(history.fill(disk))
        stock.vm.quit()


def crash(rig, seed=0):
    """Leaves acknowledged writes that only the journal has, and returns their history."""
    history = rig.history(seed)
    with rig.run(XSYNC) as guest, rig.storage.stalled_syncs(IMAGES):
        for _ in range(6):
            guest.client.run(history.flushed_writes(4))
        rig.cut(guest)
    assert_same(rig.images(), history.start)
    return history


@contextmanager
def nothing_written(rig):
    def digests():
        files = (path for path in rig.folder.parent.rglob("*") if path.is_file())
        return {path: hashlib.sha1(path.read_bytes()).digest() for path in files}

    before = digests()
    yield
    assert digests() == before


def start_up_refusal(rig, properties=XSYNC):
    with nothing_written(rig), pytest.raises(StartError) as refused, rig.run(properties):
        pass
    assert refused.value.status == 1
    return refused.value.output


def command_refusal(rig, verb="recover"):
    with nothing_written(rig):
        done = rig.journal_command(verb)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def assert_refused(rig, cause):
    assert cause in start_up_refusal(rig)
    assert cause in command_refusal(rig)


def stock_io(image, format, command):
    """What a stock qemu-io complains of, or nothing."""
    words = ["qemu-io", "-f", format, "-c", command, image]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    return (done.stderr or done.stdout) if done.returncode else ""
