# SPDX-License-Identifier: GPL-2.0-or-later
"""Rules for whole channels, and the commands that set rules."""

import json

import pytest

from lab.machines.vm import held_items
from specvm import Rule, allow, block, defer
from tests.support.guests.bare import (
    GATED,
    assert_heard_only,
    assert_held,
    assert_nothing_more,
    bare_talker,
    numbered,
    receive_all,
)
from tests.support.observe import open_ids, refusal
from tests.support.specvm_command import assert_fails, command, output

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker)]

ALLOW_FLOWS = allow("guest-port=7001")
# More than a virtqueue takes, even after a checkpoint has emptied it once.
LINES = numbered("x", 600)


def assert_is_blocked(guest, sending):
    for _ in range(2):
        guest.bus.settle()
        assert not sending.push()


@pytest.mark.parametrize("target", GATED)
def test_inner_rule_lets_out_nothing_that_the_outer_speculation_holds(guest, target):
    port = guest.ports[target]
    outer = guest.vm.begin()
    with guest.vm.speculate(rules=[allow(target)]):
        port.say("held")
        assert_held(guest, target)
        outer.commit()
        assert port.outside.receive() == "held"
        assert_nothing_more(port)


@pytest.mark.parametrize("target", GATED)
def test_outer_rule_waits_for_the_inner_speculation(guest, target):
    vm, port = guest.vm, guest.ports[target]
    with vm.speculate(rules=[allow(target)]) as outer:
        for word, ending in (("wrong", "fail"), ("right", "commit")):
            inner = vm.begin()
            port.say(word)
            assert_held(guest, target)
            getattr(inner, ending)()
        assert port.outside.receive() == "right"
        port.deliver("never replayed")
        outer.fail()
    assert_heard_only(port)


def test_rule_can_hold_a_channel_of_the_allow_list(guest):
    port = guest.ports["freeuart"]
    with guest.vm.speculate(rules=[defer("freeuart")]) as attempt:
        port.say("through")
        assert_held(guest, "freeuart")
        attempt.set_rules([])
        assert port.outside.receive() == "through"


def test_controller_that_dies_leaves_no_rule_behind(guest):
    vm, port = guest.vm, guest.ports["net"]
    id = int(output("begin", vm.spare_qmp, "--allow", "net", "--deadline", "50ms"))
    assert_nothing_more(port)
    guest.step(0.05)
    assert vm.wait_event("SPECULATION_FAILED").data == {"id": id, "reason": "deadline"}
    assert vm.status().policy.rules == {}
    with vm.speculate():
        port.say("held")
        assert_held(guest, "net")


@pytest.mark.parametrize("target", GATED)
def test_blocked_sender_waits_and_loses_nothing(guest, target):
    vm, port = guest.vm, guest.ports[target]
    with vm.speculate(rules=[block(target)]):
        sending = port.start_saying(LINES)
        assert_is_blocked(guest, sending)
        assert held_items(vm, target) <= 1
        assert vm.status().waiting == ()
        vm.begin().fail()
        assert_is_blocked(guest, sending)
        assert port.outside.is_silent(0)
    assert receive_all(port, len(LINES), sending) == LINES


@pytest.mark.parametrize("target", GATED)
def test_rollback_frees_a_blocked_sender_and_a_deferred_one_never_waits(guest, target):
    vm, port = guest.vm, guest.ports[target]
    with vm.speculate(rules=[defer(target)]) as attempt:
        port.say(*LINES)
        assert vm.status().held_bytes > len("".join(LINES))
        attempt.set_rules([block(target)])
        assert_is_blocked(guest, port.start_saying(LINES))
        attempt.fail()
    assert_nothing_more(port)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"channel": "nowhere"}, "no channel 'nowhere'. It has: "),
        ({"channel": "events"}, "no channel 'events'"),
        ({"channel": "uart", "port": 80}, "no NIC 'uart'. It has: net, freenet"),
        ({"port": 0}, "0 is no port"),
        ({"host": "a b"}, "'a b' is no host"),
        ({"host": ""}, "'' is no host"),
        ({"host": "10.0.2.256"}, "is no host"),
        ({"host": "10.0.2.0/33"}, "is no host"),
        ({"host": "a.test", "addresses": ["b.test"]}, "'b.test' is no address"),
        ({"addresses": ["10.0.2.1"]}, "no 'host'"),
        ({"action": "defer", "host": "b.test"}, "no known address"),
        ({"action": "block", "protocol": "udp"}, "UDP sender"),
    ],
)
def test_bad_rule_is_refused_and_changes_nothing(guest, rule, words):
    vm, rules = guest.vm, [{"action": "allow", "host": "a.test"}, {"action": "allow", **rule}]
    message = refusal(vm.qmp, "speculation-begin", {"rules": rules})
    assert message.startswith("Rule 2 is invalid")
    assert words in message
    assert open_ids(vm) == []
    with vm.speculate(rules=[block("uart")]) as attempt:
        assert refusal(vm.qmp, "speculation-set-rules", {"id": attempt.id, "rules": rules})
        assert vm.status().policy.rules == {attempt.id: (Rule("block", "uart", addresses=()),)}
    assert "already resolved" in refusal(attempt.set_rules, [])


def test_limits_of_rules_and_their_addresses(guest):
    addresses = [f"10.1.{n >> 8}.{n & 255}" for n in range(257)]
    most = Rule("allow", host="a.test", addresses=tuple(addresses[:256]))
    with guest.vm.speculate(rules=[most] + [ALLOW_FLOWS] * 255) as attempt:
        assert len(guest.vm.status().policy.rules[attempt.id]) == 256
        assert "256 rules at most" in refusal(attempt.set_rules, [ALLOW_FLOWS] * 257)
        more = Rule("allow", host="a.test", addresses=tuple(addresses))
        assert "more than 256 addresses" in refusal(attempt.set_rules, [more])


def test_commands_set_and_show_rules(guest):
    path = guest.vm.spare_qmp
    id = output(
        "begin", path, "--block", "uart", "--allow", "10.0.2.0/24:*, [fd00::1]:https"
    ).strip()
    assert [line for line in output("status", path).splitlines() if line.startswith("rule")] == [
        f"rule:       {id}, allow 10.0.2.0/24:*",
        f"rule:       {id}, allow [fd00::1]:443",
        f"rule:       {id}, block uart",
    ]
    output("rules", path, id, "--allow", "virtio")
    channels = json.loads(output("status", path, "--json"))["channels"]
    allowed = {each["name"] for each in channels if each["action"] == "allow"}
    assert allowed == {"freenet", "freeuart", "virtio"}
    assert_fails(command("rules", path, id, "--allow", "mirror"), 1, "no channel 'mirror'")
    assert_fails(command("rules", path, id, "--allow", "mirror.test"), 2, "mirror.test:PORT")
    output("fail", path, id)
