# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm protect` for disks that libvirt encrypts."""

import base64
import json

import pytest

from lab.host import PATIENCE
from lab.hosts.libvirt_host import IMAGES
from lab.storage.luks import create_encrypted_image
from tests.support.guests.protected import NAME, inventory, kill, two_sites
from tests.support.specvm_command import assert_fails

pytestmark = [pytest.mark.root, pytest.mark.thorough]

SECRET = "0c1d5e2a-7b0e-4f6a-9d3c-5a8e1f2b4c6d"
PASSPHRASE = "correct horse battery staple"
PLAIN_TEXT = "what-the-guest-wrote-in-confidence"
# By target: libvirt's name for the format, and QEMU's.
DISKS = {"vdb": ("raw", "luks"), "vdc": ("qcow2", "qcow2")}


def define_secret(host, private):
    xml = f"<secret ephemeral='yes' private='{private}'><uuid>{SECRET}</uuid></secret>"
    host.virsh("secret-define", "/dev/stdin", input=xml)
    host.virsh("secret-set-value", SECRET, "--file", "/dev/stdin", "--plain", input=PASSPHRASE)


def add_disks(guest):
    for target, (driver, format) in DISKS.items():
        image = f"{IMAGES}/{target}.img"
        create_encrypted_image(guest.host.path(image), 8, format, PASSPHRASE)
        xml = f"""
            <disk type='file'>
              <driver name='qemu' type='{driver}'/>
              <source file='{image}'/>
              <target dev='{target}' bus='virtio'/>
              <encryption format='luks'><secret type='passphrase' uuid='{SECRET}'/></encryption>
            </disk>"""
        guest.virsh("attach-device", "--config", "/dev/stdin", input=xml)


def write(guest, block):
    for target in DISKS:
        dd = f"dd of=/dev/{target} bs=4k seek={block} conv=sync,fsync oflag=direct 2>&-"
        guest.agent.run(f"echo {PLAIN_TEXT} | {dd}")


def sums(guest):
    script = (f"dd if=/dev/{target} bs=1M iflag=direct 2>&- | md5sum" for target in DISKS)
    return guest.agent.run(";".join(script))


def files_with(host, *needles):
    folders = (IMAGES, "/etc/libvirt", "/run/libvirt", "/var/log/libvirt", "/var/lib/libvirt/qemu")
    files = (path for each in folders for path in host.path(each).rglob("*") if path.is_file())
    return [path.name for path in files if any(map(path.read_bytes().__contains__, needles))]


@pytest.fixture
def sites():
    with two_sites() as sites:
        yield sites
        print(*(host.logs() for host in sites.hosts))


def test_standby_is_encrypted_with_the_same_passphrase_and_no_file_tells(sites):
    first, second = sites.hosts
    define_secret(first, private="no")
    add_disks(sites.here)
    sites.enable()
    sites.boot()
    before = inventory(second)
    write(sites.here, 0)
    assert_fails(sites.try_protect(), 1, SECRET, "plain text")
    assert (inventory(second), SECRET in second.virsh("secret-list")) == (before, False)
    with sites.here.connect() as vm:
        vm.protect(second.uri, link_timeout=PATIENCE, own_uri=first.peer_uri)
    write(sites.here, 1)
    sites.write_note("control-on-the-plain-disk")
    expected = sums(sites.here)

    images = set(inventory(first)["files"])
    first.specvm("switchover", NAME, "--peer", second.peer_uri)
    sites.follow()
    assert sums(sites.here) == expected
    assert [
        each for each in inventory(first)["files"] if each not in images and ".img" in each
    ] == []
    second.specvm("switchover", NAME)
    sites.follow()
    assert sums(sites.here) == expected

    passphrase = PASSPHRASE.encode()
    assert files_with(second, b"control-on-the-plain-disk")
    assert files_with(second, PLAIN_TEXT.encode(), passphrase, base64.b64encode(passphrase)) == []
    for target, (_, format) in DISKS.items():
        info = second.run("qemu-img", "info", "-U", "--output=json", f"{IMAGES}/{target}.img")
        assert (json.loads(info)["format"], json.loads(info)["encrypted"]) == (format, True)

    first.specvm("unprotect", NAME)
    assert inventory(second) == before
    assert SECRET not in second.virsh("secret-list")


def test_private_secret_must_be_on_both_hosts(sites):
    first, second = sites.hosts
    define_secret(first, private="yes")
    add_disks(sites.here)
    sites.enable()
    sites.boot()
    before = inventory(second)
    assert_fails(sites.try_protect(), 1, "vdb", SECRET, "private", "secret-define")
    assert inventory(second) == before

    define_secret(second, private="yes")
    sites.protect()
    write(sites.here, 0)
    expected = sums(sites.here)
    kill(sites.here)
    second.specvm("takeover", NAME)
    sites.follow()
    assert sums(sites.here) == expected
    second.specvm("unprotect", NAME)
    assert SECRET in first.virsh("secret-list")
