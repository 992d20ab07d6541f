# SPDX-License-Identifier: GPL-2.0-or-later
"""A web server that the operator has named, and the only way in which resolvers reach one."""

import functools
import http.client
import re
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from specvm.predict.http_response import TOO_LARGE, Response
from specvm.predict.resolver import MAX_ANSWER, RefusedError, ResolveError

DEFAULT_TIMEOUT = 10

_PORTS = {"http": 80, "https": 443}
_LONGEST_URL = 8000


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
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
        parts = urlsplit(url.strip())
        server = _server(parts)
        if not server or parts.query or not re.fullmatch(r"[!-~]*", parts.path):
            raise ValueError(f"{url!r} is no origin. Write it like http://HOST[:PORT][/PATH]")
        if not 0 < timeout <= 600:
            raise ValueError(f"a timeout must be above 0 and at most 10 minutes, not {timeout:g} s")
        self._server = server
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._timeout = timeout
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._busy: set[socket.socket] = set()
        self._is_closed = False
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
        end = time.monotonic() + self._timeout
        try:
            if kept := self._take_idle():
                with suppress(ConnectionError, ssl.SSLEOFError):  # the server has just closed it
                    return self._get(kept, target, headers, end)
            return self._get(self._connect(), target, headers, end)
        except OSError as error:
            raise ResolveError(f"{self.url}: {error.strerror or error}") from error
        except (http.client.HTTPException, ValueError) as error:
            raise ResolveError(f"{self.url}: its reply is cut short or is not HTTP") from error

    def body(self, reply: Reply) -> bytes:
        if reply.status != http.HTTPStatus.OK:
            phrase = http.client.responses.get(reply.status, "")
            raise ResolveError(f"{self.url}: {reply.status} {phrase}".strip())
        return reply.body

    def close(self) -> None:
        """Also ends the requests under way."""
        self._is_closed = True
        for busy in list(self._busy):
            with suppress(OSError):
                socket.socket.shutdown(busy, socket.SHUT_RDWR)
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> http.client.HTTPConnection | None:
        """One that has anything to read has been closed, or is out of step."""
        with suppress(IndexError):
            while connection := self._idle.pop():
                readable = select.poll()
                readable.register(connection.sock, select.POLLIN)
                if not readable.poll(0):
                    return connection
                connection.close()
        return None

    def _connect(self) -> http.client.HTTPConnection:
        _, host, port = self._server
        self._require_open()
        if self._tls:
            return http.client.HTTPSConnection(host, port, timeout=self._timeout, context=self._tls)
        return http.client.HTTPConnection(host, port, timeout=self._timeout)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ResolveError(f"{self.url}: the resolver is closed")

    def _get(
        self,
        connection: http.client.HTTPConnection,
        target: str,
        headers: Mapping[str, str],
        end: float,
    ) -> Reply:
        with ExitStack() as on_failure, ExitStack() as always:
            on_failure.callback(connection.close)
            connection.request("GET", target, headers=dict(headers))
            self._busy.add(connection.sock)
            always.callback(self._busy.discard, connection.sock)
            self._require_open()
            connection.response_class = functools.partial(Response, end=end)  # type: ignore[assignment]
            with connection.getresponse() as response:
                body = response.read(MAX_ANSWER + 1)
                if len(body) > MAX_ANSWER:
                    raise OSError(TOO_LARGE)
                if response.length:
                    raise http.client.IncompleteRead(body, response.length)
            self._require_open()
            on_failure.pop_all()
        if connection.sock:
            connection.sock.settimeout(self._timeout)
            self._idle.append(connection)
        return Reply(response.status, response.headers, body)
