# SPDX-License-Identifier: GPL-2.0-or-later
"""Rules for the output of a speculation, and their targets as people write them."""

import ipaddress
import re
import socket
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self
from urllib.parse import urlsplit

Action = Literal["defer", "allow", "block"]

_MOST_ADDRESSES = 256
# A minimal host has no /etc/services.
_PORTS = {"http": 80, "https": 443, "ssh": 22, "dns": 53, "git": 9418}
_FORMS = "Write HOST:PORT, a URL, guest-port=PORT or the name of a channel"


@dataclass(frozen=True)
class Rule:
    """What a speculation does with the output that matches. None matches all.

    `host` is an address, a network or a name. A name stands for what the guest's lookups
    return, and for `addresses`; by default, those that it has on this machine.
    """

    action: Action
    channel: str | None = None
    host: str | None = None
    port: int | None = None
    guest_port: int | None = None
    protocol: Literal["tcp", "udp"] | None = None
    addresses: tuple[str, ...] | None = None

    @property
    def names_a_host(self) -> bool:
        return self.host is not None and _network(self.host) is None

    def resolved(self) -> Self:
        """With `addresses`, for a guest that has the name in its cache and does not ask."""
        if self.addresses is not None or not self.names_a_host:
            return self
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            found = []
        addresses = dict.fromkeys(str(each[4][0]).partition("%")[0] for each in found)
        usable = [each for each in addresses if not ipaddress.ip_address(each).is_loopback]
        return replace(self, addresses=tuple(usable[:_MOST_ADDRESSES]))

    def __str__(self) -> str:
        words: list[str] = [self.action]
        if self.host or self.port or (self.protocol and not self.guest_port):
            host = f"[{self.host}]" if ":" in (self.host or "") else self.host or "*"
            scheme = f"{self.protocol}://" if self.protocol else ""
            words.append(f"{scheme}{host}:{self.port or '*'}")
        if self.guest_port:
            protocol = f"/{self.protocol}" if self.protocol else ""
            words.append(f"guest-port={self.guest_port}{protocol}")
        if self.channel:
            words.append(f"on {self.channel}" if words[1:] else self.channel)
        return " ".join(words) if words[1:] else f"{self.action} all"


def allow(target: str) -> Rule:
    """Let the output for `target` out at once: "HOST:PORT", a URL, a channel's name..."""
    return parse_rule("allow", target)


def defer(target: str) -> Rule:
    """Hold the output for `target`, although a later rule or the VM's settings allow it."""
    return parse_rule("defer", target)


def block(target: str) -> Rule:
    """Hold the output for `target`, and make its sender in the guest wait."""
    return parse_rule("block", target)


def parse_rule(action: Action, target: str) -> Rule:
    text = unicodedata.normalize("NFKC", target).strip().strip("\"'<>‘’“”").strip()  # noqa: RUF001
    try:
        return _parse(action, text)
    except ValueError as error:
        shown = re.sub(r"(?<=//)[^/]*@", "", target)  # a URL's password
        raise ValueError(f"{shown!r} is no target: {error}.") from None


def _parse(action: Action, text: str) -> Rule:
    if found := re.fullmatch(r"(?i)channel\s*=\s*(\S+)", text):
        return Rule(action, channel=found[1])
    if "://" in text:
        return _parse_url(action, text)
    if re.fullmatch(r"[A-Za-z][\w-]*", text) and text.lower() != "localhost":
        return Rule(action, channel=text)

    protocol: Any = None
    if found := re.fullmatch(r"(?is)(.*?)\s*/\s*(tcp|udp)", text):
        text, protocol = found[1], found[2].lower()
    if found := re.fullmatch(r"(?i)guest[-_ ]?port\s*[=:]\s*(\S+)", text):
        return _flows(Rule(action, guest_port=_port(found[1]), protocol=protocol))
    if "]" not in (bare := text.strip("[]")) and _network(bare):
        example = f"[{bare}]" if ":" in bare else bare
        raise ValueError(f"it has no port. Write {example}:PORT, or {example}:* for all")
    found = re.fullmatch(r"(\[[^]]*\]|[^\s:]+)(?:\s*:\s*|\s+)([\w*-]+)(?:/\S*)?", text)
    if found:
        return _flows(Rule(action, host=_host(found[1]), port=_port(found[2]), protocol=protocol))
    if re.fullmatch(r"[\w.-]*[^\W\d][\w.-]*(/\S*)?:?", text):
        host = text.rstrip(":").partition("/")[0]
        raise ValueError(f"it has no port. Write {host}:PORT, or {host}:* for all")
    raise ValueError(_FORMS + (", with an IPv6 address in [ ]" if text.count(":") > 1 else ""))


def _parse_url(action: Action, text: str) -> Rule:
    url = urlsplit(re.sub(r"\s+", "", text))
    scheme = url.scheme.rpartition("+")[2]  # as in git+https
    found = re.fullmatch(r"(\[[^]]*\]|[^:]+)(?::([^:]*))?", url.netloc.rpartition("@")[2])
    if not found:
        raise ValueError("the URL has no host, or an IPv6 address without [ ]")
    if not found[2] and scheme in ("tcp", "udp"):
        raise ValueError(f"it has no port. Write {scheme}://{found[1]}:PORT")
    protocol: Any = {"udp": "udp", "dns": None, "ntp": "udp"}.get(scheme, "tcp")
    port = _port(found[2] or scheme)
    return _flows(Rule(action, host=_host(found[1]), port=port, protocol=protocol))


def _flows(rule: Rule) -> Rule:
    if rule == Rule(rule.action):
        raise ValueError("it stands for all flows. Name the NIC's channel for that")
    return rule


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None


def _host(text: str) -> str | None:
    text = re.sub(r"%[^/]*", "", text.strip("[]").strip())  # a zone is the guest's affair
    if text == "*":
        return None
    network = _network(text)
    if text.lower().rstrip(".") == "localhost" or (network and network.is_loopback):
        raise ValueError("no packet leaves the guest for it. Give the address that the guest uses")
    if network:
        if network.num_addresses > 1:
            return str(network)
        address = network.network_address
        return str(getattr(address, "ipv4_mapped", None) or address)
    if "*" in text:
        raise ValueError("a lookup of any name could carry data out. Give each host")
    with suppress(UnicodeError):
        name = text.encode("idna").decode().lower().removesuffix(".")
        if len(name) <= 253 and re.fullmatch(r"([\w-]+\.)*(?!\d+$)[\w-]+", name):
            return name
    raise ValueError(f"{text!r} is neither a host's name nor an IP address")


def _port(text: str) -> int | None:
    text = text.lower()
    if text == "*":
        return None
    if re.fullmatch(r"\d{1,9}", text) and 1 <= int(text) <= 65535:
        return int(text)
    with suppress(OSError, UnicodeError):
        return _PORTS.get(text) or socket.getservbyname(text)
    raise ValueError(f"{text!r} is no port. Give one from 1 to 65535, a service's name, or *")


def _host_is_within(inner: str, outer: str) -> bool:
    small, large = _network(inner), _network(outer)
    if small is None or large is None:
        return inner == outer
    return small.prefixlen >= large.prefixlen and small.network_address in large


def _is_within(inner: Rule, outer: Rule) -> bool:
    """Any flow counts as part of a channel."""
    if inner.channel or outer.channel:
        return outer.channel is not None and inner.channel in (None, outer.channel)
    fields = ("port", "guest_port", "protocol")
    return all(getattr(outer, name) in (None, getattr(inner, name)) for name in fields) and (
        outer.host is None or _host_is_within(inner.host or "", outer.host)
    )


def _may_overlap(one: Rule, other: Rule) -> bool:
    for name in ("channel", "port", "guest_port", "protocol"):
        if len({getattr(one, name), getattr(other, name)} - {None}) > 1:
            return False
    first, second = _network(one.host or ""), _network(other.host or "")
    return first is None or second is None or first.overlaps(second)


def _strictness(rule: Rule) -> int:
    return ("allow", "defer", "block").index(rule.action)


def _outranks(one: Rule, other: Rule) -> bool:
    if (within := _is_within(one, other)) != _is_within(other, one):
        return within
    return _strictness(one) > _strictness(other) and _may_overlap(one, other)


def by_precedence(rules: Iterable[Rule]) -> list[Rule]:
    """For rules in no order: an exception before its rule, and else the strictest first."""
    waiting = sorted(dict.fromkeys(rules), key=_strictness, reverse=True)
    before = {rule: {each for each in waiting if _outranks(each, rule)} for rule in waiting}
    ordered: list[Rule] = []
    while waiting:
        free = (rule for rule in waiting if before[rule].issubset(ordered))
        ordered.append(next(free, waiting[0]))
        waiting.remove(ordered[-1])
    return ordered


def to_qmp(rules: Iterable[Rule]) -> list[dict[str, object]]:
    listed = list(rules)
    if isinstance(rules, str) or not all(isinstance(rule, Rule) for rule in listed):
        raise TypeError('rules are a list such as [specvm.allow("deb.debian.org:80")]')
    return [
        {name.replace("_", "-"): value for name, value in fields.items() if value not in (None, ())}
        for fields in (vars(rule.resolved()) for rule in listed)
    ]


def from_qmp(info: Mapping[str, Any]) -> Rule:
    return Rule(
        action=info["action"],
        channel=info.get("channel"),
        host=info.get("host"),
        port=info.get("port"),
        guest_port=info.get("guest-port"),
        protocol=info.get("protocol"),
        addresses=tuple(info.get("addresses", ())),
    )
