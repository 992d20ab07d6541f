# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's own dropbear as the small guest's ssh server, and a key that it lets in."""

import functools
import re
from pathlib import Path

from lab.cache import cached
from lab.guests.agent import listener
from lab.host import run
from lab.packages import unpacked

START_DROPBEAR = listener(22, "dropbear -F -r /etc/host-key")


@functools.cache
def client_key() -> Path:
    """The private key. The public one is beside it."""

    def generate(folder: Path) -> None:
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", folder / "key")

    return cached("ssh-key", [], generate) / "key"


def client_options() -> list[str]:
    """For ssh's -o: only the lab's key, and nothing is written to the user's files."""
    return [
        f'IdentityFile="{client_key()}"',
        "IdentitiesOnly=yes",
        "IdentityAgent=none",
        "BatchMode=yes",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
        "KexAlgorithms=curve25519-sha256",  # quick under emulation
    ]


@functools.cache
def dropbear_files(*homes: str) -> dict[str, Path]:
    """By their paths in the guest. The users with these homes can log in."""
    package = unpacked("dropbear-bin")
    folders = (
        unpacked(name) / "usr/lib/x86_64-linux-gnu" for name in ("libtomcrypt1", "libtommath1")
    )
    with_libraries = ("env", f"LD_LIBRARY_PATH={':'.join(map(str, folders))}")

    def generate(folder: Path) -> None:
        run(*with_libraries, package / "usr/bin/dropbearkey", "-t", "ed25519", "-f", folder / "key")

    server = package / "usr/sbin/dropbear"
    files = {"/bin/dropbear": server, "/etc/host-key": cached("host-key", [], generate) / "key"}
    for library in re.findall(r"(/\S+) \(0x", run(*with_libraries, "ldd", server)):
        files[re.sub(r".*/lib/", "/lib/", library)] = Path(library)
    public = client_key().with_suffix(".pub")
    return files | {f"{home}/.ssh/authorized_keys": public for home in homes}
