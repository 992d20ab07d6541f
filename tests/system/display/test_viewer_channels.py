# SPDX-License-Identifier: GPL-2.0-or-later
"""All else that a viewer is told passes the gate too: cursor, sound, clipboard and lights."""

import pytest

from lab.guests.desktop import CLIPBOARD_PORT
from lab.host import wait_for
from tests.support.guests.desk import FORBIDDEN, desk_guest

SCROLL_LOCK = 1
SECOND_OF_FRAMES, FRAME_BYTES = 48000, 4


@pytest.fixture
def desk(start_guest):
    return start_guest(desk_guest, "virtio-vga")


@pytest.fixture(params=["hda", pytest.param("ac97", marks=pytest.mark.long)])
def loud_desk(request, start_guest):
    return start_guest(desk_guest, "virtio-vga", request.param)


def play(desk, level, seconds=0.5):
    desk.call("tone", level)
    wait_for(lambda: int(desk.call("played")) > seconds * SECOND_OF_FRAMES, "the guest to play")


def wait_agent(desk):
    """The clipboard works once the guest has answered the viewer's greeting."""
    probe, last = f"probe {desk.shade()}", f"last {desk.shade()}"

    def arrives():
        desk.spice.send("copy", probe)
        return desk.call("paste") == probe

    wait_for(arrives, "the clipboard to work")
    # After this one, no probe is still on its way.
    desk.spice.send("copy", last)
    wait_for(lambda: desk.call("paste") == last, "the last probe")


def test_cursor_is_held_and_goes_back(desk):
    kept, committed = desk.shade(), desk.shade()
    desk.call("cursor", kept, 10, 20)
    for viewer in desk.viewers:
        viewer.wait(f"cursor {kept}")
    with desk.vm.speculate() as attempt:
        desk.call("cursor", FORBIDDEN, 111, 222)
        desk.wait_held()
        attempt.fail()
    with desk.vm.speculate():
        desk.call("cursor", committed, 30, 40)
        desk.wait_held()
        desk.assert_never_told(f"cursor {committed}")
    for viewer in desk.viewers:
        viewer.wait(f"cursor {committed}")
    desk.spice.wait("pointer 30 40")

    desk.call("cursor", 0, 0, 0)
    desk.spice.wait("cursor 0")
    with desk.vm.speculate() as attempt:
        desk.call("cursor", FORBIDDEN, 111, 222)
        attempt.fail()
    desk.wait_picture(desk.paint())
    assert desk.spice.news("cursor")[-1] == "cursor 0"
    desk.assert_never_told(f"cursor {FORBIDDEN}")
    desk.assert_never_told("pointer 111 222")


def test_checkpoint_copies_only_the_pixels_that_changed(desk):
    desk.set_mode(1920, 1080)
    screen_pages = 1920 * 1080 * 4 // 4096

    def pages_copied(*area):
        # While one is open, no page is copied ahead of the pause.
        before = desk.vm.begin()
        desk.call("paint", desk.shade(), *area)
        desk.vm.begin().commit()
        before.commit()
        return desk.vm.status().pause.last_pages

    # Linux transfers the whole buffer to the device, also for so small a change.
    assert 0 < min(pages_copied(0, 0, 16, 16) for _ in range(3)) < screen_pages / 4


def test_window_size_that_came_in_a_failed_speculation_reaches_the_guest(desk):
    def preferred_mode():
        return desk.vm.agent.run("cd /sys/class/drm/card0-*; echo detect >status; head -n 1 modes")

    wait_agent(desk)
    size = f"{600 + 8 * desk.shade()}x700"
    with desk.vm.speculate() as attempt:
        desk.spice.send("resize", *size.split("x"))
        wait_for(lambda: preferred_mode() == size, "the guest to learn the size")
        attempt.fail()
    wait_for(lambda: preferred_mode() == size, "the guest to learn it again")


def test_clipboard_is_held_until_commit_and_lost_on_failure(desk):
    wait_agent(desk)
    with desk.vm.speculate() as attempt:
        desk.call("copy", "failed")
        desk.wait_held("clipboard")
        attempt.fail()
    with desk.vm.speculate():
        desk.call("copy", "committed")
        desk.wait_held("clipboard")
        assert not desk.spice.news("grab")
    desk.spice.wait("clipboard committed")
    assert desk.spice.news("grab") == ["grab"]


def test_viewers_copy_into_a_failed_speculation_is_replayed(desk):
    wait_agent(desk)
    with desk.vm.speculate() as attempt:
        desk.spice.send("copy", "from the viewer")
        desk.wait_held("clipboard")  # the guest asks for the text
        attempt.fail()
    wait_for(lambda: desk.call("paste") == "from the viewer", "the text")


def test_viewer_hears_of_the_agents_end_on_commit_only(desk):
    wait_agent(desk)
    desk.forget()
    with desk.vm.speculate() as attempt:
        desk.call("clipboard-close")
        desk.wait_held("clipboard")
        attempt.fail()
    wait_agent(desk)
    with desk.vm.speculate():
        desk.call("clipboard-close")
        desk.wait_held("clipboard")
        desk.assert_never_told("agent 0")
    desk.spice.wait("agent 0")
    desk.call("clipboard-open", CLIPBOARD_PORT)
    wait_agent(desk)


def test_keyboard_lights_change_on_commit_only(desk):
    with desk.vm.speculate() as attempt:
        desk.call("scroll-lock", 1)
        desk.wait_held("indicators")
        attempt.fail()
    with desk.vm.speculate():
        desk.call("scroll-lock", 1)
        desk.wait_held("indicators")
        desk.assert_never_told(f"lights {SCROLL_LOCK}")
    desk.spice.wait(f"lights {SCROLL_LOCK}")
    desk.call("scroll-lock", 0)


def test_pointer_mode_changes_on_commit_only(desk):
    mice = {mouse["absolute"]: mouse["index"] for mouse in desk.vm.qmp("query-mice")}
    with desk.vm.speculate():
        desk.vm.hmp(f"mouse_set {mice[True]}")
        desk.wait_held("indicators")
        desk.assert_never_told("absolute 1")
    desk.spice.wait("absolute 1")
    desk.forget()
    desk.vm.hmp(f"mouse_set {mice[False]}")
    desk.spice.wait("absolute 0")


def test_cursor_sound_and_clipboard_go_on_after_a_failover(desk):
    desk.pair.protect()
    shade = desk.shade()
    desk.call("cursor", shade, 5, 5)
    desk.spice.wait(f"cursor {shade}")
    play(desk, 7)
    desk.spice.wait("sound 7")

    desk.fail_over()
    for viewer in desk.viewers:
        viewer.wait(f"cursor {shade}")
    desk.spice.wait("sound 7")
    desk.call("tone", 0)
    wait_agent(desk)
    desk.call("copy", "afterwards")
    desk.spice.wait("clipboard afterwards")


def test_sound_is_held_until_commit(loud_desk):
    desk = loud_desk
    with desk.vm.speculate():
        play(desk, 5)
        desk.call("tone", 0)
        desk.wait_held("speakers")
        desk.assert_never_told("sound 5")
    desk.spice.wait("sound 5")


def test_failed_sound_is_never_heard_and_the_tune_goes_on(loud_desk):
    desk = loud_desk
    play(desk, 4)
    desk.spice.wait("sound 4")
    with desk.vm.speculate() as attempt:
        play(desk, 20, seconds=1.5)  # more than is kept
        status = desk.vm.status()
        (held,) = (each.held_bytes for each in status.channels if each.kind == "audio")
        assert not status.waiting
        assert 0 < held < 1.25 * SECOND_OF_FRAMES * FRAME_BYTES
        attempt.fail()
    play(desk, 6)
    desk.spice.wait("sound 6")
    assert max(int(line.split()[1]) for line in desk.spice.news("sound")) == 6


def test_viewer_hears_of_the_microphones_use_on_commit_only(loud_desk):
    desk = loud_desk
    with desk.vm.speculate() as attempt:
        desk.call("record")
        desk.wait_held("indicators")
        attempt.fail()
    desk.wait_picture(desk.paint())
    desk.assert_never_told("microphone")
    desk.call("record")
    desk.spice.wait("microphone")
