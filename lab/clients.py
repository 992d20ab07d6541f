# SPDX-License-Identifier: GPL-2.0-or-later
"""Real ssh and psql on the host, each holding one connection to the Debian guest."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from lab.debian import POSTGRES_PORT, SSH_PORT
from lab.host import run
from lab.lines import Lines
from lab.vm import LabVM


@contextmanager
def ssh(vm: LabVM) -> Iterator[Lines]:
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
    options = {
        "BatchMode": "yes",
        "HostKeyAlias": "guest",
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "IdentityFile": key.name,
        "Port": vm.host_port(SSH_PORT),
        "UserKnownHostsFile": known_hosts.name,
    }
    settings = [f"-o{name}={value}" for name, value in options.items()]
    with _talk_to(["ssh", "-F", "none", *settings, "root@127.0.0.1", "sh"], vm.folder) as lines:
        yield lines


@contextmanager
def psql(vm: LabVM, database: str) -> Iterator[Lines]:
    """SQL in, rows and errors out. Away from a terminal, psql never reconnects."""
    address = ["--host=127.0.0.1", f"--port={vm.host_port(POSTGRES_PORT)}", "--username=postgres"]
    plain = ["--no-psqlrc", "--no-password", "--quiet", "--no-align", "--tuples-only"]
    with _talk_to(["psql", *address, *plain, f"--dbname={database}"], vm.folder) as lines:
        yield lines


def clean_environment() -> dict[str, str]:
    """The user's PGHOSTADDR or PGSERVICE would lead a client to another server."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PG")}


@contextmanager
def _talk_to(command: list[str], folder: Path) -> Iterator[Lines]:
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
