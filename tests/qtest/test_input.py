# SPDX-License-Identifier: GPL-2.0-or-later
"""What becomes of the input that arrived during a failed speculation."""

import pytest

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
