# SPDX-License-Identifier: GPL-2.0-or-later
"""A web server that the operator has named, and the only way in which resolvers reach one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import SplitResult, unquote, urlsplit

from specvm.predict.resolver import RefusedError, ResolveError

DEFAULT_TIMEOUT = 10

_PORTS = {"http": 80, "https": 443}
_LONGEST_URL = 8000


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]  # in any case, and repeated ones joined by commas
    body: bytes


def read_url(question: bytes) -> str:
    """The URL or path in a question, without its fragment."""
    text = question.strip().partition(b"#")[0]
    if not re.fullmatch(rb"[!-~]+", text) or len(text) > _LONGEST_URL:
        raise RefusedError(f"a URL has 1 to {_LONGEST_URL} ASCII characters. Percent-encode others")
    # Servers differ in what they decode, and in what they take for a separator.
    if ".." in re.split(r"[/\\;]", unquote(unquote(text.decode().partition("?")[0]))):
        raise RefusedError("a path may not have '..' in it")
    return text.decode()


def _server(url: SplitResult) -> tuple[str, str, int] | None:
    with suppress(ValueError):
        if url.scheme in _PORTS and url.hostname and "@" not in url.netloc:
            return url.scheme, url.hostname, _PORTS[url.scheme] if url.port is None else url.port
    return None


class Origin:
    """The URLs at and below one. It keeps its connections, and uses no proxy."""

    def __init__(self, url: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        from specvm.predict.http_client import Client  # urllib3 is slow to load

        parts = urlsplit(url.strip())
        server = _server(parts)
        if not server or parts.query or not re.fullmatch(r"[!-~]*", parts.path):
            raise ValueError(f"{url!r} is no origin. Write it like http://HOST[:PORT][/PATH]")
        if not 0 < timeout <= 600:
            raise ValueError(f"a timeout must be above 0 and at most 10 minutes, not {timeout:g} s")
        self._server = server
        self._client = Client(*server, timeout)
        self.path = parts.path.rstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc}{self.path}"
        self.identity = (*server, self.path)

    def target(self, url: str) -> str | None:
        """What to request for a result of `read_url`, if that is here. A path is below ours."""
        if url.startswith("/"):
            return self.path + url
        with suppress(ValueError):
            parts = urlsplit(url)
            if _server(parts) == self._server and f"{parts.path}/".startswith(f"{self.path}/"):
                return (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return None

    def get(self, target: str, headers: Mapping[str, str]) -> Reply:
        """Any status is a reply: a redirect could lead anywhere, and is not followed."""
        try:
            return Reply(*self._client.get(target, headers))
        except OSError as error:
            raise ResolveError(f"{self.url}: {error.strerror or error}") from error

    def body(self, reply: Reply) -> bytes:
        if reply.status != HTTPStatus.OK:
            phrase = next((each.phrase for each in HTTPStatus if each == reply.status), "")
            raise ResolveError(f"{self.url}: {reply.status} {phrase}".strip())
        return reply.body

    def close(self) -> None:
        """Also ends the requests under way."""
        self._client.close()
