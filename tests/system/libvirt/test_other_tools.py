# SPDX-License-Identifier: GPL-2.0-or-later
"""libvirt and stock tools see all of an xsync domain's writes, or refuse its image by name."""

import secrets
import shutil

import pytest

from lab.guests.qemu_ga import files_that_start_qemu_ga
from lab.host import wait_for
from lab.hosts.libvirt_host import IMAGES
from tests.support.domains import (
    complaint,
    crash_with_a_write_in_the_journal,
    edit,
    enable,
    images_pool,
    read_by_stock_tool,
    read_disk,
    write_disk,
)


@pytest.fixture
def pool(libvirt):
    with images_pool(libvirt) as name:
        yield name


def test_libvirt_reads_a_flagged_image_and_its_tools_refuse_it_after_a_crash(libvirt, define, pool):
    def assert_is_listed():
        libvirt.virsh("pool-refresh", pool)
        assert "64.00 MiB" in libvirt.virsh("vol-info", guest.image)
        assert "<format type='qcow2'/>" in libvirt.virsh("vol-dumpxml", guest.image)
        assert str(64 << 20) in guest.virsh("domblkinfo", "vda")

    guest = define()
    enable(guest, xsync=True)
    written = crash_with_a_write_in_the_journal(guest)
    assert_is_listed()
    assert "specvm" in complaint(guest.virsh, "snapshot-create-as", "inside")
    assert "specvm" in complaint(guest.virsh, "snapshot-create-as", "outside", "--disk-only")
    assert "specvm" in complaint(libvirt.virsh, "vol-clone", guest.image, "web1.clone")
    assert "specvm" in complaint(read_by_stock_tool, guest)

    guest.virsh("start", "--paused")
    guest.virsh("resume")
    wait_for(lambda: libvirt.attempt("qemu-img", "info", "-U", guest.image).returncode, "the flag")
    assert_is_listed()
    guest.virsh("destroy")
    assert read_by_stock_tool(guest) == written
    guest.virsh("snapshot-create-as", "inside")


@pytest.mark.thorough
def test_an_overlay_on_a_raw_image_that_lacks_writes_does_not_start(libvirt, define):
    """A raw image cannot make qemu-img refuse it."""
    guest = define()
    libvirt.run("qemu-img", "create", "-q", "-f", "raw", guest.image, "64M")
    edit(guest, "type='qcow2'", "type='raw'")
    journal = f"{IMAGES}/web1.journal"
    enable(guest, xsync=True, journal=journal)
    written = crash_with_a_write_in_the_journal(guest)
    guest.virsh("snapshot-create-as", "outside", "--disk-only", "--no-metadata")
    assert "specvm" in complaint(guest.virsh, "start")

    libvirt.specvm("journal", "recover", journal, "--disk", f"0={guest.image}")
    guest.start()
    assert read_disk(guest) == written


@pytest.mark.thorough
def test_snapshots_and_block_jobs_of_a_domain_with_a_flagged_image_have_all(libvirt, define, pool):
    def write_until_flagged(image):
        def attempt():
            written = write_disk(guest)
            return "specvm" in libvirt.attempt("qemu-img", "info", "-U", image).stderr and written

        return wait_for(attempt, "the flag")

    guest = define()
    enable(guest, xsync=True)
    libvirt.specvm("libvirt-hook", "add")
    guest.start()
    backup, copy, overlay = (f"{IMAGES}/web1.{each}" for each in ("backup", "copy", "overlay"))

    written = write_until_flagged(guest.image)
    job = f"<disk name='vda' type='file'><target file='{backup}'/></disk>"
    job = f"<domainbackup><disks>{job}</disks></domainbackup>"
    guest.virsh("backup-begin", "/dev/stdin", input=job)
    wait_for(lambda: "None" in guest.virsh("domjobinfo"), "the backup")
    assert read_by_stock_tool(guest, backup) == written

    written = write_until_flagged(guest.image)
    guest.virsh("blockcopy", "vda", copy, "--transient-job", "--pivot")
    assert read_by_stock_tool(guest) == written

    written = write_until_flagged(copy)
    guest.virsh(
        "snapshot-create-as", "--disk-only", "--no-metadata", f"--diskspec=vda,file={overlay}"
    )
    assert read_by_stock_tool(guest, copy) == written

    written = write_until_flagged(overlay)
    libvirt.virsh("pool-refresh", pool)
    assert f"<path>{copy}</path>" in libvirt.virsh("vol-dumpxml", overlay)
    libvirt.stop_libvirtd()
    libvirt.start_libvirtd()
    libvirt.kill_qemu(guest.name)
    assert read_by_stock_tool(guest, overlay) == written


@pytest.mark.thorough
def test_a_copy_made_after_domfsfreeze_is_whole(libvirt, define):
    def write_file():
        text = secrets.token_hex(8)
        guest.agent.run(f"echo {text} >/mnt/note")
        return text

    def note_in_copy():
        copy, raw = f"{IMAGES}/web1.copy", f"{IMAGES}/web1.raw"
        shutil.copyfile(libvirt.path(guest.image), libvirt.path(copy))
        libvirt.run("qemu-img", "convert", "-O", "raw", copy, raw)
        libvirt.run("e2fsck", "-fn", raw)
        return libvirt.run("debugfs", "-R", "cat note", raw)

    guest = define(modules=["ext4", "crc32c_generic"], files=files_that_start_qemu_ga())
    libvirt.run("mke2fs", "-q", "-t", "ext4", f"{IMAGES}/web1.raw", "64M")
    libvirt.run("qemu-img", "convert", "-O", "qcow2", f"{IMAGES}/web1.raw", guest.image)
    enable(guest, xsync=True)
    guest.start()
    guest.agent.run("mkdir -p /mnt; mount -t ext4 /dev/vda /mnt")
    ping = ("virsh", "qemu-agent-command", guest.name, '{"execute": "guest-ping"}')
    wait_for(lambda: not libvirt.attempt(*ping).returncode, "qemu-guest-agent")

    for _ in range(3):
        write_file()
        # The control: without a freeze, the copy would lack writes, and says so.
        guest.agent.run("sync")
        assert "specvm" in complaint(note_in_copy)
        written = write_file()
        guest.virsh("domfsfreeze")
        assert note_in_copy() == written
        guest.virsh("domfsthaw")
