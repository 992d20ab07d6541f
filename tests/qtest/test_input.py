# SPDX-License-Identifier: GPL-2.0-or-later
"""What becomes of the input that arrived during a failed speculation."""

from struct import iter_unpack, pack

import pytest

from lab.machines.devices import Args
from lab.qtest.guest import bare_guest
from tests.support.guests.bare import ALLOWED, GATED, assert_heard_only, bare_talker, numbered

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker)]


@pytest.mark.parametrize("channel", GATED)
def test_input_is_replayed_once_in_order_and_before_newer_input(guest, channel):
    port, lines = guest.ports[channel], numbered("line", 40)
    port.deliver("older")
    with guest.vm.speculate() as attempt:
        port.deliver(*lines)
        attempt.fail()
    assert_heard_only(port, "older", *lines)


@pytest.mark.parametrize("channel", GATED)
def test_dropped_input_is_gone(guest, channel):
    port = guest.ports[channel]
    with guest.vm.speculate() as attempt:
        port.deliver("dropped")
        attempt.fail(input="drop")
    assert_heard_only(port)


@pytest.mark.parametrize("channel", ALLOWED)
def test_input_of_an_allowed_channel_is_never_replayed(guest, channel):
    allowed, gated = guest.ports[channel], guest.ports["net"]
    with guest.vm.speculate() as attempt:
        allowed.deliver("once")
        gated.deliver("replayed")
        attempt.fail(input="replay")
    assert_heard_only(gated, "replayed")
    assert_heard_only(allowed)


@pytest.mark.parametrize("channel", GATED)
def test_inner_failure_replays_or_drops_only_its_own_input(guest, channel):
    vm, port = guest.vm, guest.ports[channel]
    with vm.speculate() as outer:
        port.deliver("outer")
        with vm.speculate() as inner:
            port.deliver("dropped")
            inner.fail(input="drop")
        with vm.speculate() as inner:
            port.deliver("inner")
            inner.fail()
        assert port.heard(2) == ["outer", "inner"]
        # What was replayed once is input of the outer speculation, and only once.
        outer.fail()
    assert_heard_only(port, "outer", "inner")


@pytest.mark.parametrize("channel", GATED)
def test_replay_that_is_still_pending_survives_another_failure(guest, channel):
    vm, port = guest.vm, guest.ports[channel]
    speculation = vm.begin()
    port.deliver("patient")
    vm.qmp("stop")
    speculation.fail()
    vm.begin().fail()
    vm.qmp("cont")
    assert_heard_only(port, "patient")


@pytest.mark.parametrize("channel", GATED)
def test_input_of_a_committed_speculation_is_forgotten(guest, channel):
    vm, port = guest.vm, guest.ports[channel]
    with vm.speculate():
        port.deliver("once")
        assert vm.status().input_bytes >= len("once")
    assert vm.status().input_bytes == 0
    vm.begin().fail()
    assert_heard_only(port, "once")


KEYBOARD_DATA, KEYBOARD_STATUS = 0x60, 0x64


@pytest.mark.parametrize(
    ("mode", "expected"),
    # In case the key was down at the checkpoint, a release that is dropped is made up for.
    [("replay", "1c f0 1c 32 f0 32"), ("drop", "f0 1c 32 f0 32")],
    ids=["replay", "drop"],
)
def test_keys_are_replayed_or_dropped(guest, mode, expected):
    """PS/2 sends 1c for A and 32 for B, and f0 before a release."""

    def press(key):
        events = [
            {"type": "key", "data": {"down": down, "key": {"type": "qcode", "data": key}}}
            for down in (True, False)
        ]
        guest.vm.qmp("input-send-event", {"events": events})

    def scan_codes():
        codes = bytearray()
        guest.step_guest_clock(0.1)
        while guest.bus.port_in(KEYBOARD_STATUS) & 1:
            codes.append(guest.bus.port_in(KEYBOARD_DATA))
        return codes.hex(" ")

    with guest.vm.speculate() as attempt:
        press("a")
        assert scan_codes() == "1c f0 1c"
        attempt.fail(input=mode)
    press("b")
    assert scan_codes() == expected


class VirtioInput:
    """Its modern interface, with a buffer in each of the 64 slots of its ring."""

    def __init__(self, bus, id):
        self.bus, self._base = bus, bus.enable_memory(id, region=4)
        self.config = self._base + 0x2000
        table, available, self._used, self._events = (bus.allocate(4096) for _ in range(4))
        bus.write(table, b"".join(pack("<QIHH", self._events + 8 * n, 8, 2, 0) for n in range(64)))
        bus.write(available, pack("<66H", 0, 64, *range(64)))
        version_1 = [(0x14, 3, 1), (0x08, 1, 4), (0x0C, 1, 4), (0x14, 11, 1)]
        ring = [(0x20, table, 4), (0x28, available, 4), (0x30, self._used, 4), (0x1C, 1, 2)]
        for register, value, size in [*version_1, *ring, (0x14, 15, 1)]:
            bus.store(self._base + register, value, size)

    def events(self):
        """All so far, each a type, a code and a value; but for the ends of groups."""
        count = self.bus.load(self._used + 2, 2)
        return [
            each for each in iter_unpack("<HHi", self.bus.read(self._events, 8 * count)) if each[0]
        ]


@pytest.mark.parametrize(
    ("device", "kind", "moves"),
    [("tablet", "abs", [(3, 0, 30), (3, 1, 30)]), ("mouse", "rel", [(2, 0, 496), (2, 1, 496)])],
)
def test_replayed_moves_leave_room_for_a_click_in_a_virtio_ring(start_guest, device, kind, moves):
    guest = start_guest(bare_guest, Args(["-device", f"virtio-{device}-pci,id=pointer"]))
    pointer, extra = VirtioInput(guest.bus, "pointer"), kind == "rel"

    def send(*events):
        guest.vm.qmp("input-send-event", {"events": events})

    with guest.vm.speculate() as attempt:
        for n in range(31):
            send(*({"type": kind, "data": {"axis": axis, "value": n + extra}} for axis in "xy"))
        send(*({"type": "btn", "data": {"button": "left", "down": down}} for down in (True, False)))
        attempt.fail()
    assert pointer.events() == []
    guest.step_guest_clock(0.1)
    assert pointer.events() == [*moves, (1, 0x110, 1), (1, 0x110, 0)]


def test_virtio_input_keeps_its_selection_and_its_rank(start_guest):
    devices = ["-device", "virtio-tablet-pci,id=tablet", "-device", "virtio-mouse-pci,id=mouse"]
    guest = start_guest(bare_guest, Args(devices))
    _, tablet = (VirtioInput(guest.bus, id) for id in ("mouse", "tablet"))

    def look():
        return guest.bus.load(tablet.config + 8), guest.vm.qmp("query-mice")

    guest.bus.store(tablet.config, 1, 1)
    before = look()
    with guest.vm.speculate() as attempt:
        guest.bus.store(tablet.config, 3, 1)
        assert look() != before
        attempt.fail()
    assert look() == before
