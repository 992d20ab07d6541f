# SPDX-License-Identifier: GPL-2.0-or-later
"""Remote disks: qemu-nbd on a Unix socket."""

import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


def client_options(address: Path) -> dict[str, object]:
    """The source of a Disk."""
    return {"driver": "nbd", "server": {"type": "unix", "path": str(address)}}


class Server:
    """Exports a raw image."""

    def __init__(self, image: Path, address: Path, environment: Mapping[str, str]) -> None:
        self._image = image
        self._address = address
        self._environment = environment
        self.start()

    def start(self) -> None:
        command = ["qemu-nbd", "--persistent", "--shared=4", "--discard=unmap", "--format=raw"]
        # Through the page cache, it would fail every flush after the first that failed.
        command += ["--cache=none", str(self._image)]
        # Socket activation, so that clients need not wait for the server to be ready.
        activate = 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null'
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._address))
            listener.listen()
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "sh", "-c", activate, "sh", *command],
                stdin=listener.fileno(),
                stderr=subprocess.DEVNULL,
                env={**os.environ, **self._environment},
            )

    def kill(self) -> None:
        """It syncs nothing."""
        self.process.kill()
        self.process.wait()
        self._address.unlink(missing_ok=True)


@contextmanager
def serve(image: Path, address: Path, environment: Mapping[str, str]) -> Iterator[Server]:
    server = Server(image, address, environment)
    try:
        yield server
    finally:
        server.kill()
