# SPDX-License-Identifier: GPL-2.0-or-later
"""What becomes of the input that arrived during a failed speculation."""

import base64
import struct

import pytest

from lab.host import wait_for
from tests.support.guests.talker import ALLOWED_CHANNELS, GATED_CHANNELS, RAW_CHANNELS, talker_guest
from tests.support.observe import assert_nothing_more

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=talker_guest)]


@pytest.mark.parametrize("channel", GATED_CHANNELS)
def test_input_is_replayed_once_in_order_and_before_newer_input(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    before = service.counter()
    lines = [f"line {n}" for n in range(40)]
    with vm.speculate() as attempt:
        service.deliver("add", *lines)
        assert service.counter() == before + 1
        attempt.fail()
    service.outside.send("get")
    for expected in [str(before + 1), *lines, str(before + 1)]:
        assert service.outside.receive() == expected


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_dropped_input_is_gone(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    before = service.counter()
    with vm.speculate() as attempt:
        service.deliver("add")
        assert service.counter() == before + 1
        attempt.fail(input="drop")
    assert service.outside.ask("get") == str(before)


def test_tcp_peer_sends_dropped_input_again(guest):
    vm, service = guest.vm, guest.services["tcp"]
    before = service.counter()
    with vm.speculate() as attempt:
        service.deliver("add")
        attempt.fail(input="drop")
    assert service.outside.receive() == str(before + 1)
    assert service.outside.ask("get") == str(before + 1)


@pytest.mark.parametrize("channel", ALLOWED_CHANNELS)
def test_input_of_an_allowed_channel_is_never_replayed(guest, channel):
    vm, allowed, gated = guest.vm, guest.services[channel], guest.services["net"]
    before = allowed.counter()
    with vm.speculate() as attempt:
        assert allowed.outside.ask("add") == str(before + 1)
        gated.deliver("replayed")
        attempt.fail(input="replay")
    assert gated.outside.receive() == "replayed"
    assert allowed.outside.ask("get") == str(before)


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_inner_failure_replays_or_drops_only_its_own_input(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    before = service.counter()
    with vm.speculate() as outer:
        service.deliver("add")
        with vm.speculate() as inner:
            service.deliver("dropped")
            inner.fail(input="drop")
        with vm.speculate() as inner:
            service.deliver("add")
            inner.fail()
        wait_for(lambda: service.counter() == before + 2, "the replay")
        # What was replayed once is input of the outer speculation, and only once.
        outer.fail()
    assert service.outside.receive() == str(before + 1)
    assert service.outside.receive() == str(before + 2)
    assert_nothing_more(service)


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_replay_that_is_still_pending_survives_another_failure(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    speculation = vm.begin()
    service.deliver("patient")
    vm.qmp("stop")
    speculation.fail()
    vm.begin().fail()
    vm.qmp("cont")
    assert service.outside.receive() == "patient"
    assert_nothing_more(service)


@pytest.mark.parametrize("channel", RAW_CHANNELS)
def test_input_of_a_committed_speculation_is_forgotten(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    with vm.speculate():
        service.deliver("once")
        assert vm.status().input_bytes >= len("once")
    assert vm.status().input_bytes == 0
    assert service.outside.receive() == "once"
    vm.begin().fail()
    assert_nothing_more(service)


EV_KEY = 1
KEY_CODES = {"a": 30, "b": 48}


@pytest.mark.parametrize(("mode", "expected"), [("replay", "ab"), ("drop", "b")])
def test_keys_are_replayed_or_dropped(guest, mode, expected):
    vm = guest.vm

    def press(key):
        events = [
            {"type": "key", "data": {"down": down, "key": {"type": "qcode", "data": key}}}
            for down in (True, False)
        ]
        vm.qmp("input-send-event", {"events": events})

    def released():
        recorded = base64.b64decode(vm.agent.run("base64 /tmp/keys"))
        events = struct.iter_unpack("16xHHi", recorded)
        return [code for kind, code, value in events if kind == EV_KEY and value == 0]

    recorder = vm.agent.run(
        "keyboard=$(grep -l 'AT Translated' /sys/class/input/event*/device/name | cut -d/ -f5)\n"
        "exec 3</dev/input/$keyboard 4>/tmp/keys\n"
        "dd bs=24 <&3 >&4 2>&- & echo $!"
    )
    with vm.speculate() as attempt:
        press("a")
        wait_for(lambda: released() == [KEY_CODES["a"]], "the first key")
        attempt.fail(input=mode)
    press("b")
    wait_for(lambda: KEY_CODES["b"] in released(), "the second key")
    assert released() == [KEY_CODES[key] for key in expected]
    vm.agent.run(f"kill {recorder}")
