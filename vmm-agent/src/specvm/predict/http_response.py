# SPDX-License-Identifier: GPL-2.0-or-later
"""What http.client lacks for a server that is not trusted: bounds, and interim replies."""

import http.client
import io
import socket
import time
from typing import Any

from specvm.predict.resolver import MAX_ANSWER

TOO_LARGE = "its reply is larger than 1 MiB"

# Headers and the framing of chunks count too.
_MAX_BYTES = 2 * MAX_ANSWER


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
            raise OSError(TOO_LARGE)
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class Response(http.client.HTTPResponse):
    """The final reply to a request, which must be whole by the monotonic time `end`."""

    def __init__(self, sock: socket.socket, *, method: str, end: float) -> None:
        super().__init__(sock, method=method)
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
