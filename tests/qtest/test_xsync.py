# SPDX-License-Identifier: GPL-2.0-or-later
"""xsync completes flushes honestly while early ones would slow the VM's clients down."""

import pytest

from lab.host import wait_for
from lab.machines.devices import Disk, Nic, create_image
from lab.qtest.guest import bare_guest
from tests.support.guests.bare import assert_held, numbered

TURNS = 100


@pytest.fixture
def database(storage, start_guest):
    devices = storage, Disk("disk", create_image(storage.path / "disk", 1)), Nic("net")
    return start_guest(bare_guest, *devices, xsync=True, journal_size=16 << 20)


def start_commit(guest):
    """Returns once QEMU has chosen how to complete the flush."""

    def flushes():
        return guest.vm.qmp("query-speculation")["journal"]["guest-flushes"]

    guest.disks["disk"].write(0, b"commit")
    before, flush = flushes(), guest.disks["disk"].start_flush()
    wait_for(lambda: flushes() > before, "the flush to arrive")
    guest.bus.settle()
    return flush


def commit_is_early(guest, storage, replies):
    """One commit, and so many replies to other clients while the disk syncs."""
    net, lines = guest.ports["net"], numbered("reply", replies)
    with storage.stalled_syncs():
        flush = start_commit(guest)
        net.say(*lines)
        if is_early := flush.is_done():
            assert_held(guest, "net")
        else:
            assert [net.outside.receive() for _ in lines] == lines
    flush.wait()
    if is_early:
        assert [net.outside.receive() for _ in lines] == lines
    return is_early


@pytest.mark.parametrize(
    ("replies", "early_seconds", "honest_seconds", "honest_commits"),
    [(7, 0.2, 0.1, range(70, 90)), (7, 0.05, 0.1, range(8, 9)), (1, 0.2, 0.1, range(1))],
    ids=["clients-wait", "early-is-faster", "little-output"],
)
def test_the_faster_way_is_kept(
    database, storage, replies, early_seconds, honest_seconds, honest_commits
):
    honest = 0
    for _ in range(TURNS):
        is_early = commit_is_early(database, storage, replies)
        database.step_guest_clock(early_seconds if is_early else honest_seconds)
        honest += not is_early
    assert honest in honest_commits


def test_honest_flush_does_not_outwait_stalled_storage(database, storage):
    while commit_is_early(database, storage, 7):
        database.step_guest_clock(0.1)
    net = database.ports["net"]
    with storage.stalled_syncs():
        flush = start_commit(database)
        database.step_guest_clock(0.9)
        database.bus.settle()
        assert not flush.is_done()
        database.step_guest_clock(0.2)
        flush.wait()
        net.say("durable")
        assert_held(database, "net")
    assert net.outside.receive() == "durable"
