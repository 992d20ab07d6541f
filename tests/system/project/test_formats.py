# SPDX-License-Identifier: GPL-2.0-or-later
"""What earlier releases wrote is still read, and read whole. formats.py recorded it."""

import json
import lzma
import shutil
import socket
from contextlib import contextmanager, suppress

import libvirt as virt
import pytest

import specvm
from lab.host import PATIENCE, REPOSITORY, run, wait_for
from lab.hosts.cluster import replication
from lab.hosts.libvirt_guest import Guest
from lab.machines.vm import start
from lab.network.frames import GREETING_BYTES, Frame, FrameIndex, Place
from specvm.protection.record import read_record
from specvm.verify import Epoch
from tests.support.formats import (
    COUNT_ADDRESS,
    COUNTED,
    DISK_BYTES,
    DISKS,
    ENABLE,
    FIRMWARE,
    JOURNAL,
    PAIR,
    SAVED_STATE,
    SECTOR,
    Tiny,
    ask,
    count,
    create_images,
    define_saved_domain,
    saved_domains_uart,
)
from tests.support.observe import run_state
from tests.support.specvm_command import output

RELEASES = sorted((REPOSITORY / "tests/releases").iterdir())

# Sector 4 was written in a speculation that failed, and 6 in one that was still open.
HISTORY = b"".join(bytes([byte]) * SECTOR for byte in (3, 2, 0, 0, 0xEE, 5)).ljust(
    DISK_BYTES, b"\xee"
)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def contents(folder):
    def read(name, format):
        run("qemu-img", "convert", "-f", format, "-O", "raw", folder / name, folder / "copy")
        return (folder / "copy").read_bytes()

    return [read(*each) for each in DISKS.items()]


@pytest.mark.parametrize("by", [pytest.param("command", marks=pytest.mark.quick), "start-up"])
def test_journal_and_markers_of_a_crash_are_recovered(release, tmp_path, by):
    run("tar", "--no-same-owner", "-xf", release / "journal.tar.xz", "-C", tmp_path)
    assert contents(tmp_path) == [b"\xee" * DISK_BYTES] * 2
    assert len(list(tmp_path.glob("*.specvm-marker"))) == 2
    report = json.loads(output("journal", "inspect", tmp_path / JOURNAL, "--json"))
    assert (report["version"], report["state"]) == (1, "undrained")

    if by == "command":
        output("journal", "recover", tmp_path / JOURNAL)
    else:
        with start(Tiny(tmp_path)) as vm:
            vm.quit()
    assert contents(tmp_path) == [HISTORY] * 2
    assert not list(tmp_path.glob("*.specvm-marker"))


@contextmanager
def standby_that_was_sent(stream, images):
    """Its own firmware is blank, so that even the guest's code comes from the stream."""
    frames = FrameIndex()
    frames.feed(stream)
    hello_end = frames.find(Place(Frame.HELLO, -1), 0) + 1
    with (
        start(Tiny(images, bytes(len(FIRMWARE)), standby=True)) as vm,
        socket.socket(socket.AF_UNIX) as link,
    ):
        vm.standby(f"unix:{vm.folder}/link.sock")
        link.settimeout(PATIENCE)
        link.connect(str(vm.folder / "link.sock"))
        link.sendall(stream[:hello_end])
        answer = link.recv(1 << 16)
        assert answer[GREETING_BYTES] == Frame.ACCEPT, answer
        with suppress(ConnectionError):
            link.sendall(stream[hello_end:])
            link.shutdown(socket.SHUT_WR)
        wait_for(lambda: replication(vm).get("error"), "the end of the stream")
        yield vm


def take_over_after(stream, folder):
    """Why the stream ended, the guest's next count, and the disks."""
    images = create_images(folder)
    with standby_that_was_sent(stream, images) as vm:
        error = replication(vm)["error"]
        vm.qmp("speculation-takeover")
        counted = count(vm)
        vm.quit()
    return error, (counted, contents(images))


def test_standby_takes_over_from_the_stream(release, tmp_path):
    error, state = take_over_after((release / "stream.bin").read_bytes(), tmp_path / "images")
    # Each epoch has hashes of all RAM and disks, which would have ended it otherwise.
    assert "closed the connection" in error
    assert state == (COUNTED + 1, [HISTORY] * 2)


def test_standby_applies_nothing_from_a_damaged_epoch_on(release, tmp_path):
    stream = bytearray((release / "stream.bin").read_bytes())
    frames = FrameIndex()
    frames.feed(stream)
    ends = [frames.find(Place(Frame.EPOCH_END, -1, skip), 0) for skip in range(100)]
    ends = [end for end in ends if end]
    damaged = ends[len(ends) // 2]
    _, before = take_over_after(stream[:damaged], tmp_path / "cut")
    stream[damaged] ^= 1
    error, state = take_over_after(stream, tmp_path / "damaged")
    assert "sent a damaged frame" in error
    assert state == before != (COUNTED + 1, [HISTORY] * 2)


def test_primary_that_was_protected_still_waits(release, tmp_path):
    images = create_images(tmp_path / "images")
    shutil.copy(release / "primary.replica", images / f"{JOURNAL}.replica")
    with start(Tiny(images)) as vm:
        now = vm.status().replication
        assert (now.state, now.role, now.on_loss) == ("unconfirmed", "primary", "wait")
        assert now.session in (release / "primary.replica").read_text()
        assert "fenced" in vm.status().waiting or run_state(vm) != "running"


def test_evidence_of_a_verifier_opens(release, tmp_path):
    run("tar", "--no-same-owner", "-xf", release / "evidence.tar.xz", "-C", tmp_path)
    interval = Epoch.load(tmp_path / "epoch.view")
    assert [(each.name, bytes(each.data)) for each in interval.output] == [("agent", b"\2")]
    (ram,) = (each for each in interval.memory if each.name == "pc.ram")
    assert ram.data[COUNT_ADDRESS - ram.address] == 2


def test_saved_domain_goes_on_and_speculates(release, libvirt):
    guest = Guest(libvirt, "saved")
    try:
        define_saved_domain(libvirt)
        state = lzma.decompress((release / "saved.state.xz").read_bytes())
        libvirt.path(SAVED_STATE).write_bytes(state)
        libvirt.virsh("restore", SAVED_STATE)
        with saved_domains_uart(libvirt) as uart, guest.connect() as vm:
            assert ask(uart) == COUNTED + 1
            attempt = vm.begin()
            uart.sendall(b"?")
            wait_for(
                lambda: any(c.kind == "char" and c.held_bytes for c in vm.status().channels),
                "the answer to be held",
            )
            attempt.fail(input="drop")
            assert ask(uart) == COUNTED + 2
    finally:
        guest.remove()


def test_domain_is_understood_starts_and_can_be_disabled(release, libvirt):
    def define(name):
        libvirt.virsh("define", "/dev/stdin", input=(release / name).read_text())
        return guest.xml()

    guest = Guest(libvirt, "formats")
    libvirt.run("qemu-img", "create", "-q", "-f", "qcow2", guest.image, "1M")
    try:
        define("protected.xml")
        assert read_record(virt.open(libvirt.uri).lookupByName("formats")) == PAIR

        plain, enabled = define("plain.xml"), define("enabled.xml")
        assert specvm.check(release / "enabled.xml") == []
        libvirt.specvm("enable", "formats", *ENABLE.split())
        assert guest.xml() == enabled
        guest.virsh("start")
        with guest.connect() as vm:
            vm.begin().fail()
            now = vm.status()
        assert (now.xsync, now.journal.size, now.hints.state) == (True, 16 << 20, "no-driver")
        allowed = {each.name for each in now.channels if each.allow}
        assert allowed == {"charserial0", "charua-specvm-agent"}

        guest.virsh("destroy")
        libvirt.specvm("disable", "formats")
        assert guest.xml() == plain
    finally:
        guest.remove()
