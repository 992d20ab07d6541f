# SPDX-License-Identifier: GPL-2.0-or-later
"""Logging in with ssh: a key for each side, and a file that tells ssh about both."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from specvm.cloud.folder import Folder, write
from specvm.errors import Error


@dataclass(frozen=True)
class Keys:
    """What the guest gets."""

    client_public: str
    host_private: str
    host_public: str


def _key(path: Path) -> str:
    """The public half, of a new key if there is none."""
    if not path.exists():
        words = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "specvm", "-f", path.name]
        try:
            subprocess.run(words, cwd=path.parent, input=b"", capture_output=True, check=True)
        except FileNotFoundError:
            raise Error("ssh-keygen was not found. Install openssh-client.") from None
        except subprocess.CalledProcessError as error:
            raise Error(f"ssh-keygen failed: {error.stderr.decode(errors='replace')}") from None
    return path.with_suffix(".pub").read_text().strip()


def _quoted(path: Path) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def prepare(folder: Folder, port: int) -> Keys:
    """The guest's key is known ahead: once the VM has stopped, anybody can take its port."""
    client, host, known = (folder.path / name for name in ("ssh_key", "host_key", "known_hosts"))
    client_public, host_public = _key(client), _key(host)
    write(known, f"specvm {host_public}\n".encode())
    options = {
        "HostName": "127.0.0.1",
        "Port": port,
        "User": "root",
        "IdentityFile": _quoted(client),
        "IdentitiesOnly": "yes",
        "HostKeyAlias": "specvm",
        "UserKnownHostsFile": _quoted(known),
        "StrictHostKeyChecking": "yes",
    }
    lines = [f"Host {folder.name}\n", *(f"    {key} {value}\n" for key, value in options.items())]
    write(folder.ssh_config, "".join(lines).encode())
    return Keys(client_public, host.read_text(), host_public)
