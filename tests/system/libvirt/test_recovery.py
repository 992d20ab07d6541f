# SPDX-License-Identifier: GPL-2.0-or-later
"""libvirt's hooks recover a journal as its QEMU dies and as the host boots, where that is safe."""

import select
import subprocess
from base64 import b64encode
from contextlib import ExitStack, contextmanager

import pytest

import specvm
from lab.host import REPOSITORY, run, wait_for
from lab.hosts.libvirt_guest import AGENT_CHANNEL, define_guest
from lab.hosts.libvirt_host import IMAGES, QEMU_USER, SOCKETS, libvirt_host
from lab.network.lan import network
from lab.storage.luks import create_encrypted_image, secret_object
from specvm.ownership import only_root_can_change
from tests.support.domains import (
    complaint,
    crash_with_a_write_in_the_journal,
    edit,
    enable,
    images_pool,
    one_line_error,
    read_by_stock_tool,
    read_disk,
    read_image,
    without_hooks,
    write_disk,
)
from tests.support.guests.protected import NAME, replication, two_sites

JOURNAL = f"{IMAGES}/web1.journal"
LUN = f"{IMAGES}/web1.lun"
SECRET = "5ec4e700-0000-4000-8000-00000000000a"
XSYNC = ("--xsync", "--journal-size", "16M", "--allow", AGENT_CHANNEL)


def enable_on_the_host(guest, *options):
    guest.host.specvm("libvirt-hook", "add")
    return guest.host.specvm("enable", guest.name, *XSYNC, *options)


def kill_with_a_write_in_the_journal(guest, device="vda", image=None):
    """Write-back follows after 5 s, which a busy host may let pass."""
    for _ in range(5):
        written = write_disk(guest, device)
        guest.host.signal_qemu(guest.name, "STOP")
        if read_image(guest, image) != written:
            guest.host.signal_qemu(guest.name, "KILL")
            return written
        guest.host.signal_qemu(guest.name, "CONT")
    pytest.fail("each write was in the image already")


def restart_libvirtd(host):
    host.stop_libvirtd()
    host.start_libvirtd()


def disk(kind, source, format="raw", more=""):
    return (
        f"<disk type='{kind}'><driver type='{format}'/>{source}{more}"
        "<target dev='vdb' bus='virtio'/></disk>"
    )


@contextmanager
def network_disk(host):
    socket = f"{SOCKETS}/lun.sock"
    host.run("truncate", "-s", "1M", LUN)
    server = host.start("nbd", "qemu-nbd", "-t", "-e", "4", "-f", "raw", "-k", socket, LUN)
    try:
        wait_for(host.path(socket).exists, "the NBD server")
        host.path(socket).chmod(0o666)
        place = f"<host transport='unix' socket='{socket}'/>"
        yield disk("network", f"<source protocol='nbd'>{place}</source>")
    finally:
        host.run("sh", "-c", f"kill {server}")
        wait_for(lambda: not host.is_running(server), "the NBD server's end")


@contextmanager
def block_device(host):
    host.run("truncate", "-s", "1M", LUN)
    device = host.run("losetup", "--find", "--show", LUN)
    try:
        yield disk("block", f"<source dev='{device}'/>")
    finally:
        run("losetup", "--detach", device)


@pytest.fixture(params=[network_disk, pytest.param(block_device, marks=pytest.mark.long)])
def with_lun(request, libvirt, define):
    """A domain whose second disk, vdb, cannot have a marker."""
    with request.param(libvirt) as xml:
        guest = define(devices=xml)
        yield guest
        guest.remove()


def test_the_images_are_whole_by_the_time_that_libvirt_tells_of_a_crash(libvirt, define):
    def is_heard():
        guest.virsh("desc", "--config", "--title", "start")
        return select.select([listener.stdout], [], [], 0)[0]

    guest = define()
    enable_on_the_host(guest)
    events = ["stdbuf", "-oL", "virsh", "-c", libvirt.uri, "event", "--all", "--loop"]
    with (
        subprocess.Popen(events, stdout=subprocess.PIPE, text=True) as listener,
        ExitStack() as end,
    ):
        end.callback(listener.kill)
        wait_for(is_heard, "virsh to listen")
        guest.start()
        written = kill_with_a_write_in_the_journal(guest)
        assert "Stopped Failed" in next(line for line in listener.stdout if "Stopped" in line)
        guest.virsh("snapshot-create-as", "after")
        assert read_by_stock_tool(guest) == written
        assert libvirt.specvm("check", guest.name) == f"{guest.name} can speculate."

        # The sentinel: nothing has been started in between.
        guest.virsh("desc", "--config", "--title", "end")
        assert "metadata-change" in listener.stdout.readline()


@pytest.mark.thorough
def test_a_start_at_the_moment_of_the_crash_succeeds(libvirt, define):
    guest = define()
    enable_on_the_host(guest)
    guest.start()
    written = kill_with_a_write_in_the_journal(guest)

    def starts():
        done = libvirt.attempt("virsh", "start", guest.name)
        assert not done.returncode or "already active" in done.stderr, done.stderr
        return not done.returncode

    wait_for(starts, "libvirt to notice the crash")
    guest.attach()
    guest.wait_booted()
    assert read_disk(guest) == written


@pytest.mark.root
@pytest.mark.thorough
def test_a_host_recovers_as_it_boots():
    with network() as net, libvirt_host(net.servers[0]) as host:
        guest = define_guest(host, "web1")
        assert "hooks" in host.specvm("doctor")
        # Root is to run it unasked, so a user's checkout will not do.
        is_roots = only_root_can_change(REPOSITORY)
        assert ("Added /etc/libvirt/hooks/" in host.specvm("enable", "web1")) == is_roots
        enable_on_the_host(guest)
        assert "hooks" not in host.specvm("doctor")
        guest.start()
        host.stop_libvirtd()
        written = kill_with_a_write_in_the_journal(guest)
        guest.detach()
        host.close()

        host.boot()
        assert (read_by_stock_tool(guest), guest.state()) == (written, "shut off")


@pytest.mark.root
@pytest.mark.long
def test_a_crashed_side_of_a_pair_gets_whole_images_and_still_may_not_run():
    with two_sites() as sites:
        sites.enable("--xsync")
        sites.there.host.specvm("libvirt-hook", "add")
        sites.boot()
        sites.protect("--on-loss", "wait")
        written = kill_with_a_write_in_the_journal(sites.here)
        for side, role in ((sites.here, "primary"), (sites.there, "standby")):
            if role == "standby":
                side.host.kill_qemu(NAME)
            side.wait_state("shut off")
            # A standby that dies may lack its last epochs. If both die, the primary wins.
            earlier = ["\0" * 16] if role == "standby" else []
            assert read_by_stock_tool(side) in (written, *earlier)
            assert "undrained" not in side.host.specvm("check", NAME)
            side.virsh("start")
            now = replication(side)
            assert (side.state(), now.state, now.role) == ("paused", "unconfirmed", role)
            side.virsh("destroy")


@pytest.mark.thorough
def test_a_pool_volume_a_backing_chain_and_a_late_disk_are_recovered(libvirt, define):
    late, overlay = f"{IMAGES}/web1.late", f"{IMAGES}/web1.overlay"
    libvirt.run("truncate", "-s", "1M", LUN, late)
    with images_pool(libvirt):
        volume = disk("volume", "<source pool='images' volume='web1.lun'/>")
        spare = "<controller type='pci' index='6' model='pcie-root-port'/>"
        guest = define(devices=volume + spare)
        enable_on_the_host(guest)
        guest.start()
        guest.agent.run("echo below | dd of=/dev/vda bs=4k seek=1 conv=sync,fsync oflag=direct")
        only_vda = ["--diskspec", f"vda,file={overlay}", "--diskspec", "vdb,snapshot=no"]
        guest.virsh("snapshot-create-as", "--disk-only", "--no-metadata", *only_vda)
        guest.virsh("attach-disk", late, "vdc")
        wait_for(lambda: "vdc" in guest.agent.run("ls /dev"), "the new disk")
        with guest.connect() as vm:
            wait_for(lambda: vm.qmp("query-speculation")["journal"]["state"] == "active", "xsync")
        written = [write_disk(guest), write_disk(guest, "vdb")]
        written.append(kill_with_a_write_in_the_journal(guest, "vdc", late))
        guest.wait_state("shut off")
        assert [read_by_stock_tool(guest, each) for each in (overlay, LUN, late)] == written
        assert "below" in libvirt.run("qemu-io", "-r", "-c", "read -v 4k 16", overlay)


@pytest.mark.parametrize("format", ["raw", "qcow2"])
@pytest.mark.thorough
def test_an_encrypted_image_is_recovered_with_libvirts_secret(libvirt, define, format):
    def first_line():
        options = f"driver={driver},file.filename={LUN},{prefix}key-secret=key"
        words = ["qemu-io", *key, "--image-opts", options, "-r", "-c", "read -v 0 16"]
        return libvirt.attempt(*words).stdout.partition("\n")[0]

    def crash():
        guest.start()
        written = write_disk(guest, "vdb")
        libvirt.kill_qemu(guest.name)
        return written

    def store_secret(ephemeral):
        usage = f"<usage type='volume'><volume>{LUN}</volume></usage>"
        xml = f"<secret ephemeral='{ephemeral}' private='yes'><uuid>{SECRET}</uuid>{usage}</secret>"
        libvirt.virsh("secret-define", "/dev/stdin", input=xml)
        libvirt.virsh("secret-set-value", SECRET, "--base64", b64encode(b"sesame").decode())

    key = secret_object("sesame")
    driver, prefix, reference = "luks", "", f"uuid='{SECRET}'"
    if format == "qcow2":
        driver, prefix, reference = "qcow2", "encrypt.", f"usage='{LUN}'"
    create_encrypted_image(libvirt.path(LUN), 1, driver, "sesame")
    store_secret("no")
    try:
        secret = f"<encryption format='luks'><secret type='passphrase' {reference}/></encryption>"
        guest = define(devices=disk("file", f"<source file='{LUN}'/>", format, secret))
        enable_on_the_host(guest)
        assert crash() in first_line()
        assert libvirt.specvm("check", guest.name) == f"{guest.name} can speculate."

        # The control: this secret is in no file.
        store_secret("yes")
        crash()
        assert "undrained" in libvirt.specvm("check", guest.name)
        assert "only libvirt has the secret" in (libvirt.log_folder / "libvirtd.log").read_text()
    finally:
        libvirt.virsh("secret-undefine", SECRET)


@pytest.mark.thorough
def test_an_image_that_names_another_file_for_its_data_is_not_opened(libvirt, define):
    guest = define()
    libvirt.run("install", "-o", str(QEMU_USER), "/dev/null", LUN)
    libvirt.run("qemu-img", "create", "-f", "qcow2", "-o", f"data_file={LUN}", guest.image, "1M")
    enable_on_the_host(guest)
    guest.start()
    write_disk(guest)
    libvirt.kill_qemu(guest.name)
    assert "undrained" in libvirt.specvm("check", guest.name)
    assert "may name a data file" in (libvirt.log_folder / "libvirtd.log").read_text()


@pytest.mark.thorough
def test_a_lun_is_recovered_only_by_the_host_that_has_just_had_it(libvirt, with_lun):
    guest = with_lun
    enable_on_the_host(guest, "--journal", JOURNAL)
    guest.start()
    written = kill_with_a_write_in_the_journal(guest, "vdb", LUN)
    guest.wait_state("shut off")
    assert read_image(guest, LUN) == written

    # Since this crash, it may have been started on another host.
    written = crash_with_a_write_in_the_journal(guest, "vdb", LUN)
    edit(guest, "bridge='lan'", "bridge='none'")
    assert "none" in complaint(guest.virsh, "start")
    restart_libvirtd(libvirt)
    assert read_image(guest, LUN) != written
    assert "whether another host has used it" in (libvirt.log_folder / "libvirtd.log").read_text()


def test_the_journal_of_a_lun_is_named_and_never_made_anew(libvirt, with_lun):
    guest, journal = with_lun, libvirt.path(JOURNAL)

    def assert_refused_alike(cause, *options):
        before = guest.xml(), sorted(libvirt.path(IMAGES).rglob("*"))
        (finding,) = specvm.check(guest.name, uri=libvirt.uri)
        assert (cause in finding.reason, finding.blocking, finding.automatic) == (True, True, False)
        with pytest.raises(specvm.DomainError) as refused:
            enable(guest)
        assert f"{finding.reason}. {finding.fix}" in str(refused.value)
        assert (guest.xml(), sorted(libvirt.path(IMAGES).rglob("*"))) == before

    assert "--journal PATH" in one_line_error(libvirt, "enable", guest.name, "--xsync")
    enable(guest, journal_size=None)
    assert "journal-size" not in guest.xml()
    edit(guest, "speculation,id=spec", "speculation,id=spec,xsync=on")
    assert_refused_alike("block device or on the network")

    enable(guest, journal=JOURNAL)
    journal.unlink()
    assert_refused_alike("is missing")
    for words in (["enable", guest.name, "--no-xsync"], ["disable", guest.name]):
        assert "is missing" in one_line_error(libvirt, *words)
    assert "is missing" in complaint(guest.virsh, "start", "--paused")
    assert not journal.exists()
    enable(guest, journal=JOURNAL)
    assert specvm.check(guest.name, uri=libvirt.uri) == []


@pytest.mark.thorough
def test_two_domains_do_not_get_one_journal(libvirt, define):
    first, second = define("web1"), define("web2")
    enable(first, journal=JOURNAL)
    assert "journal of web1" in one_line_error(libvirt, "enable", "web2", "--journal", JOURNAL)
    enable(second, journal=f"{IMAGES}/web2.journal")
    edit(second, f"{IMAGES}/web2.journal", JOURNAL)
    assert "also that of web1" in libvirt.specvm("check", "web2")


@pytest.mark.thorough
def test_a_clone_that_was_saved_on_its_originals_journal_is_restored(libvirt, define):
    first, second = define("web1"), define("web2")
    enable_on_the_host(first)
    enable(second)
    edit(second, *(f"libvirt-{guest.virsh('domuuid')}" for guest in (second, first)))
    with without_hooks(libvirt):
        second.virsh("start", "--paused")
    second.virsh("managedsave")
    second.virsh("start")
    second.virsh("destroy")
    assert "as after virt-clone" in complaint(second.virsh, "start")
    enable(second)
