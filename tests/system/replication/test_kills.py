# SPDX-License-Identifier: GPL-2.0-or-later
"""Either side may die at any moment of the first sync, and of an epoch."""

import random
import time
from collections import Counter

import pytest

from lab.host import wait_for
from lab.hosts.cluster import replication, wait_state
from lab.network.frames import HEAD_BYTES, Frame, Place
from tests.support.guests.replicated import HELD_PAGES, assert_takeover_is_refused, replicated_guest

pytestmark = pytest.mark.fresh(guest=replicated_guest)

# Where the link stands still when a side is killed: a direction, and a place in it.
FIRST_SYNC = {
    "greeting": ("to_standby", 5),
    "hello": ("to_standby", Place(Frame.HELLO, -1)),
    "accept": ("to_primary", Place(Frame.ACCEPT)),
    "first-pages": ("to_standby", Place(Frame.EPOCH_PART, HEAD_BYTES + 1)),
    "end-of-a-batch": ("to_standby", Place(Frame.EPOCH_END, -1)),
    "ack-of-a-batch": ("to_primary", Place(Frame.ACK)),
    "later-pages": ("to_standby", Place(Frame.EPOCH_PART, -1, skip=12)),
}
EPOCH = {
    "unsent": ("to_standby", Place(Frame.EPOCH_PART)),
    "in-a-head": ("to_standby", Place(Frame.EPOCH_PART, 9)),
    "in-a-part": ("to_standby", Place(Frame.EPOCH_PART, -1)),
    "before-its-end": ("to_standby", Place(Frame.EPOCH_END)),
    "last-byte": ("to_standby", Place(Frame.EPOCH_END, -1)),
    "ack": ("to_primary", Place(Frame.ACK)),
    "in-the-ack": ("to_primary", Place(Frame.ACK, -1)),
}


def stall_first_sync(pair, stage):
    """Returns a connection on which speculation-replicate may still be under way."""
    uri = pair.listen(relay=True)
    direction, place = FIRST_SYNC[stage]
    getattr(pair.link, direction).cut(place)
    if direction == "to_primary":
        # A small guest fits whole in the batches that are sent ahead of an acknowledgement.
        pair.link.to_standby.cut(Place(Frame.EPOCH_END, skip=1))
    pending = pair.start_replicate(uri)
    getattr(pair.link, direction).wait_struck()
    return pending


@pytest.mark.parametrize("stage", FIRST_SYNC)
def test_standby_killed_in_the_first_sync(guest, stage):
    standby = guest.pair.start_standby()
    with guest.loaded():
        pending = stall_first_sync(guest.pair, stage)
        guest.count()
        standby.kill()
        guest.pair.link.close()
        pending.exception()
        wait_state(guest.vm, "off")
        guest.count()
    assert guest.vm.status().waiting == ()


def test_primary_killed_at_each_stage_of_the_first_sync(guest):
    """Each victim is a guest of its own, that is still booting."""
    pair, real = guest.pair, guest.vm
    guest.write_note("real")
    standby = pair.start_standby()
    for stage in FIRST_SYNC:
        folder = pair.folder / f"victim-{stage}"
        folder.mkdir()
        pair.primary = pair.start(pair.with_blank_images(pair.machine, folder), pair.host_of(real))
        # The firmware has loaded a kernel that does not compress.
        wait_for(lambda: "CS64" in pair.primary.hmp("info registers"), "the victim's kernel")
        pending = stall_first_sync(pair, stage)
        pair.discard(pair.primary)
        pair.link.close()
        pending.exception()
        wait_for(lambda: replication(standby)["link"] != "up", "the standby to notice")
        assert_takeover_is_refused(standby)

    pair.primary = real
    pair.replicate(replication(standby)["uri"], x_verify=True)
    pair.wait_protected()
    guest.fail_over()
    guest.assert_note("real")
    guest.assert_healthy()


def stall_epoch(guest, stage, **options):
    """Leaves the link standing in an epoch of several frames, and a reply waiting for it."""
    pair = guest.pair
    pair.protect(relay=True, **options)
    guest.write_note(stage)
    guest.start_large_epoch()
    direction, place = EPOCH[stage]
    getattr(pair.link, direction).cut(place)
    if direction == "to_primary":
        pair.link.to_standby.mend()
    getattr(pair.link, direction).wait_struck()
    guest.request_held_reply()


@pytest.mark.parametrize("stage", EPOCH)
@pytest.mark.thorough_cases("unsent", "in-a-head", "in-a-part", "before-its-end", "in-the-ack")
def test_primary_killed_in_an_epoch(guest, stage):
    with guest.loaded():
        stall_epoch(guest, stage)
        guest.fail_over()
        guest.expect_reply()
    guest.assert_note(stage)


@pytest.mark.parametrize("stage", EPOCH)
@pytest.mark.thorough_cases("unsent", "in-a-head", "in-a-part", "before-its-end", "in-the-ack")
def test_standby_killed_in_an_epoch(guest, stage):
    with guest.loaded():
        stall_epoch(guest, stage)
        guest.pair.standby.kill()
        guest.pair.link.close()
        guest.expect_reply()
    guest.assert_note(stage)
    assert replication(guest.vm)["state"] == "off"


def kill_at_random(guest, chance, number):
    """One side dies while a client counts. Returns which."""
    pair = guest.pair
    victim = chance.choice(["primary"] * 4 + ["standby", "syncing standby"])
    pair.start_standby()
    pair.replicate(pair.listen())
    if victim != "syncing standby":
        pair.wait_protected()
    guest.write_note(number)
    if chance.random() < 0.3:
        guest.vm.agent.start("dirty", chance.randrange(HELD_PAGES))
    guest.count(chance.randrange(4))
    # Nothing sends a frame again, so a reply that came must be accounted for.
    guest.frames.outside.send("add")
    guest.request()
    time.sleep(chance.expovariate(1 / 0.01))
    if victim == "primary":
        guest.vm.kill()
        heard = guest.frames.outside.receive(0)
        guest.fail_over()
    else:
        pair.discard(pair.standby)
        heard = guest.frames.outside.receive()
        wait_state(guest.vm, "off")
    guest.expect_reply()
    guest.frames.outside.send("get")
    guest.frames.outside.send("end")
    *_, counter = iter(guest.frames.outside.receive, "end")
    assert heard in (None, counter)
    guest.assert_note(str(number))
    return victim


@pytest.mark.parametrize(
    "kills",
    [6, pytest.param(200, marks=[pytest.mark.long, pytest.mark.timeout(3600)])],
)
def test_random_kills(guest, kills):
    chance = random.Random(kills)
    with guest.loaded():
        victims = Counter(kill_at_random(guest, chance, number) for number in range(kills))
    print(dict(victims))
    guest.assert_healthy()
