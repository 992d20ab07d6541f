# SPDX-License-Identifier: GPL-2.0-or-later
"""`virsh migrate` between two libvirt hosts."""

import tempfile
from pathlib import Path

import pytest

from lab.hosts.libvirt_guest import Guest, install_boot_files
from lab.hosts.libvirt_host import libvirt_host
from tests.support.domains import assert_rollback_works, complaint, enable, read_disk, write_disk

MODES = [
    pytest.param({"xsync": True}, id="xsync"),
    pytest.param({}, id="plain", marks=pytest.mark.long),
    pytest.param({"xsync": True, "rollback": False}, id="xsync-alone", marks=pytest.mark.long),
]


@pytest.fixture(scope="module")
def other(libvirt_network):
    with libvirt_host(libvirt_network.servers[1]) as host:
        install_boot_files(host)
        host.specvm("libvirt-hook", "add")
        yield host


@pytest.fixture
def shared():
    """A folder of root's that both hosts see."""
    with tempfile.TemporaryDirectory(prefix="specvm-shared-") as folder:
        Path(folder).chmod(0o711)
        yield folder


def migrate(guest, to, *options):
    address = f"tcp://{to.server.link_address}"
    guest.virsh("migrate", "--live", "--desturi", to.peer_uri, "--migrateuri", address, *options)
    moved = Guest(to, guest.name, str(Path(guest.image).parent))
    moved.attach()
    moved.agent.wait_ready()
    return moved


def assert_journal_works(guest, mode):
    if mode.get("rollback", True):
        assert_rollback_works(guest)
    write_disk(guest)
    with guest.connect() as vm:
        assert vm.qmp("query-speculation")["journal"]["state"] == "active"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.thorough
def test_migration_on_shared_storage(shared, define, other, mode):
    guest = define(folder=shared)
    guest.host.specvm("libvirt-hook", "add")
    enable(guest, **mode)
    guest.start()
    # libvirt does not know that this file system is shared.
    options = ["--unsafe"]
    if mode.get("rollback", True):
        with guest.connect() as vm, vm.speculate():
            assert "speculation 1 is open" in complaint(migrate, guest, other, *options)
        assert other.virsh("list", "--all", "--name") == ""

    kept = write_disk(guest)
    if mode.get("rollback", True):
        guest.host.specvm("keep", guest.name, "before")
    written = write_disk(guest)
    seen = len((guest.host.log_folder / "libvirtd.log").read_text())
    moved = migrate(guest, other, *options)
    try:
        assert (guest.state(), read_disk(moved)) == ("shut off", written)
        assert_journal_works(moved, mode)

        # The first host still has the domain defined, and its hooks leave it alone.
        guest.host.stop_libvirtd()
        guest.host.start_libvirtd()
        assert "is not recovered" not in (guest.host.log_folder / "libvirtd.log").read_text()[seen:]
        assert_journal_works(moved, mode)

        if mode.get("rollback", True):
            other.specvm("rewind", moved.name, "before")
            moved.attach()
            assert read_disk(moved) == kept
    finally:
        moved.detach()
        moved.virsh("destroy")


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
def test_migration_with_its_disks_needs_a_place_for_the_journal(define, other, mode):
    guest = define()
    enable(guest, **mode)
    guest.start()
    there = Guest(other, guest.name)
    other.run("qemu-img", "create", "-q", "-f", "qcow2", guest.image, "64M")
    try:
        assert "specvm enable" in complaint(migrate, guest, other, "--copy-storage-all")
        assert_journal_works(guest, mode)

        other.virsh("define", "/dev/stdin", input=guest.xml())
        other.specvm("enable", guest.name)
        written = write_disk(guest)
        there = migrate(guest, other, "--copy-storage-all")
        assert read_disk(there) == written
        assert_journal_works(there, mode)
    finally:
        there.remove()
