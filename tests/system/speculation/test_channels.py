# SPDX-License-Identifier: GPL-2.0-or-later
"""The gate and the replay of input, with Linux's own drivers and its TCP.

tests/qtest has the further cases.
"""

import pytest

from tests.support.guests.talker import GATED_CHANNELS, talker_guest
from tests.support.observe import assert_held, assert_nothing_more

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=talker_guest)]


@pytest.mark.parametrize("channel", GATED_CHANNELS)
def test_reply_is_held_until_commit(guest, channel):
    vm, service = guest.vm, guest.services[channel]
    assert service.outside.ask("unheld") == "unheld"

    speculation = vm.begin()
    service.deliver("held")
    assert_held(vm, channel, service.outside)
    speculation.commit()
    assert service.outside.receive() == "held"
    assert_nothing_more(service)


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


def test_input_that_arrives_during_a_rollback_overtakes_nothing(guest):
    vm, outside = guest.vm, guest.services["uart"].outside
    lines = [f"line {n}" for n in range(20)]
    for _ in range(200):
        attempt = vm.begin()
        # A UART takes a few bytes at a time, so some rollbacks find QEMU about to read more.
        outside.send("\n".join(lines))
        attempt.fail()
        for line in lines:
            assert outside.receive() == line


def test_tcp_peer_sends_dropped_input_again(guest):
    vm, service = guest.vm, guest.services["tcp"]
    before = service.counter()
    with vm.speculate() as attempt:
        service.deliver("add")
        attempt.fail(input="drop")
    assert service.outside.receive() == str(before + 1)
    assert service.outside.ask("get") == str(before + 1)
