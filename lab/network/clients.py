# SPDX-License-Identifier: GPL-2.0-or-later
"""Real ssh, psql and pgbench, connected to a guest with Debian's servers.

They run on this host and use a Nic's forwarded ports, or `on` a host of the lab's
network and reach a LanNic.
"""

import functools
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from lab.guests.debian import POSTGRES_PORT, SSH_PORT
from lab.host import run
from lab.machines.devices import GUEST_ADDRESS
from lab.machines.vm import LabVM
from lab.network.lan import Host
from lab.network.lines import Lines
from lab.packages import package_fields, unpacked


@contextmanager
def ssh(vm: LabVM, on: Host | None = None) -> Iterator[Lines]:
    """A root shell: commands in, their output and errors out."""
    key, known_hosts = vm.folder / "ssh-key", vm.folder / "known-hosts"
    if not key.exists():
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", key)
    public_key = key.with_suffix(".pub").read_text().strip()
    host_key = vm.agent.run(
        f"mkdir -p /root/.ssh; echo '{public_key}' >/root/.ssh/authorized_keys;"
        "cat /etc/ssh/ssh_host_ed25519_key.pub"
    )
    known_hosts.write_text(f"guest {host_key}\n")
    launcher, address, port = _route(vm, SSH_PORT, on)
    options = {
        "BatchMode": "yes",
        "HostKeyAlias": "guest",
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "IdentityFile": key.name,
        "Port": port,
        "UserKnownHostsFile": known_hosts.name,
    }
    settings = [f"-o{name}={value}" for name, value in options.items()]
    command = [*launcher, "ssh", "-F", "none", *settings, f"root@{address}", "sh"]
    with _talk_to(command, vm.folder) as lines:
        yield lines


@contextmanager
def psql(vm: LabVM | None, database: str, on: Host | None = None) -> Iterator[Lines]:
    """SQL in, rows and errors out. Away from a terminal, psql never reconnects."""
    plain = ["--no-psqlrc", "--no-password", "--quiet", "--no-align", "--tuples-only"]
    with _talk_to([*_to_postgres("psql", vm, on), *plain, f"--dbname={database}"]) as lines:
        yield lines


def pgbench_command(vm: LabVM, *options: str, on: Host | None = None) -> list[str]:
    """To be run with `clean_environment`."""
    program = _to_postgres(str(pgbench_binary()), vm, on)
    return [*program, "--protocol=prepared", "--no-vacuum", *options, "postgres"]


def clean_environment() -> dict[str, str]:
    """The user's PGHOSTADDR or PGSERVICE would lead a client to another server."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")}


def _route(vm: LabVM | None, port: int, on: Host | None) -> tuple[list[str], str, int]:
    if on:
        return on.launcher, GUEST_ADDRESS, port
    assert vm, "only a client on the lab's network needs no VM"
    return [], "127.0.0.1", vm.host_port(port)


def _to_postgres(program: str, vm: LabVM | None, on: Host | None) -> list[str]:
    launcher, address, port = _route(vm, POSTGRES_PORT, on)
    return [*launcher, program, f"--host={address}", f"--port={port}", "--username=postgres"]


@functools.cache
def pgbench_binary() -> Path:
    """Debian ships it with the server, which is only unpacked so that none starts on the host."""
    server = package_fields("postgresql")["Depends"].split(",")[0].split()[0]
    return next(unpacked(server).glob("usr/lib/postgresql/*/bin/pgbench"))


@contextmanager
def _talk_to(command: list[str], folder: Path | None = None) -> Iterator[Lines]:
    ours, theirs = socket.socketpair()
    with ExitStack() as stack:
        lines = stack.enter_context(closing(Lines(ours)))
        with theirs:
            end = theirs.fileno()
            process = subprocess.Popen(
                command, stdin=end, stdout=end, stderr=end, cwd=folder, env=clean_environment()
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield lines
