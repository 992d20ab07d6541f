# SPDX-License-Identifier: GPL-2.0-or-later
"""A web server on this machine's loopback that can be slow, and that notes who asks what."""

import hashlib
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from lab.host import PATIENCE


class _Handler(BaseHTTPRequestHandler):
    server: "WebServer"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def finish(self) -> None:
        with suppress(ConnectionError):
            super().finish()

    def do_GET(self) -> None:
        web = self.server
        web.asked.append(self.path)
        web.may_reply.wait(PATIENCE)
        time.sleep(web.delay)
        if raw := web.raw_replies.get(self.path):
            self.wfile.write(raw)
            self.close_connection = True
            return
        page = web.pages.get(self.path)
        tag = f'"{hashlib.sha1(page or b"").hexdigest()}"'
        status = HTTPStatus.NOT_FOUND if page is None else HTTPStatus.OK
        if page is not None and self.headers["If-None-Match"] == tag:
            status, page = HTTPStatus.NOT_MODIFIED, None
        web.statuses.append(status)
        self.send_response_only(status)
        self.send_header("ETag", tag)
        if status != HTTPStatus.NOT_MODIFIED:
            self.send_header("Content-Length", str(len(page or b"")))
        self.end_headers()
        self.wfile.write(page or b"")

    def log_message(self, format: str, *args: Any) -> None:
        pass


class WebServer(ThreadingHTTPServer):
    """Serves `pages` with ETags, after `delay` seconds; and `raw_replies` as they are."""

    request_queue_size = 256

    def __init__(
        self, pages: Mapping[str, bytes], delay: float, tls: ssl.SSLContext | None
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.pages = dict(pages)
        self.raw_replies: dict[str, bytes] = {}
        self.delay = delay
        self.asked: list[str] = []
        self.statuses: list[int] = []
        self.may_reply = threading.Event()
        self.may_reply.set()

    @contextmanager
    def stalled(self) -> Iterator[None]:
        """Requests arrive, and get their replies at the end of the block."""
        self.may_reply.clear()
        try:
            yield
        finally:
            self.may_reply.set()


@contextmanager
def web_server(
    pages: Mapping[str, bytes] | None = None, delay: float = 0, tls: ssl.SSLContext | None = None
) -> Iterator[WebServer]:
    with WebServer(pages or {}, delay, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def chain(name: str, length: int, text: str) -> dict[str, bytes]:
    """Pages /NAME/0 and on for examples/predict/chain.c. The last names no next one."""
    paths = [f"/{name}/{index}" for index in range(length)]
    return {
        path: f"{following}\n{text} {index}\n".encode()
        for index, (path, following) in enumerate(zip(paths, [*paths[1:], ""], strict=True))
    }
