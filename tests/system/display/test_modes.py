# SPDX-License-Identifier: GPL-2.0-or-later
"""Screens and sound with xsync, with allow, under libvirt, in migration, and on rarer devices."""

import array
from dataclasses import replace

import pytest

from lab.guests.desktop import desktop_files, desktop_machine, echo_keys
from lab.guests.desktop.viewers import picture, screendump, view, view_socket
from lab.host import wait_for
from lab.hosts.cluster import replication
from lab.hosts.libvirt_guest import AGENT_CHANNEL
from lab.hosts.libvirt_host import IMAGES, SOCKETS
from lab.machines import saved
from lab.machines.devices import Args, Disk, create_image
from lab.machines.machine import Machine
from lab.machines.vm import held_items
from tests.support.guests.desk import FORBIDDEN, HEIGHT, KEY_A, WIDTH
from tests.support.guests.talker import talker_guest
from tests.support.observe import reboot_guest

FIRST = picture(WIDTH, HEIGHT, 1)


@pytest.mark.thorough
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
        assert screendump(vm) == FIRST
        vm.agent.call("paint", 2, 0, 0, 8, 8)
        viewer.wait_picture(FIRST.painted(2, 0, 0, 8, 8))
        assert f"shade {FORBIDDEN}" not in viewer.news()


@pytest.mark.thorough
@pytest.mark.fresh(guest=talker_guest)
def test_screendump_of_a_text_console_shows_only_what_has_committed(guest):
    def write(text):
        guest.vm.agent.run(f"printf '\\033[?25l\\033[2J\\033[H{text}' >/dev/tty0")

    vm = guest.vm
    write("before")
    before = screendump(vm)
    with vm.speculate() as attempt:
        write("failed")
        assert screendump(vm) == before
        attempt.fail()
    assert screendump(vm) == before
    with vm.speculate():
        write("committed")
    assert screendump(vm) != before


@pytest.mark.long
def test_screen_survives_a_reboot_under_replication_and_then_a_failover(launch_cluster):
    pair = launch_cluster(desktop_machine("virtio-vga", sound="hda"))
    pair.protect()
    with view(pair.primary, "spice") as viewer:
        reboot_guest(pair.primary)
        pair.primary.agent.call("mode", WIDTH, HEIGHT, 1)
        viewer.wait_picture(FIRST)
    assert replication(pair.primary)["state"] == "protected"
    pair.fail_over()
    with view(pair.primary, "spice") as viewer:
        viewer.wait_picture(FIRST)


@pytest.mark.long
def test_further_screens_a_port_and_a_sound_file_are_gated(launch, tmp_path):
    recording = tmp_path / "sound.wav"
    others = Args(
        [
            *("-device", "secondary-vga,id=second"),
            *("-audiodev", f"wav,id=file,path={recording}"),
            *("-device", "intel-hda", "-device", "hda-output,audiodev=file"),
            *("-chardev", "spiceport,id=port,name=lab"),
            *("-device", '{"driver": "virtserialport", "chardev": "port", "nr": 6}'),
        ],
        modules=["snd-hda-codec-generic", "snd-hda-intel", "snd-mixer-oss", "snd-pcm-oss"],
    )
    vm = launch(replace(desktop_machine("virtio-vga,max_outputs=2", others), type="pc"))
    vm.agent.call("mode", WIDTH, HEIGHT, 1)
    vm.agent.run("until [ -e /dev/dsp ]; do usleep 50000; done")
    screens = {each.name for each in vm.status().channels if each.name.startswith("display")}
    assert screens == {"display", "display1", "display2"}

    def peak():
        samples = recording.read_bytes()[44:]
        return round(max(array.array("h", samples[: len(samples) & ~1]), default=0) / 1000)

    with view(vm, "spice") as viewer:
        idle = [screendump(vm, device="card", head=1), screendump(vm, device="second")]
        for level, fails in [(20, True), (5, False)]:
            with vm.speculate() as attempt:
                vm.agent.run(f"printf {level} >$(echo /dev/vport*p6)")
                vm.agent.call("tone", level)
                wait_for(lambda: held_items(vm, "file") > 20, "sound")
                assert (peak(), viewer.news("port")) == (0, [])
                if fails:
                    attempt.fail()
        viewer.wait("port 5")
        assert viewer.news("port") == ["port 5"]
        assert wait_for(peak, "the sound") == 5
        assert [screendump(vm, device="card", head=1), screendump(vm, device="second")] == idle

    # The form in which a second head is saved must not depend on the device's heap.
    for width in range(64, 544, 8):
        vm.agent.call("mode", width, 64, 1)
        vm.begin().fail()
    assert screendump(vm) == picture(width, 64, 1)


@pytest.mark.thorough
def test_libvirt_domain_keeps_its_viewer_and_its_screenshot_through_a_rollback(libvirt, define):
    socket = f"{SOCKETS}/spice"
    guest = define(
        devices=f"<graphics type='spice'><listen type='socket' socket='{socket}'/></graphics>"
        "<video><model type='qxl'/></video><sound model='ich9'/>"
        "<channel type='spicevmc'><target type='virtio' name='com.redhat.spice.0'/></channel>",
        modules=["bochs"],
        files=desktop_files(),
    )
    libvirt.specvm("enable", guest.name, "--allow", AGENT_CHANNEL)
    guest.start()
    guest.agent.call("mode", WIDTH, HEIGHT, 1)

    def screenshot():
        guest.virsh("screenshot", f"{IMAGES}/{guest.name}.png")
        return libvirt.path(f"{IMAGES}/{guest.name}.png").read_bytes()

    with view_socket("spice", libvirt.path(socket)) as viewer, guest.connect() as vm:
        viewer.wait_picture(FIRST)
        before = screenshot()
        with vm.speculate() as attempt:
            guest.agent.call("mode", 800, 600, FORBIDDEN)
            wait_for(lambda: held_items(vm, "display"), "the frame")
            assert screenshot() == before
            attempt.fail()
        guest.agent.call("paint", 2)
        viewer.wait_picture(picture(WIDTH, HEIGHT, 2))
        assert screenshot() != before
        assert f"shade {FORBIDDEN}" not in viewer.news()


@pytest.mark.parametrize("card", ["VGA", "bochs-display", "virtio-vga"])
@pytest.mark.parametrize("reset", [False, True])
def test_card_that_has_nothing_to_draw_after_a_rollback_shows_no_old_picture(launch, card, reset):
    vm = launch(Machine(devices=[Args(["-S", "-device", card])]), booted=False)
    before = screendump(vm)
    with vm.speculate() as attempt:
        vm.qmp("cont")
        wait_for(lambda: screendump(vm) and held_items(vm, "display"), "the firmware to draw")
        vm.qmp("stop")
        if reset:
            vm.qmp("system_reset")
        attempt.fail()
    assert screendump(vm) == before
