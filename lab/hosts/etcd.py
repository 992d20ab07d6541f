# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's etcd, unpacked and never installed: its package would start a service."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from lab.host import LabError, wait_for
from lab.network.lan import Host
from lab.packages import unpacked

_READY = "ready to serve client requests"


class Member:
    """One server of a cluster. Its data lasts through `kill` and `start`."""

    def __init__(self, endpoint: str, command: Sequence[str], log: Path) -> None:
        self.endpoint = endpoint
        self._command = command
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        # ETCD_* would add settings, and a proxy would come between the members.
        environment = {"PATH": os.environ["PATH"]}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )

    def wait_ready(self) -> None:
        def is_ready() -> bool:
            log = self._log.read_text()
            if not self._process or self._process.poll() is not None:
                raise LabError(f"etcd exited:\n{log}")
            return _READY in log

        wait_for(is_ready, "etcd")

    def freeze(self) -> None:
        """Connections are still accepted, but get no answer."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self) -> None:
        assert self._process
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


def arbiter_name(members: Sequence[Member], scheme: str = "etcd") -> str:
    return f"{scheme}://{','.join(member.endpoint for member in members)}"


@contextmanager
def etcd(
    folder: Path,
    *,
    size: int = 1,
    host: Host | None = None,
    tls_options: Sequence[str] = (),
    options: Sequence[str] = (),
) -> Iterator[list[Member]]:
    """A cluster on that host, or on loopback. `tls_options` are etcd's own, for clients."""
    address = host.address if host else "127.0.0.1"
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        ports = [stack.enter_context(_reserved_port(address, host)) for _ in range(2 * size)]
        peers = {f"m{index}": f"http://{address}:{ports.pop()}" for index in range(size)}
        members = []
        for name, peer_url in peers.items():
            endpoint = f"{address}:{ports.pop()}"
            client_url = f"{'https' if tls_options else 'http'}://{endpoint}"
            command = [
                *("setpriv", "--pdeathsig", "KILL", *(host.launcher if host else ())),
                str(unpacked("etcd-server") / "usr/bin/etcd"),
                f"--name={name}",
                f"--data-dir={folder / name}",
                f"--listen-client-urls={client_url}",
                f"--advertise-client-urls={client_url}",
                f"--listen-peer-urls={peer_url}",
                f"--initial-advertise-peer-urls={peer_url}",
                f"--initial-cluster={','.join(f'{each}={url}' for each, url in peers.items())}",
                *tls_options,
                *options,
            ]
            members.append(Member(endpoint, command, folder / f"{name}.log"))
        for member in members:
            stack.callback(member.kill)
            member.start()
        for member in members:
            member.wait_ready()
        yield members


@contextmanager
def _reserved_port(address: str, host: Host | None) -> Iterator[int]:
    """etcd can listen there, since it too sets SO_REUSEADDR. Nobody else is given the port."""
    with closing(host.socket() if host else socket.socket()) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        yield holder.getsockname()[1]
