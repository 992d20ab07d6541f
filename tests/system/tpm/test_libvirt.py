# SPDX-License-Identifier: GPL-2.0-or-later
"""A Linux guest seals keys with tpm2-tools, in a TPM whose swtpm is libvirt's."""

import tempfile
from pathlib import Path

import pytest

import specvm
from lab.guests.qemu_ga import qemu_ga_files
from lab.guests.tpm_tools import MEASURE, remove, seal, tpm_tools_files, unseal
from lab.hosts.libvirt_guest import Guest, install_boot_files
from lab.hosts.libvirt_host import IMAGES, libvirt_host
from tests.support.domains import edit, enable
from tests.support.guests.protected import inventory, kill, two_sites
from tests.support.specvm_command import assert_fails

pytestmark = [pytest.mark.root, pytest.mark.thorough]

KEY, OTHER_KEY = "key-of-the-first-volume", "key-of-the-second-volume"
NAME = "web1"
SECRET = "6dd3e4a5-1d76-44ce-961f-f119f5aad935"
ENCRYPTION = f"<encryption secret='{SECRET}'/>"


def tpm_xml(model="tpm-crb", more=""):
    return f"<tpm model='{model}'><backend type='emulator' version='2.0'>{more}</backend></tpm>"


def define_secret(host, passphrase="correct horse"):
    usage = "<usage type='vtpm'><name>tpm</name></usage>"
    xml = f"<secret ephemeral='yes' private='yes'><uuid>{SECRET}</uuid>{usage}</secret>"
    host.virsh("secret-define", "/dev/stdin", input=xml)
    host.virsh("secret-set-value", SECRET, "--file", "/dev/stdin", "--plain", input=passphrase)


def keys(guest):
    return tuple(guest.agent.run(unseal(number)).strip() for number in (0, 1))


def change_key(guest):
    guest.agent.run(remove(0))
    guest.agent.run(seal(1, OTHER_KEY))


def files_with(host, text):
    """Of those that belong to libvirt or specvm."""
    files = (path for path in host.path("/var/lib/libvirt").rglob("*") if path.is_file())
    return [path.name for path in files if text.encode() in path.read_bytes()]


def test_key_outlasts_a_rollback_a_save_a_crash_and_disable(libvirt, define):
    guest = define(devices=tpm_xml(), files=tpm_tools_files())
    libvirt.specvm("libvirt-hook", "add")
    before = libvirt.run("find", IMAGES)
    enable(guest, xsync=True)
    guest.start()
    guest.agent.run(seal(0, KEY))
    with guest.connect() as vm, vm.speculate() as attempt:
        change_key(guest)
        guest.agent.run(MEASURE)
        assert keys(guest) == ("missing", "locked")
        attempt.fail()
    guest.virsh("managedsave")
    guest.virsh("start")
    guest.attach()
    assert keys(guest) == (KEY, "missing")

    with guest.connect() as vm:
        vm.begin()
        change_key(guest)
        libvirt.kill_qemu(guest.name)
    assert "tpm2-00.permall" in files_with(libvirt, OTHER_KEY)
    libvirt.run("qemu-img", "check", guest.image)
    libvirt.specvm("disable", guest.name)
    assert libvirt.run("find", IMAGES) == before
    guest.start()
    assert keys(guest) == (KEY, "missing")


def test_running_domain_is_disabled_with_its_key(libvirt, define):
    guest = define(devices=tpm_xml("tpm-tis"), files=tpm_tools_files())
    enable(guest)
    guest.start()
    guest.agent.run(seal(0, KEY))
    libvirt.specvm("disable", guest.name)
    change_key(guest)
    guest.virsh("destroy")
    guest.start()
    assert keys(guest) == ("missing", OTHER_KEY)


def test_fork_has_an_encrypted_tpm_of_its_own(libvirt, define):
    define_secret(libvirt)
    files = tpm_tools_files() | qemu_ga_files()
    guest = define(devices=tpm_xml(more=ENCRYPTION), files=files)
    edit(guest, "<backend type='emulator'", "<backend persistent_state='yes' type='emulator'")
    enable(guest)
    guest.start()
    guest.agent.run(seal(0, KEY))
    states = libvirt.run("ls", "/var/lib/libvirt/swtpm")
    fork = Guest(libvirt, libvirt.specvm("fork", guest.name))
    try:
        with fork.connect() as vm:
            fork.agent_socket = next(
                each["filename"].partition("unix:")[2].partition(",")[0]
                for each in vm.qmp("query-chardev")
                if each["label"] == "charua-agent"
            )
        fork.attach()
        change_key(fork)
        assert (keys(guest), keys(fork)) == ((KEY, "missing"), ("missing", OTHER_KEY))
        # The restore point has the guest's RAM, where the script has left the key.
        assert set(files_with(libvirt, "key-of-the-")) <= {"journal.history"}
    finally:
        fork.detach()
        specvm.stop(fork.name, uri=libvirt.uri)
    assert libvirt.run("ls", "/var/lib/libvirt/swtpm") == states


def test_key_migrates_and_outlasts_a_crash_there(libvirt_network, define):
    with (
        libvirt_host(libvirt_network.servers[1]) as other,
        tempfile.TemporaryDirectory(prefix="specvm-shared-") as shared,
    ):
        Path(shared).chmod(0o711)
        install_boot_files(other, files=tpm_tools_files())
        guest = define(devices=tpm_xml(), files=tpm_tools_files(), folder=shared)
        enable(guest, xsync=True)
        guest.start()
        guest.agent.run(seal(0, KEY))
        to = ("--desturi", other.peer_uri, "--migrateuri", f"tcp://{other.server.link_address}")
        guest.virsh("migrate", "--live", "--unsafe", "--persistent", *to)
        moved = Guest(other, guest.name, shared)
        try:
            moved.attach()
            with moved.connect() as vm:
                vm.begin()
                change_key(moved)
                other.kill_qemu(moved.name)
            moved.start()
            assert keys(moved) == (KEY, "missing")
        finally:
            moved.remove()
            guest.host.virsh("undefine", guest.name)
            guest.image = f"{IMAGES}/gone"


def test_encrypted_tpm_is_protected(monkeypatch):
    # libvirt cannot set up a TPM for a domain with the usual awkward name.
    monkeypatch.setattr("tests.support.guests.protected.NAME", NAME)
    with two_sites() as sites:
        first, second = sites.hosts
        old = install_boot_files(first, files=qemu_ga_files())
        (new,) = {install_boot_files(host, files=tpm_tools_files()) for host in sites.hosts}
        define_secret(first)
        edit(sites.here, old, new)
        edit(sites.here, "</devices>", f"{tpm_xml(more=ENCRYPTION)}</devices>")
        sites.enable()
        sites.boot()
        sites.here.agent.run(seal(0, KEY))
        before = inventory(second)
        assert_fails(sites.try_protect(), 1, "the TPM", SECRET, "secret-define")
        define_secret(second, "another")
        assert_fails(sites.try_protect(), 1, "same keys")
        assert inventory(second) == before

        define_secret(second)
        sites.protect()
        first.specvm("switchover", NAME, "--peer", second.peer_uri)
        sites.follow()
        change_key(sites.here)
        sites.count()
        kill(sites.here)
        first.specvm("takeover", NAME)
        sites.follow()
        assert keys(sites.here) == ("missing", OTHER_KEY)
        assert [files_with(host, "key-of-the-") for host in sites.hosts] == [[], []]

        sites.protect()
        first.specvm("unprotect", NAME)
        assert inventory(second) == before
        assert second.run("ls", "/var/lib/libvirt/swtpm") == ""
