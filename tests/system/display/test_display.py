# SPDX-License-Identifier: GPL-2.0-or-later
"""A viewer sees a screen that has committed, and no other. Pixels are compared."""

import fcntl
import random
import termios
import time

import pytest

from lab.guests.desktop.viewers import screendump
from lab.host import wait_for
from lab.hosts.cluster import frozen
from lab.machines.vm import held_items
from tests.support.guests.desk import FORBIDDEN, HEIGHT, KEY_A, KEY_S, WIDTH, desk_guest
from tests.support.observe import assert_kernel_is_healthy, reboot_guest

CARDS = [
    "VGA",
    "virtio-vga",
    pytest.param("virtio-gpu-pci", marks=pytest.mark.long),
    pytest.param("bochs-display", marks=pytest.mark.long),
]


def is_drained(channel):
    return fcntl.ioctl(channel.socket, termios.TIOCOUTQ, bytes(4)) == bytes(4)


@pytest.fixture(scope="module", params=CARDS)
def card(request):
    return request.param


@pytest.fixture
def desk(start_guest, card):
    desk = start_guest(desk_guest, card)
    yield desk
    desk.assert_never_told(f"shade {FORBIDDEN}")


@pytest.mark.quick
def test_frame_is_held_until_commit(desk):
    with desk.vm.speculate():
        shade = desk.shade()
        desk.call("paint", shade, 33, 50, 301, 77)
        desk.wait_held()
        desk.assert_picture(desk.shown)
        desk.assert_never_told(f"shade {shade}")
    desk.wait_picture(desk.shown.painted(shade, 33, 50, 301, 77))


def test_failed_frame_is_never_seen_and_viewers_stay(desk):
    with desk.vm.speculate() as attempt:
        desk.call("paint", FORBIDDEN)
        desk.wait_held()
        attempt.fail()
    desk.assert_picture_stays(desk.shown)


def test_resolution_changes_on_commit_only(desk):
    with desk.vm.speculate() as attempt:
        desk.call("mode", 1024, 768, FORBIDDEN)
        desk.wait_held()
        desk.assert_picture(desk.shown)
        attempt.fail()
    desk.wait_picture(desk.paint())
    with desk.vm.speculate():
        larger = desk.set_mode(800, 600)
        desk.wait_held()
        desk.assert_never_told("size 800 600")
    desk.wait_picture(larger)
    desk.assert_never_told("size 1024 768")


def test_viewer_that_comes_during_a_speculation_sees_its_beginning(desk):
    before = desk.paint()
    with desk.vm.speculate() as attempt:
        desk.call("paint", FORBIDDEN)
        desk.wait_held()
        desk.connect()
        desk.wait_picture(before)
        attempt.fail()


def test_overlapping_speculations_show_each_as_it_commits(desk):
    first = desk.vm.begin()
    one = desk.paint()
    second = desk.vm.begin()
    two = desk.paint()
    third = desk.vm.begin()
    desk.call("paint", FORBIDDEN)
    desk.assert_picture(desk.shown)
    first.commit()
    desk.wait_picture(one)
    third.fail()
    desk.assert_picture(one)
    second.commit()
    desk.wait_picture(two)


def test_drawing_never_makes_the_vm_wait(desk):
    with desk.vm.speculate():
        for _ in range(70):  # more than held-limit, were each frame kept
            desk.vm.begin().commit()
            last = desk.paint()
        status = desk.vm.status()
        assert not status.waiting
        assert 0 < held_items(desk.vm, "display") <= 64
    desk.wait_picture(last)


@pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.long)])
def test_random_drawing_and_rollbacks_end_in_the_committed_picture(desk, rounds):
    chance, expected = random.Random(rounds), desk.shown
    for _ in range(rounds):
        fails = chance.random() < 0.5
        shade = FORBIDDEN if fails else desk.shade()
        left, top = chance.randrange(WIDTH - 1), chance.randrange(HEIGHT - 1)
        area = (left, top, chance.randint(left + 1, WIDTH), chance.randint(top + 1, HEIGHT))
        with desk.vm.speculate() as attempt:
            if fails:
                # The rollback may come at any point of the drawing.
                verb = chance.choice([("paint", shade, *area), ("mode", 800, 600, shade)])
                desk.vm.agent.start(*verb)
                wait_for(lambda: is_drained(desk.vm.channel("agent")), "QEMU to read the request")
                time.sleep(chance.random() * 0.05)
                attempt.fail()
            else:
                desk.call("paint", shade, *area)
                expected = expected.painted(shade, *area)
    desk.wait_picture(expected)
    assert_kernel_is_healthy(desk.vm)


@pytest.mark.parametrize("protocol", ["spice", "vnc"])
@pytest.mark.thorough_cases("VGA-spice", "VGA-vnc")
def test_keys_typed_into_a_failed_speculation_are_replayed(desk, protocol):
    with desk.vm.speculate() as attempt:
        getattr(desk, protocol).press(KEY_A)
        desk.wait_held()
        attempt.fail()
    desk.wait_picture(desk.shown.painted(KEY_A, 0, 0, 16, 16))


@pytest.mark.thorough_cases("VGA")
def test_key_does_not_stick_when_its_release_is_dropped(desk):
    def wait_key(state):
        wait_for(lambda: desk.call("is-down", KEY_S) == state, "the key to move")

    desk.spice.send("down", KEY_S)
    wait_key("1")
    with desk.vm.speculate() as attempt:
        desk.spice.send("up", KEY_S)
        wait_key("0")
        attempt.fail(input="drop")
    wait_key("0")


@pytest.mark.thorough_cases("virtio-vga")
def test_frame_waits_for_the_standby_and_is_there_after_a_failover(desk):
    standby = desk.pair.protect()
    with frozen(standby):
        desk.vnc.press(KEY_A)
        desk.wait_held()
        desk.assert_picture(desk.shown)
    desk.wait_picture(desk.shown.painted(KEY_A, 0, 0, 16, 16))

    seen = desk.set_mode(800, 600)
    desk.wait_picture(seen)
    desk.vm.begin()
    desk.call("paint", FORBIDDEN)
    desk.wait_held()
    desk.assert_never_told(f"shade {FORBIDDEN}")
    desk.fail_over()
    desk.wait_picture(seen)

    desk.spice.press(KEY_S)
    desk.wait_picture(seen.painted(KEY_S, 0, 0, 16, 16))
    assert_kernel_is_healthy(desk.vm)


def test_rollback_undoes_a_screen_that_was_switched_off_or_on(desk):
    with desk.vm.speculate() as attempt:
        desk.call("blank")
        attempt.fail()
    desk.assert_picture(desk.shown)
    desk.assert_picture_stays(desk.shown)

    desk.call("blank")
    off = screendump(desk.vm)
    with desk.vm.speculate() as attempt:
        desk.call("mode", 1024, 768, FORBIDDEN)
        desk.wait_held()
        attempt.fail()
    assert screendump(desk.vm) == off


@pytest.mark.long
def test_rollback_undoes_a_reboot(desk):
    with desk.vm.speculate() as attempt:
        reboot_guest(desk.vm)
        desk.call("mode", 800, 600, FORBIDDEN)
        desk.assert_picture(desk.shown)
        attempt.fail()
    desk.assert_picture(desk.shown)
    desk.vm.agent.wait_ready()
    desk.assert_picture_stays(desk.shown)
    assert not any(viewer.news("size") for viewer in desk.viewers)
