# SPDX-License-Identifier: GPL-2.0-or-later
"""Ceph RBD and iSCSI disks, against real servers that demand a login."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab.host import run
from lab.hosts.libvirt_guest import AGENT_CHANNEL
from lab.hosts.libvirt_host import EMULATOR, IMAGES
from lab.machines.vm import qemu_binary
from lab.storage.servers import iscsi_disk, rbd_disk
from specvm import Error
from specvm.journal.images import checked_place
from tests.support.domains import (
    complaint,
    edit,
    one_line_error,
    read_disk,
    without_hooks,
    write_disk,
)
from tests.support.guests.protected import NAME, two_sites

pytestmark = [pytest.mark.long, pytest.mark.root]

JOURNAL = "/var/lib/libvirt/qemu/shared.journal"
SERVERS = {"rbd": rbd_disk, "iscsi": iscsi_disk}


@pytest.fixture(params=SERVERS)
def protocol(request):
    return request.param


@pytest.fixture
def sites():
    with two_sites() as sites:
        yield sites


@pytest.fixture
def disk(sites, protocol):
    """The domain's vdb."""
    disk = SERVERS[protocol](sites.here.host)
    xml = f"""
        <disk type='network'><driver type='raw' cache='writeback' discard='unmap'/>{disk.source}
        <target dev='vdb' bus='virtio'/></disk>"""
    sites.here.virsh("attach-device", "--config", "/dev/stdin", input=xml)
    return disk


def enable_xsync(guest):
    guest.host.specvm("libvirt-hook", "add")
    options = ("--xsync", "--allow", AGENT_CHANNEL, "--journal-size", "16M")
    assert "--journal PATH" in one_line_error(guest.host, "enable", NAME, *options)
    guest.host.specvm("enable", NAME, *options, "--journal", JOURNAL)


def on_server(disk):
    return disk.start(16).decode()


def crash_with_a_write_in_the_journal(guest, disk):
    """Write-back follows after 5 s, which a busy host may let pass."""
    for _ in range(5):
        written = write_disk(guest, "vdb")
        guest.host.signal_qemu(NAME, "STOP")
        if on_server(disk) != written:
            guest.host.kill_qemu(NAME)
            return written
        guest.host.signal_qemu(NAME, "CONT")
    pytest.fail("each write was on the server already")


def addresses(host, journal):
    found = json.loads(host.specvm("journal", "inspect", journal, "--json"))
    return [each["location"] for each in found["disks"] if each["kind"] == "address"]


def test_server_sees_only_what_commits(sites, disk):
    guest, original = sites.here, sites.here.xml()
    assert guest.host.specvm("check", NAME).endswith("can speculate.")
    sites.enable()
    guest.start()
    kept = write_disk(guest, "vdb")
    with guest.connect() as vm:
        with vm.speculate() as attempt:
            undone = write_disk(guest, "vdb")
            assert (read_disk(guest, "vdb"), on_server(disk)) == (undone, kept)
            attempt.fail()
        assert (read_disk(guest, "vdb"), on_server(disk)) == (kept, kept)
        with vm.speculate():
            committed = write_disk(guest, "vdb")
    guest.virsh("destroy")
    assert on_server(disk) == committed
    guest.host.specvm("disable", NAME)
    assert sorted(guest.xml().splitlines()) == sorted(original.splitlines())


def test_xsync_is_recovered_by_the_hook_the_next_start_and_by_hand(sites, disk):
    guest, host = sites.here, sites.here.host
    enable_xsync(guest)
    guest.start()
    written = crash_with_a_write_in_the_journal(guest, disk)
    assert on_server(disk) == written

    guest.start()
    with without_hooks(host):
        written = crash_with_a_write_in_the_journal(guest, disk)
    assert on_server(disk) != written
    assert addresses(host, JOURNAL) == [disk.address]
    # With one more disk, libvirt gives the secret another id.
    empty = "<disk device='cdrom'><target dev='sda' bus='sata'/></disk>"
    edit(guest, "</devices>", f"{empty}</devices>")
    guest.start()
    assert (read_disk(guest, "vdb"), on_server(disk)) == (written, written)

    with without_hooks(host):
        written = crash_with_a_write_in_the_journal(guest, disk)
    image = ("--disk", f"0={guest.image}")
    assert host.attempt("specvm", "journal", "recover", JOURNAL, *image).returncode
    assert on_server(disk) != written
    host.specvm("journal", "recover", JOURNAL, *image, "--disk", f"1={disk.login}")
    assert on_server(disk) == written


def test_secret_in_a_file_name_stays_out_of_the_journal(sites, disk):
    host = sites.here.host
    # This QEMU is root's, and root reads no journal of its own from a folder of QEMU's user.
    journal = "/var/lib/libvirt/by-hand.journal"
    host.path(journal).touch()
    host.run(
        *(EMULATOR, "-nodefaults", "-display", "none", "-S", "-qmp", "stdio"),
        *("-object", f"speculation,id=spec,xsync=on,journal={journal},journal-size=1M"),
        *("-drive", f"if=virtio,format=raw,file={disk.login}"),
        input='{"execute": "qmp_capabilities"} {"execute": "quit"}',
    )
    assert addresses(host, journal) == [disk.address]
    assert disk.secret.encode() not in host.path(journal).read_bytes()


def test_only_the_operator_gives_options_to_cephs_library():
    plain = r"rbd:vms/a\:log_file\=b:id=vm:mon_host=127.0.0.1\:6789"
    with_option = f"{plain}:log_file=/var/lib/other"
    for place in (plain, with_option):
        assert checked_place(SimpleNamespace(index=0, location=plain), place) == place
    with pytest.raises(Error, match="--disk 0"):
        checked_place(SimpleNamespace(index=0, location=with_option), with_option)


def test_protected_domain_moves_to_a_volume_and_back_to_its_server(sites, disk):
    home = sites.here
    sites.there.host.virsh("pool-define-as", "default", "dir", "--target", IMAGES)
    enable_xsync(home)
    sites.boot()
    before = write_disk(home, "vdb")
    sites.protect()
    home.host.specvm("switchover", NAME)
    sites.follow()
    assert read_disk(sites.here, "vdb") == before
    assert "protocol=" not in sites.here.xml()

    away = write_disk(sites.here, "vdb")
    home.host.specvm("switchover", NAME, "--no-protect")
    sites.follow()
    assert read_disk(home, "vdb") == away
    home.virsh("destroy")
    assert on_server(disk) == away


def test_missing_library_is_named(sites, disk, protocol):
    """The host's own view of the folder loses it."""
    guest, host = sites.here, sites.here.host
    sites.enable()
    (module,) = qemu_binary().resolve().parent.rglob(f"block-{protocol}.so")
    lines = (line.split() for line in run("ldd", module).splitlines())
    library = Path(next(words[2] for words in lines if words[0].startswith(f"lib{protocol}.")))
    folder = library.parent.resolve()
    host.run("mkdir", "/var/lib/upper", "/var/lib/work")
    layers = f"lowerdir={folder},upperdir=/var/lib/upper,workdir=/var/lib/work"
    host.run("mount", "-t", "overlay", "libraries", "-o", layers, folder)
    host.run("rm", library)

    said = host.attempt("specvm", "check", NAME)
    assert (said.returncode, f"need {library.name}. Install" in said.stdout) == (1, True)
    assert f"{library.name}: cannot open shared object" in complaint(guest.virsh, "start")
