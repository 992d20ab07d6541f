# SPDX-License-Identifier: GPL-2.0-or-later
"""Predicts a URL's content from a copy, and revalidates that with the origin."""

import http
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from specvm.predict.origin import DEFAULT_TIMEOUT, Origin, Reply, read_url
from specvm.predict.resolver import Guess, Options, RefusedError, Resolver, check_options
from specvm.units import parse_duration, parse_size

DEFAULT_SIZE = 64 << 20

_OVERHEAD = 512

_Key = tuple[Origin, str]


@dataclass(frozen=True)
class _Copy:
    body: bytes
    conditions: Mapping[str, str]
    size: int


def _conditions(reply: Reply) -> dict[str, str]:
    """The headers that ask whether this reply still holds."""
    from email.utils import parsedate_to_datetime  # slow to load

    if tag := reply.headers.get("ETag"):
        return {"If-None-Match": tag}
    with suppress(KeyError, TypeError, ValueError):
        modified = reply.headers["Last-Modified"]
        # A date cannot tell of a second change within its own second.
        if parsedate_to_datetime(modified) < parsedate_to_datetime(reply.headers["Date"]):
            return {"If-Modified-Since": modified}
    return {}


class HttpCache(Resolver):
    """The question is a URL at one of `origins`, or a path below the first. The answer is its body.

    Copies of up to `size` bytes in all stay in memory. The origin is asked every time.
    """

    only_reads = True

    def __init__(
        self, origins: Sequence[str], *, size: int = DEFAULT_SIZE, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        if not origins or isinstance(origins, str):
            raise ValueError("name the servers that the guest may reach: origin=URL")
        self._origins = [Origin(url, timeout) for url in origins]
        self._room = size
        self._copies: OrderedDict[_Key, _Copy] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    @classmethod
    def from_options(cls, options: Options) -> Self:
        check_options(options, "origin", "size", "timeout")
        return cls(
            options.get("origin", ()),
            size=parse_size(options.get("size", [str(DEFAULT_SIZE)])[-1]),
            timeout=parse_duration(options.get("timeout", [str(DEFAULT_TIMEOUT)])[-1]),
        )

    def predict(self, question: bytes) -> bytes | None:
        copy = self._copies.get(self._locate(question))
        return copy.body if copy else None

    def resolve(self, question: bytes, guess: Guess) -> bytes:
        key = origin, target = self._locate(question)
        copy = self._copies.get(key)
        # No cache on the way may answer for the origin.
        reply = origin.get(
            target, {"Cache-Control": "no-cache", **(copy.conditions if copy else {})}
        )
        if copy and copy.conditions and reply.status == http.HTTPStatus.NOT_MODIFIED:
            self._keep(key, copy)
            return copy.body

        directives = reply.headers.get("Cache-Control", "").lower()
        copy = None
        if reply.status == http.HTTPStatus.OK and "no-store" not in directives:
            conditions = _conditions(reply)
            size = sum(map(len, (reply.body, target, *conditions.values()))) + _OVERHEAD
            copy = _Copy(reply.body, conditions, size)
        self._keep(key, copy)
        return origin.body(reply)

    def close(self) -> None:
        for origin in self._origins:
            origin.close()

    def _locate(self, question: bytes) -> _Key:
        url = read_url(question)
        for origin in self._origins:
            if target := origin.target(url):
                return origin, target
        raise RefusedError(f"it reaches only {', '.join(each.url for each in self._origins)}")

    def _keep(self, key: _Key, copy: _Copy | None) -> None:
        with self._lock:
            if old := self._copies.get(key):
                self._room += old.size
            if copy is None:
                self._copies.pop(key, None)
                return
            self._copies[key] = copy
            self._copies.move_to_end(key)
            self._room -= copy.size
            while self._room < 0 and self._copies:
                self._room += self._copies.popitem(last=False)[1].size
