# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian packages from the host's own mirror, unpacked into the cache and never installed."""

import functools
from pathlib import Path

from lab.cache import cached
from lab.host import LabError, run


def mirror() -> str:
    """The host's own Debian mirror; empty on another distribution."""
    mirrors = run(
        "apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"
    ).split()
    return mirrors[0] if mirrors else ""


@functools.cache
def package_fields(name: str) -> dict[str, str]:
    """The control fields of the version that apt would install; empty if there is none."""

    def ask_apt(folder: Path) -> None:
        known = run("apt-cache", "search", "--names-only", f"^{name.replace('+', '[+]')}$")
        record = run("apt-cache", "show", "--no-all-versions", name) if known else ""
        (folder / "record").write_text(record)

    # apt takes seconds to answer, and answers the same until its lists change.
    lists = sorted(Path("/var/lib/apt/lists").glob("*Release"))
    record = (cached("apt", [name, *lists], ask_apt) / "record").read_text()
    lines = record.split("\n\n")[0].splitlines()
    return dict(line.split(": ", 1) for line in lines if ": " in line and line[0] != " ")


def unpacked(name: str) -> Path:
    """A folder with the package's files."""
    version = package_fields(name).get("Version")
    if not version:
        raise LabError(f"apt knows no package {name}. Run 'apt-get update'.")

    def download(folder: Path) -> None:
        run("apt-get", "download", f"{name}={version}", cwd=folder)
        (archive,) = folder.glob("*.deb")
        run("dpkg-deb", "--extract", archive, folder)
        archive.unlink()

    return cached(name, [version], download)
