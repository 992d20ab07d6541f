# SPDX-License-Identifier: GPL-2.0-or-later
"""The files that `specvm protect` makes on the other host: copies of read-only ones, and labels."""

import os
import random
from pathlib import Path

import pytest

from lab.hosts.libvirt_guest import KERNEL
from lab.hosts.libvirt_host import IMAGES
from lab.hosts.selinux import label_of, switch_to_selinux
from specvm.protection.read_only import LARGEST_COPY
from specvm.virt.document import parse
from tests.support.guests.protected import NAME, PATIENT, inventory, two_sites
from tests.support.specvm_command import assert_fails

pytestmark = [pytest.mark.root, pytest.mark.thorough]

SEED = f"{IMAGES}/seed, 'one'.iso"
DRIVERS = "/var/lib/only here/drivers.img"


@pytest.fixture
def sites():
    with two_sites() as sites:
        yield sites


def attach_read_only(guest, path, target, size):
    content = random.Random(path).randbytes(size)
    guest.host.path(path).parent.mkdir(exist_ok=True)
    guest.host.path(path).write_bytes(content)
    guest.virsh("attach-disk", path, target, "--config", "--mode", "readonly")
    return content


def start_firmware(sites):
    """No guest has to boot for this."""
    sites.enable()
    sites.here.virsh("start", "--paused")


def test_small_read_only_files_are_copied_and_others_are_left_alone(sites):
    here, there = sites.hosts
    seed = attach_read_only(sites.here, SEED, "vdb", 366 << 10)
    drivers = attach_read_only(sites.here, DRIVERS, "vdc", 1 << 20)
    anothers = bytes(len(seed))
    there.path(SEED).write_bytes(anothers)
    there.path(KERNEL).unlink()
    there.virsh("pool-define-as", "default", "dir", "--target", IMAGES)
    there.virsh("pool-start", "default")
    start_firmware(sites)
    before = inventory(there)

    said = here.specvm("protect", NAME, "--to", there.peer_uri, *PATIENT)
    copies = {
        f"{IMAGES}/seed, 'one'.2.iso": seed,
        f"{IMAGES}/drivers.img": drivers,
        KERNEL: here.path(KERNEL).read_bytes(),
    }
    for path, content in copies.items():
        assert f"Created {path} at {there.peer_uri}" in said
        assert there.path(path).read_bytes() == content
        assert not there.path(path).stat().st_mode & 0o077
    for words in ((), ("--inactive",)):
        root = parse(sites.there.virsh("dumpxml", *words))
        assert root.xpath("devices/disk[readonly]/source/@file") == list(copies)[:2]

    # The first host has its own files still, under their old names.
    files = inventory(here)["files"]
    for host in sites.hosts:
        host.specvm("switchover", NAME)
    assert {each for each in inventory(here)["files"] if ".specvm/" not in each} <= set(files)

    # Another domain has come to use one copy.
    other = f"""
        <domain type='qemu'><name>other</name><memory>65536</memory>
        <os><type>hvm</type><kernel>{KERNEL}</kernel></os></domain>"""
    there.virsh("define", "/dev/stdin", input=other)
    here.specvm("unprotect", NAME)
    there.virsh("undefine", "other")
    assert inventory(there) == before
    assert (there.path(SEED).read_bytes(), there.path(KERNEL).exists()) == (anothers, True)


def test_large_read_only_file_must_be_there_already(sites):
    here, there = sites.hosts
    attach_read_only(sites.here, SEED, "vdb", 512)
    os.truncate(here.path(SEED), LARGEST_COPY + 512)
    start_firmware(sites)
    before = inventory(there)
    assert_fails(sites.try_protect(), 1, f"{there.peer_uri} lacks '{SEED}'", "Copy it there")
    assert inventory(there) == before
    there.path(SEED).touch()
    assert_fails(sites.try_protect(), 1, f"{there.peer_uri} has another '{SEED}'")
    there.path(SEED).write_bytes(here.path(SEED).read_bytes())
    assert SEED not in sites.protect()["created"]


def wrong_labels(guest):
    """The names of our files that sVirt would keep from the domain's QEMU, or open to others."""
    own = parse(guest.virsh("dumpxml")).findtext("seclabel[@model='selinux']/imagelabel")
    assert ":c" in own
    paths = [each for each in guest.host.path(IMAGES).rglob("*") if ".specvm" in str(each)]
    assert len(paths) >= 3
    return {
        path.name
        for path in paths
        if label_of(path) != (own.rpartition(":")[0] if path.is_dir() else own)
    }


def test_host_with_selinux_labels_the_standbys_files_at_each_start(sites):
    """Where the kernel would label QEMU's own new file, this host does not."""
    here, there = sites.hosts
    there.specvm("libvirt-hook", "add")
    switch_to_selinux(there)
    start_firmware(sites)
    sites.protect()
    assert wrong_labels(sites.there) == {"journal.replica"}

    # The way back leads to a host that has no such driver.
    here.specvm("switchover", NAME)
    assert "selinux" not in sites.here.virsh("dumpxml")
    there.specvm("switchover", NAME)
    assert wrong_labels(sites.there) <= {"journal.replica"}

    sites.there.virsh("destroy")
    (folder,) = there.path(IMAGES).glob("*.specvm")
    secret = there.path("/var/lib/secret")
    secret.touch()
    Path(folder, "journal.history").symlink_to("/var/lib/secret")
    Path(folder, "journal.history-index").hardlink_to(secret)
    there.attempt("virsh", "start", NAME, "--paused")
    assert label_of(secret) is None
    there.attempt("virsh", "destroy", NAME)
    for planted in folder.glob("journal.history*"):
        planted.unlink()

    # The control: it is the hook that follows the new categories.
    sites.there.virsh("start", "--paused")
    assert wrong_labels(sites.there) == set()
    sites.there.virsh("destroy")
    there.specvm("libvirt-hook", "remove")
    sites.there.virsh("start", "--paused")
    assert {"journal", "journal.replica"} <= wrong_labels(sites.there)


def test_fork_has_its_parents_categories(sites):
    host = sites.here.host
    host.specvm("libvirt-hook", "add")
    switch_to_selinux(host)
    start_firmware(sites)
    host.specvm("keep", NAME, "clean")
    fork = host.specvm("fork", NAME, "--from", "clean")
    path = "seclabel[@model='selinux']/label"
    parents, forks = (parse(host.virsh("dumpxml", name)).findtext(path) for name in (NAME, fork))
    assert (forks, ":c" in forks) == (parents, True)
    (folder,) = host.path(IMAGES).glob("*-fork")
    assert label_of(folder) == "system_u:object_r:svirt_image_t:s0"
