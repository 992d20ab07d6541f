# SPDX-License-Identifier: GPL-2.0-or-later
"""Rollbacks of a device that is in the middle of something, or that the guest has wrecked."""

from struct import pack

import pytest

from lab.host import wait_for
from lab.machines.devices import Args, Disk, Nic, create_image
from lab.network.lines import FRAME_TYPE
from lab.qtest.guest import bare_guest
from tests.support.guests.bare import assert_nothing_more, bare_talker
from tests.support.observe import run_state

BLANK = {"driver": "null-co", "size": 1 << 28, "read-zeroes": True}
READ_ONLY = {"read-only": True, "discard": "ignore"}


def requests_in_device(vm):
    path = "/machine/peripheral/d-device/virtio-backend"
    return vm.qmp("x-query-virtio-queue-status", {"path": path, "queue": 0})["inuse"]


@pytest.mark.quick
def test_disk_goes_back_to_each_checkpoint(start_guest, tmp_path):
    image = create_image(tmp_path / "disk", 1)
    guest = start_guest(bare_guest, Disk("d", image), journal_size=16 << 20)
    vm, disk = guest.vm, guest.disks["d"]
    with vm.speculate():
        disk.write(0, b"outer")
        with vm.speculate() as inner:
            disk.write(0, b"inner")
            disk.flush()
            assert disk.read(0).startswith(b"inner")
            inner.fail()
        assert disk.read(0).startswith(b"outer")
        guest.step(60)
        assert image.read_bytes()[:5] == bytes(5)
    vm.quit()
    assert image.read_bytes()[:5] == b"outer"


@pytest.mark.thorough
def test_request_that_fails_in_the_rollbacks_drain_is_forgotten(start_guest):
    bad_sector = 100_000
    fault = {"event": "read_aio", "errno": 5, "sector": bad_sector, "once": True}
    failing = {"driver": "blkdebug", "inject-error": [fault], "image": BLANK}
    source = {
        "driver": "throttle",
        "throttle-group": "g",
        "file": {"driver": "raw", "file": failing},
    }
    guest = start_guest(
        bare_guest,
        Args(["-object", "throttle-group,id=g"]),
        Disk("d", source, node=READ_ONLY, properties={"rerror": "stop"}),
    )
    vm, disk = guest.vm, guest.disks["d"]

    def throttle(bytes_per_second):
        limits = {"bps-total": bytes_per_second}
        vm.qmp("qom-set", {"path": "/objects/g", "property": "limits", "value": limits})

    # The first read uses up 8 s of the allowance, so the rollback has to wait for the second.
    throttle(1024)
    attempt = vm.begin()
    disk.read(0, 8192)
    disk.start_read(512 * bad_sector)
    wait_for(lambda: requests_in_device(vm) == 1, "the doomed request")
    attempt.fail()
    vm.wait_event("BLOCK_IO_ERROR")

    throttle(0)
    disk.read(0)
    assert (run_state(vm), requests_in_device(vm)) == ("running", 0)


def test_ring_that_the_guest_has_scribbled_on_breaks_only_its_device(start_guest):
    guest = start_guest(bare_talker, Disk("d", BLANK, node=READ_ONLY))
    guest.bus.store(guest.disks["d"].queue.used_index, 0x8000, 2)
    guest.vm.begin().fail()
    assert "inconsistent used index" in guest.vm.qemu_output()
    assert_nothing_more(guest.ports["virtio"])


def test_change_in_a_device_that_is_not_exempt_resets_the_machine_first(start_guest, tmp_path):
    trace = tmp_path / "trace"
    guest = start_guest(bare_talker, Args(["-D", str(trace), "-trace", "speculation_reset_*"]))
    with guest.vm.speculate() as attempt:
        guest.ports["virtio"].say("wrong")
        attempt.fail()
    assert guest.vm.status().resets == 0

    with guest.vm.speculate() as attempt:
        guest.bus.port_out(0x87, 1)  # a page register of the first ISA DMA controller
        attempt.fail()
    assert guest.vm.status().resets == 1
    assert trace.read_text().split() == ["speculation_reset_machine", "dma"]
    assert guest.bus.port_in(0x87) == 0
    for port in guest.ports.values():
        assert_nothing_more(port)


class Rtl8139:
    """In C+ mode, with room for one frame to receive and two pieces to send."""

    OWNED, LAST_SLOT, FIRST_PIECE, LAST_PIECE = (1 << bit for bit in (31, 30, 29, 28))

    def __init__(self, guest):
        self.bus = bus = guest.bus
        self.outside = guest.vm.channel("net")
        self._base = bus.enable_ports("net-nic")
        self._in, self._out, self._frame, self._piece = (bus.allocate(4096) for _ in range(4))
        self._offer()
        rings = [(0xE0, 3, 2), (0xE4, self._in, 4), (0x20, self._out, 4)]
        for register, value, size in [*rings, (0x44, 0xF, 4), (0x37, 0xC, 1)]:
            bus.port_out(self._base + register, value, size)

    def _offer(self):
        self.bus.write(self._in, pack("<IIQ", self.OWNED | self.LAST_SLOT | 2048, 0, self._frame))

    def receive(self):
        """None if nothing has come."""
        if self.bus.load(self._in) & self.OWNED:
            return None
        line = self.bus.read(self._frame + 14, 32).partition(b"\n")[0].decode()
        self._offer()
        return line

    def send_piece(self, slot, data):
        flags = (self.FIRST_PIECE, self.LAST_PIECE | self.LAST_SLOT)[slot]
        self.bus.write(self._piece, data)
        descriptor = pack("<IIQ", self.OWNED | flags | len(data), 0, self._piece)
        self.bus.write(self._out + 16 * slot, descriptor)
        self.bus.port_out(self._base + 0xD9, 0x40)


def test_rtl8139_gets_more_replayed_frames_than_its_ring_holds(start_guest):
    guest = start_guest(bare_guest, Nic("net", "rtl8139"))
    nic, lines = Rtl8139(guest), ["one", "two", "three"]

    def receive():
        guest.step_guest_clock(0.01)
        return nic.receive()

    with guest.vm.speculate() as attempt:
        for line in lines:
            nic.outside.send(line)
            assert wait_for(receive, "a frame") == line
        attempt.fail()
    assert [receive() for _ in range(4)] == [*lines, None]


def test_rtl8139_goes_back_to_the_frame_that_it_had_begun(start_guest):
    guest = start_guest(bare_guest, Nic("net", "rtl8139"))
    nic, header = Rtl8139(guest), bytes(12) + FRAME_TYPE.to_bytes(2)
    nic.send_piece(0, header + b"right")
    with guest.vm.speculate() as attempt:
        nic.send_piece(1, b"\n")
        nic.send_piece(0, header + b"wrong")
        attempt.fail()
    nic.send_piece(1, b"\n")
    assert nic.outside.receive() == "right"
