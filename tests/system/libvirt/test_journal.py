# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain's flushed writes outlast a crash, and `specvm disable` puts them in its images."""

import pytest

import specvm
from lab.hosts.libvirt_guest import define_guest
from lab.hosts.libvirt_host import IMAGES, libvirt_host
from lab.network.lan import network
from tests.support.domains import (
    assert_rollback_works,
    complaint,
    crash_with_a_write_in_the_journal,
    enable,
    one_line_error,
    read_disk,
    read_image,
    settled_xml,
    write_disk,
)


def marker(guest):
    return guest.host.path(f"{guest.image}.specvm-marker")


def test_disable_recovers_the_journal_after_a_crash(libvirt, define):
    guest = define()
    original = settled_xml(guest)
    enable(guest, xsync=True)
    written = crash_with_a_write_in_the_journal(guest)
    assert "undrained" in libvirt.specvm("check", guest.name)

    enabled, image = guest.xml(), libvirt.path(guest.image)
    away = image.rename(image.with_suffix(".away"))
    assert "cannot recover" in one_line_error(libvirt, "disable", guest.name)
    assert guest.xml() == enabled
    away.rename(image)

    specvm.disable(guest.name, uri=libvirt.uri)
    assert (read_image(guest), guest.xml(), guest.state()) == (written, original, "shut off")
    assert not marker(guest).exists()


@pytest.mark.thorough
def test_check_and_disable_look_below_an_external_snapshot(libvirt, define):
    guest, overlay = define(), f"{IMAGES}/web1.overlay"
    enable(guest, xsync=True)
    guest.virsh(
        "snapshot-create-as", "--disk-only", "--no-metadata", "--diskspec", f"vda,file={overlay}"
    )
    assert "undrained" not in libvirt.specvm("check", guest.name)
    written = crash_with_a_write_in_the_journal(guest, image=overlay)
    assert not libvirt.path(f"{overlay}.specvm-marker").exists()
    assert "undrained" in libvirt.specvm("check", guest.name)

    specvm.disable(guest.name, uri=libvirt.uri)
    assert read_image(guest, overlay) == written
    assert not list(libvirt.path(IMAGES).glob("*specvm*"))


def test_an_old_qcow2_image_is_told_that_it_can_have_no_flag(libvirt, define):
    guest, advice = define(), "qemu-img amend -o compat=1.1"
    libvirt.run("qemu-img", "amend", "-o", "compat=0.10", guest.image)
    assert advice in libvirt.specvm("check", guest.name)
    assert advice in libvirt.specvm("enable", guest.name, "--xsync")
    libvirt.run(*advice.split(), guest.image)
    assert advice not in libvirt.specvm("check", guest.name)


@pytest.mark.thorough
def test_disable_drains_a_running_domain_for_good(libvirt, define):
    guest = define()
    original = settled_xml(guest)
    enable(guest, xsync=True)
    guest.start()
    with guest.connect() as vm, vm.speculate():
        assert "speculation 1 is open" in one_line_error(libvirt, "disable", guest.name)
    guest.virsh("managedsave")
    assert "managed save" in one_line_error(libvirt, "disable", guest.name)
    guest.start()

    written = write_disk(guest)
    libvirt.specvm("disable", guest.name)
    assert (read_image(guest), guest.xml()) == (written, original)
    assert "disabled" in one_line_error(libvirt, "begin", guest.name)

    guest.virsh("managedsave")
    guest.start()
    written = write_disk(guest)
    libvirt.kill_qemu(guest.name)
    assert read_image(guest) == written
    libvirt.specvm("disable", guest.name)
    assert not list(libvirt.path(IMAGES).glob("*specvm*"))


@pytest.mark.long
def test_an_image_that_can_have_no_marker_is_recovered_by_its_path(libvirt, define):
    guest = define()
    enable(guest, xsync=True)
    marker(guest).unlink()
    written = crash_with_a_write_in_the_journal(guest)

    image = libvirt.path(guest.image)
    away = image.rename(image.with_suffix(".away"))
    libvirt.run("qemu-img", "create", "-q", "-f", "qcow2", guest.image, "64M")
    assert "is undrained" in complaint(guest.virsh, "start", "--paused")
    away.replace(image)
    guest.virsh("start", "--paused")
    assert read_image(guest) == written


@pytest.mark.long
def test_recovery_by_root_leaves_the_marker_to_qemu(libvirt, define):
    guest = define()
    enable(guest, xsync=True)
    written = crash_with_a_write_in_the_journal(guest)
    (journal,) = libvirt.path(IMAGES).glob("*.specvm/journal")
    recover = ("journal", "recover", f"{IMAGES}/{journal.parent.name}/journal")
    # libvirt has given the image back to root.
    assert "--disk INDEX=PATH" in one_line_error(libvirt, *recover)
    libvirt.specvm(*recover, "--disk", f"0={guest.image}")
    assert libvirt.path(guest.image).stat().st_uid == 0
    assert (read_image(guest), marker(guest).read_text()) == (written, "")


@pytest.mark.long
def test_a_new_place_for_the_journal_loses_nothing(libvirt, define):
    guest = define()
    enable(guest, xsync=True)
    written = crash_with_a_write_in_the_journal(guest)
    enable(guest, journal=f"{IMAGES}/web1.journal")
    assert read_image(guest) == written
    assert not list(libvirt.path(IMAGES).glob("*.specvm"))
    guest.start()
    assert_rollback_works(guest)
    assert "in use" in one_line_error(libvirt, "enable", "web1", "--journal", f"{IMAGES}/web1.j")


@pytest.mark.root
@pytest.mark.thorough
def test_autostart_recovers_after_the_host_has_crashed():
    with network() as net, libvirt_host(net.servers[0]) as host:
        guest = define_guest(host, "web1")
        enable(guest, xsync=True)
        guest.virsh("autostart")
        guest.start()
        written = write_disk(guest)
        host.close()

        host.boot()
        guest.wait_state("running")
        guest.attach()
        guest.wait_booted()
        assert read_disk(guest) == written
        assert_rollback_works(guest)
        guest.detach()
