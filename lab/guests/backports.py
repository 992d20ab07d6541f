# SPDX-License-Identifier: GPL-2.0-or-later
"""The newest kernel in Debian's backports, and the compiler that its modules need.

A backports version vanishes when the next one comes, so each run asks the mirror anew.
"""

import functools
import getpass
import tempfile
from pathlib import Path

from lab.cache import cached
from lab.host import run
from lab.packages import mirror

_SUITE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_KERNEL = ("linux-image-amd64", "linux-headers-amd64")
_TOOLS = ("bash", "binutils", "coreutils", "dash", "findutils", "grep", "make", "mawk", "sed")


def _apt(state: Path) -> list[str]:
    """An apt-get that knows only that suite and its backports, and has nothing installed."""
    for folder in ("lists/partial", "archives/partial", "empty"):
        (state / folder).mkdir(parents=True)
    source = f"deb [signed-by={_KEYRING}] {mirror()} {_SUITE}"
    (state / "sources.list").write_text(f"{source} main\n{source}-backports main\n")
    settings = {
        "Dir::State": state,
        "Dir::State::status": "/dev/null",
        "Dir::Cache": state,
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "empty",
        "Acquire::Languages": "none",
        "APT::Install-Recommends": "false",
        "APT::Sandbox::User": getpass.getuser(),
    }
    return ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]


@functools.cache
def root() -> Path:
    """A folder with the files of those packages, and of all that they depend on."""
    with tempfile.TemporaryDirectory() as state:
        apt = _apt(Path(state))
        run(*apt, "update", "--error-on=any")
        install = [*apt, "install", f"--target-release={_SUITE}-backports", *_KERNEL, *_TOOLS]

        def unpack(folder: Path) -> None:
            run(*install, "--download-only")
            for archive in Path(state).glob("archives/*.deb"):
                run("dpkg-deb", "--extract", archive, folder)
            (folder / "usr/bin/awk").symlink_to("mawk")  # as its package would

        files = sorted(line.split()[1] for line in run(*install, "--print-uris").splitlines())
        return cached("backports", files, unpack)


def with_its_tools(*command: str) -> list[str]:
    """A command that runs `command` with the /usr of `root` in place of the host's."""
    script = 'mount --bind "$0" /usr && exec "$@"'
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    return [*own_mounts, "sh", "-c", script, str(root() / "usr"), *command]
