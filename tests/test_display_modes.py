# SPDX-License-Identifier: GPL-2.0-or-later
"""Screens with xsync and with allow, and through QEMU's own migration."""

import time
from dataclasses import replace

import pytest
from desk import FORBIDDEN, HEIGHT, KEY_A, WIDTH
from observe import QUIET

from lab import saved
from lab.desktop import desktop_machine, echo_keys
from lab.desktop.viewers import picture, screendump, view
from lab.devices import Disk, create_image
from lab.host import wait_for

FIRST = picture(WIDTH, HEIGHT, 1)


def test_echo_of_a_saved_key_waits_for_the_disk_but_the_guest_does_not(launch, storage):
    disk = Disk("disk", create_image(storage.path / "disk", 8))
    properties = {"xsync": True, "rollback": False, "journal-size": 32 << 20}
    vm = launch(replace(desktop_machine("virtio-vga", storage, disk), speculation=properties))
    vm.agent.call("mode", WIDTH, HEIGHT, 1)
    echo_keys(vm, "/dev/vda")

    def display_waits_for():
        return next(each.waits_for for each in vm.status().channels if each.name == "display")

    with view(vm, "spice") as viewer:
        viewer.wait_picture(FIRST)
        with storage.stalled_syncs():
            viewer.press(KEY_A)
            wait_for(lambda: display_waits_for() == ("disk",), "the echo")
            assert screendump(vm) == FIRST
            assert viewer.picture() == FIRST
        viewer.wait_picture(FIRST.painted(KEY_A, 0, 0, 16, 16))

    # A screendump waits for a disk that is merely slow.
    storage.set_sync_latency(0.05)
    vm.agent.run("echo >/dev/vda")
    vm.agent.call("paint", 2)
    wait_for(lambda: screendump(vm) == picture(WIDTH, HEIGHT, 2), "the new picture")


def test_allowed_screen_and_sound_show_a_speculation_and_take_it_back(launch):
    """Also the control of the other tests: viewers do report what gets past the gate."""
    allow = {"allow": ["agent", "display", "sound"]}
    vm = launch(replace(desktop_machine("VGA", sound="hda"), speculation=allow))
    vm.agent.call("mode", WIDTH, HEIGHT, 1)
    with view(vm, "spice") as spice, view(vm, "vnc") as vnc:
        with vm.speculate() as attempt:
            vm.agent.call("mode", 800, 600, FORBIDDEN)
            vm.agent.call("tone", 20)
            spice.wait("sound 20")
            for viewer in (spice, vnc):
                viewer.wait(f"shade {FORBIDDEN}")
                viewer.wait("size 800 600")
            attempt.fail()
        for viewer in (spice, vnc):
            viewer.wait_picture(FIRST)


@pytest.mark.long
@pytest.mark.parametrize("before", [{}, None], ids=["speculative", "stock"])
def test_saved_virtio_gpu_resumes_with_its_picture_and_rolls_back(launch, tmp_path, before):
    machine = desktop_machine("virtio-vga")
    vm = launch(replace(machine, speculation=before))
    vm.agent.call("mode", WIDTH, HEIGHT, 1)
    saved.save(vm, tmp_path / "state")
    with saved.resume(machine, tmp_path / "state") as vm, view(vm, "spice") as viewer:
        viewer.wait_picture(FIRST)
        with vm.speculate() as attempt:
            vm.agent.call("paint", FORBIDDEN)
            attempt.fail()
        time.sleep(QUIET)
        assert viewer.picture() == screendump(vm) == FIRST
