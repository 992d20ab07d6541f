# SPDX-License-Identifier: GPL-2.0-or-later
"""The standby is an exact copy, and nothing on the link damages its last whole epoch."""

import os
import random
import re
import socket
from contextlib import closing, suppress

import pytest

from lab.host import wait_for
from lab.hosts.cluster import replication, wait_state
from lab.machines.state import State, capture, differences, read_ram
from lab.network.frames import GREETING_BYTES, HEAD_BYTES, Frame, Place
from tests.support.guests.replicated import counters, replicated_guest, wait_link
from tests.support.observe import refusal

pytestmark = pytest.mark.fresh(guest=replicated_guest)

DAMAGE = {
    "cut-in-a-head": ("truncate", Place(Frame.EPOCH_PART, 9)),
    "cut-between-frames": ("truncate", Place(Frame.EPOCH_END)),
    "cut-at-the-last-byte": ("truncate", Place(Frame.EPOCH_END, -1)),
    "type": ("corrupt", Place(Frame.EPOCH_PART, 0)),
    "length": ("corrupt", Place(Frame.EPOCH_PART, 6)),
    "payload": ("corrupt", Place(Frame.EPOCH_PART, HEAD_BYTES + 100)),
    "last-byte": ("corrupt", Place(Frame.EPOCH_END, -1)),
}


def assert_verified(standby, times):
    target = counters(standby)["verified"] + times

    def enough():
        found = counters(standby)
        assert found["mismatches"] == 0, standby.qemu_output()
        return found["verified"] >= target

    wait_for(enough, f"{times} comparisons")


def send_stray(pair, uri, data):
    """Connect to the test's own standby, as something that is not its primary."""
    _, address, port = uri.split(":")
    with (
        suppress(EOFError, OSError),
        closing(pair.host_of(pair.primary).connect(int(port), address)) as stray,
    ):
        stray.socket.sendall(data)
        stray.socket.shutdown(socket.SHUT_WR)
        while stray.receive() is not None:
            pass
        pytest.fail("the standby did not hang up")


def test_hashes_match_at_each_epoch_under_load(guest):
    with guest.loaded():
        standby = guest.pair.protect(x_verify=True)
        for pages in (1, 100, 2000):
            guest.vm.agent.call("dirty", pages)
            guest.vm.agent.run("blkdiscard -o 8388608 -l 1048576 /dev/vdb")
            assert_verified(standby, 3)


def test_hashes_differ_once_the_standbys_ram_is_changed(guest):
    standby = guest.pair.protect(x_verify=True)
    assert_verified(standby, 1)
    # The guest never writes to the first page.
    address = int(re.search(r"is (0x\w+)", standby.hmp("gpa2hva 0x800"))[1], 16)
    memory = os.open(f"/proc/{standby.process.pid}/mem", os.O_WRONLY)
    os.pwrite(memory, b"not the guest's", address)
    os.close(memory)
    wait_for(lambda: counters(standby)["mismatches"], "a mismatch")


def test_ram_is_the_same_when_read_from_outside(guest):
    standby = guest.pair.protect()
    with guest.loaded():
        guest.count(20)
    guest.vm.qmp("stop")

    def same():
        primary = capture(guest.vm)
        copy = State(read_ram(standby), primary.devices)
        return not differences(primary, copy)

    wait_for(same, "the standby's RAM to be the primary's")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.thorough_cases("cut-in-a-head", "cut-between-frames", "type", "length", "last-byte")
def test_damaged_epoch_leaves_the_last_whole_one(guest, damage):
    pair = guest.pair
    standby = pair.protect(relay=True, on_loss="wait", x_verify=True)
    with guest.loaded():
        guest.write_note(damage)
        guest.start_large_epoch()
        guest.request()
        verified = counters(standby)["verified"]
        fault, place = DAMAGE[damage]
        getattr(pair.link.to_standby, fault)(place)
        wait_link(standby, "lost")
        wait_state(guest.vm, "lost")
        info = replication(standby)
        assert info["synced"]
        assert ("damaged" in info["error"]) == (fault == "corrupt")
        # The standby compares once more when the link has ended.
        wait_for(lambda: counters(standby)["verified"] > verified, "the last comparison")
        assert counters(standby)["mismatches"] == 0
        guest.fail_over()
        guest.expect_reply()
    guest.assert_note(damage)


def test_damaged_acknowledgement_releases_nothing(guest):
    guest.pair.protect(relay=True, on_loss="wait")
    guest.pair.link.to_primary.corrupt(Place(Frame.ACK, -8))
    guest.pair.link.to_primary.wait_struck()
    guest.request_held_reply()
    wait_state(guest.vm, "lost")
    assert "damaged" in replication(guest.vm)["error"]
    guest.fail_over()
    guest.expect_reply()


def test_strays_disturb_no_standby(guest):
    pair = guest.pair
    standby = pair.start_standby()
    relay = pair.listen(relay=True)
    uri = replication(standby)["uri"]
    strays = [b"", b"GET / HTTP/1.1\r\n\r\n", random.Random(1).randbytes(100_000)]
    for data in strays:
        send_stray(pair, uri, data)
    assert "protocol" in replication(standby)["error"]

    pair.link.to_standby.record = recording = bytearray()
    pair.replicate(relay, on_loss="wait")
    pair.wait_protected()
    pair.link.to_standby.record = None
    # This one is a true first sync, of a state that is out of date by now.
    strays += [bytes(recording[:GREETING_BYTES]), bytes(recording)]
    guest.write_note("after")
    for data in strays:
        send_stray(pair, uri, data)
        guest.count()
    assert replication(standby)["link"] == "up"

    guest.vm.kill()
    wait_link(standby, "lost")
    for data in strays:
        send_stray(pair, uri, data)
    guest.fail_over()
    guest.assert_note("after")
    guest.assert_healthy()


def test_silent_stray_does_not_keep_the_primary_out(guest):
    pair = guest.pair
    pair.start_standby()
    uri = pair.listen()
    _, address, port = uri.split(":")
    with closing(pair.host_of(guest.vm).connect(int(port), address)):
        pair.replicate(uri)
        pair.wait_protected()
    guest.count()


def test_another_version_of_the_protocol_is_named(guest):
    pair = guest.pair
    standby = pair.start_standby()
    uri = pair.listen(relay=True)
    pair.link.to_standby.corrupt(GREETING_BYTES - 4)
    assert refusal(pair.replicate, uri)
    wait_for(lambda: "version 17" in replication(standby).get("error", ""), "the standby's reason")
    guest.count()
