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


@contextmanager
def serve(image: Path, address: Path, environment: Mapping[str, str]) -> Iterator[None]:
    """Export a raw image. The server is killed at the end, so that it syncs nothing."""
    command = ["qemu-nbd", "--persistent", "--shared=4", "--discard=unmap", "--format=raw"]
    # Through the page cache, it would fail every flush after the first that failed.
    command.append("--cache=none")
    # Socket activation, so that clients need not wait for the server to be ready.
    activate = 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null'
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        server = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", "sh", "-c", activate, "sh", *command, image],
            stdin=listener.fileno(),
            stderr=subprocess.DEVNULL,
            env={**os.environ, **environment},
        )
    try:
        yield
    finally:
        server.kill()
        server.wait()
        address.unlink()
