# SPDX-License-Identifier: GPL-2.0-or-later
"""What a guest downloads from: a web server and dnsmasq, on a host of the lab's network.

mirror.test  an alias of cdn.test, which has two IPv4 addresses
six.test     one IPv6 address
apt.test     no address, but an SRV record that leads to cdn.test
other.test   another IPv4 address
"""

import re
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from lab.host import wait_for
from lab.network.lan import Host, tool

CDN_ADDRESSES = ("10.0.2.110", "10.0.2.111")
OTHER_ADDRESS = "10.0.2.112"
ADDRESS_6 = "fd00::110"


class Mirror:
    """Serves `folder` on port 80 of all its addresses, and notes what it is asked."""

    def __init__(self, host: Host, folder: Path) -> None:
        self.host = host
        self.folder = folder / "www"
        self.folder.mkdir()
        self.requests: list[str] = []
        self.log = folder / "dnsmasq.log"
        self._forgotten = 0

    def lookups(self) -> list[str]:
        return re.findall(r"query\[\w+\] (\S+)", self.log.read_text()[self._forgotten :])

    def forget(self) -> None:
        self.requests.clear()
        self._forgotten = len(self.log.read_text())


@contextmanager
def mirror(host: Host, folder: Path) -> Iterator[Mirror]:
    """The guest's name server is `host.address`."""
    host.ip(
        *(f"address add {each}/24 dev lan" for each in (*CDN_ADDRESSES, OTHER_ADDRESS)),
        f"address add {ADDRESS_6}/64 dev lan nodad",
    )
    served = Mirror(host, folder)
    with _web_server(served), _name_server(served):
        yield served


@contextmanager
def _web_server(served: Mirror) -> Iterator[None]:
    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments, directory=str(served.folder))

        def send_head(self) -> Any:
            served.requests.append(self.path)
            return super().send_head()

        def log_message(self, *_: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: Any) -> None:
            """A rollback resets connections."""

    with Server(("", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = served.host.socket(socket.AF_INET6)
        server.socket.bind(("::", 80))
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def _name_server(served: Mirror) -> Iterator[None]:
    options = [
        *("--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"),
        "--log-queries",
        *(f"--host-record=cdn.test,{each}" for each in CDN_ADDRESSES),
        "--cname=mirror.test,cdn.test",
        "--srv-host=_http._tcp.apt.test,cdn.test,80",
        f"--host-record=six.test,{ADDRESS_6}",
        f"--host-record=other.test,{OTHER_ADDRESS}",
    ]
    command = [*served.host.launcher, "setpriv", "--pdeathsig", "KILL", tool("dnsmasq"), *options]
    with ExitStack() as stack:
        log = stack.enter_context(served.log.open("w"))
        process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(process.kill)
        wait_for(lambda: "started" in served.log.read_text(), "dnsmasq")
        yield
