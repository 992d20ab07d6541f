# SPDX-License-Identifier: GPL-2.0-or-later
"""The targets of rules, as people type and paste them."""

import socket

import click
import pytest
from click.testing import CliRunner

from specvm import Rule, allow, block, defer
from specvm.cli.rules import rule_options
from specvm.rules import by_precedence, to_qmp

pytestmark = pytest.mark.quick

SPELLINGS = {
    "deb.example:80": [
        " deb.example:80\r\n",
        "DEB.Example.:80",
        "deb.example : 80",
        "deb.example 80",
        "deb.example:HTTP",
        "deb.example:0080",
        "'deb.example:80'",
        "\u201cdeb.example:80\u201d",
        "deb.example\uff1a\uff18\uff10\u00a0",
        "deb.example:80/debian/",
    ],
    "tcp://deb.example:443": [
        "https://deb.example",
        "HTTPS://Deb.Example/debian/pool?a=b:c#d",
        "<https://user:p@ss@deb.example:/>",
        "git+https://deb.example/x.git",
        "http://deb.example:443",
        "deb.example:443/TCP",
    ],
    "[fd00::1]:80": ["[FD00:0::0001]:80", "[ fd00::1 ] 80", "[fd00::1%eth0]:http"],
    "tcp://[fd00::1]:8080": ["http://[fd00::1]:8080/"],
    "10.0.0.1:80": ["[10.0.0.1]:80", "[::ffff:10.0.0.1]:80", "10.0.0.1/32:80"],
    "10.0.0.0/8:*": ["10.1.2.3/8:*", "10.0.0.0/255.0.0.0:*"],
    "[fd00::/64]:53": ["[fd00::5/64]:dns"],
    "udp://*:123": ["*:123/udp"],
    "xn--bcher-kva.example:80": ["B\u00dcCHER.example:80", "bu\u0308cher.example:80"],
    "guest-port=22": ["Guest_Port = ssh", "guest-port:22"],
    "guest-port=53/udp": [],
    "charSerial0": [" charSerial0 ", "channel=charSerial0"],
}


@pytest.mark.parametrize("clean", SPELLINGS)
def test_every_spelling_gives_the_same_rule(clean):
    assert str(allow(clean)) == f"allow {clean}"
    for spelling in SPELLINGS[clean]:
        assert allow(spelling) == allow(clean), spelling


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("", "Write HOST:PORT"),
        ("deb.example", "Write deb.example:PORT"),
        ("deb.example/debian", "Write deb.example:PORT"),
        ("deb.example:", "Write deb.example:PORT"),
        ("10.0.0.0/8", "Write 10.0.0.0/8:PORT"),
        ("fd00::1:80", "Write [fd00::1:80]:PORT"),
        ("http://fd00::1/", "IPv6"),
        ("deb.example:0", "no port"),
        ("deb.example:65536", "no port"),
        ("deb.example:80-90", "no port"),
        ("10.0.0.256:80", "neither"),
        ("010.0.0.1:80", "neither"),
        ("deb..example:80", "neither"),
        ("x" * 64 + ".example:80", "neither"),
        ("*.example:80", "Give each host"),
        ("*:*", "all flows"),
        ("localhost:3142", "address that the guest uses"),
        ("http://[::1]/", "address that the guest uses"),
        ("tcp://deb.example", "no port"),
        ("file:///srv/mirror", "no host"),
        ("odd://user:secret@deb.example", "'odd' is no port"),
    ],
)
def test_unclear_target_is_refused_with_the_fix(target, words):
    with pytest.raises(ValueError, match="is no target") as refused:
        allow(target)
    assert words in str(refused.value)
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize(
    "ordered",
    [
        [block("10.0.0.1:22"), allow("10.0.0.1:22")],
        [allow("10.0.0.1:22"), defer("10.0.0.0/8:*"), allow("net")],
        [allow("a.example:80"), defer("*:80"), block("net")],
        # Neither is part of the other.
        [block("guest-port=5432"), allow("10.0.0.0/8:*")],
        [block("*:25"), allow("0.0.0.0/0:*")],
        [block("10.1.0.0/16:5432"), allow("a.example:*")],
        [defer("guest-port=22"), allow("https://*")],
    ],
)
def test_exceptions_come_first_and_otherwise_the_strictest(ordered):
    assert by_precedence(ordered) == by_precedence(reversed(ordered)) == ordered


def test_unrelated_rules_keep_their_exceptions():
    pairs = [(allow(f"10.{n}.0.1:80"), block(f"10.{n}.0.0/16:*")) for n in range(2)]
    ordered = by_precedence(rule for pair in pairs for rule in pair)
    assert all(ordered.index(exception) < ordered.index(rule) for exception, rule in pairs)


def test_option_takes_lists_and_names_get_the_addresses_of_this_machine(monkeypatch):
    found = [(0, 0, 0, "", (each, 0)) for each in ("10.0.0.1", "127.0.1.1", "fe80::1%lo")] * 2
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    seen = []

    @click.command
    @rule_options
    def command(rules):
        seen.extend(rules)

    done = CliRunner().invoke(command, ["--allow", "http://a.example/,uart, "])
    assert (done.exit_code, done.output) == (0, "")
    named = {"host": "a.example", "port": 80, "protocol": "tcp"}
    assert to_qmp(seen) == [
        {"action": "allow", **named, "addresses": ("10.0.0.1", "fe80::1")},
        {"action": "allow", "channel": "uart"},
    ]
    assert to_qmp([Rule("defer")]) == [{"action": "defer"}]
    with pytest.raises(TypeError, match=r"specvm\.allow"):
        to_qmp(["a.example:80"])
