# SPDX-License-Identifier: GPL-2.0-or-later
"""GET from one server that is not trusted.

urllib3 keeps the connections. This adds bounds on a reply's time and size, and interim replies.
"""

import http.client
import io
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import urllib3
from urllib3.util.ssl_match_hostname import CertificateError

from specvm.predict.resolver import MAX_ANSWER

_TOO_LARGE = "its reply is larger than 1 MiB"

# Headers and the framing of chunks count too.
_MAX_BYTES = 2 * MAX_ANSWER
_MAX_IDLE_CONNECTIONS = 1024


class _Bounded(io.RawIOBase):
    """A socket's timeout is for one read, and a server can drip for ever."""

    def __init__(self, connection: socket.socket, end: float) -> None:
        self._connection = connection
        self._file = connection.makefile("rb", buffering=0)
        self._end = end
        self._room = _MAX_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left := self._end - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._connection.settimeout(left)
        count = self._file.readinto(buffer) or 0
        self._room -= count
        if self._room < 0:
            raise OSError(_TOO_LARGE)
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class _Response(http.client.HTTPResponse):
    """The final reply to a request, which must be whole within the socket's timeout."""

    def __init__(self, sock: socket.socket, method: str) -> None:
        super().__init__(sock, method=method)
        end = time.monotonic() + (sock.gettimeout() or 0)
        unbounded, self.fp = self.fp, io.BufferedReader(_Bounded(sock, end))
        unbounded.close()

    def begin(self) -> None:
        super().begin()
        # http.client skips only 100. The reply after any other would pass for the next request's.
        while self.status < http.HTTPStatus.OK:
            if self.status == http.HTTPStatus.SWITCHING_PROTOCOLS:
                raise http.client.UnknownProtocol("101")
            self.headers = None  # type: ignore[assignment]
            super().begin()


class _Unquoting:
    """urllib3 rewrites a target's escapes, and so may ask another question. It gets ours quoted."""

    def putrequest(self, method: str, url: str, *args: Any, **options: Any) -> None:
        super().putrequest(method, unquote(url), *args, **options)  # type: ignore[misc]


def _reason(error: BaseException) -> OSError:
    """urllib3's own messages name its objects. What it has caught reads better."""
    while isinstance(error, urllib3.exceptions.HTTPError) and error.__context__:
        error = error.__context__
    if isinstance(error, urllib3.exceptions.TimeoutError):  # between two of its calls
        return TimeoutError("timed out")
    if isinstance(error, CertificateError):
        return OSError(str(error))
    return error if isinstance(error, OSError) else OSError("its reply is cut short or is not HTTP")


class Client:
    """For any number of threads. It uses no proxy, and follows no redirect."""

    def __init__(self, scheme: str, host: str, port: int, timeout: float) -> None:
        options: dict[str, Any] = {"maxsize": _MAX_IDLE_CONNECTIONS, "retries": False}
        if scheme == "https":
            # One for all connections: the certificates are slow to load.
            options["ssl_context"] = ssl.create_default_context()
        kind = urllib3.HTTPSConnectionPool if scheme == "https" else urllib3.HTTPConnectionPool
        self._pool = kind(host, port, **options)
        hook = {"response_class": self._start_response}
        self._pool.ConnectionCls = type("Connection", (_Unquoting, self._pool.ConnectionCls), hook)
        self._timeout = timeout
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._lock = threading.Lock()  # for _sockets
        self._is_closed = False

    def get(self, target: str, headers: Mapping[str, str]) -> tuple[int, Mapping[str, str], bytes]:
        """Returns status, headers and body. Any failure is an OSError."""
        end = time.monotonic() + self._timeout
        # The server may close an idle connection just as it is used again.
        with suppress(ConnectionResetError, BrokenPipeError, ssl.SSLEOFError):
            return self._get(target, headers, end)
        return self._get(target, headers, end)

    def close(self) -> None:
        """Also ends the requests under way."""
        with self._lock:
            self._is_closed = True
            for each in self._sockets:
                with suppress(OSError):
                    socket.socket.shutdown(each, socket.SHUT_RDWR)
        self._pool.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise OSError("the resolver is closed")

    def _start_response(self, sock: socket.socket, *_: object, method: str) -> _Response:
        with self._lock:
            self._require_open()
            self._sockets.add(sock)
        return _Response(sock, method)

    def _get(
        self, target: str, headers: Mapping[str, str], end: float
    ) -> tuple[int, Mapping[str, str], bytes]:
        self._require_open()
        try:
            response = self._pool.urlopen(
                "GET",
                quote(target),
                headers={"User-Agent": urllib3.util.SKIP_HEADER, **headers},
                timeout=urllib3.Timeout(total=max(end - time.monotonic(), 1e-3)),
                redirect=False,
                preload_content=False,
                decode_content=False,
                enforce_content_length=True,
            )
            body = b""
            # In pieces: a reply may claim a length that no memory holds.
            for piece in iter(lambda: response.read(MAX_ANSWER + 1), b""):
                body += piece
                if len(body) > MAX_ANSWER:
                    response.close()
                    raise OSError(_TOO_LARGE)
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise _reason(error) from None
        # A reply without a length looks whole when close() has cut it short.
        self._require_open()
        return response.status, response.headers, body
