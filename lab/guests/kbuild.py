# SPDX-License-Identifier: GPL-2.0-or-later
"""Builds and checks our kernel modules against Debian's headers, which are never installed."""

import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lab.cache import cached
from lab.guests import backports
from lab.guests.kernel import DEFAULT_SERIES, Kernel
from lab.host import LabError, run
from lab.packages import package_fields, unpacked


@functools.cache
def _headers(target: Kernel) -> Path:
    """What /lib/modules/RELEASE/build would be."""
    package = f"linux-headers-{target.release}"
    needs = re.findall(r"linux-(?:headers|kbuild)-[^\s,]+", package_fields(package)["Depends"])
    roots = [unpacked(name) for name in (package, *needs)]

    def assemble(folder: Path) -> None:
        for root in roots:
            run("cp", "--archive", "--link", f"{root}/.", folder)
        if not (folder / "lib").exists():
            (folder / "lib").symlink_to("usr/lib")
        makefile = folder / "usr/src" / package / "Makefile"
        text = makefile.read_text()
        makefile.unlink()  # a link to the package's own
        makefile.write_text(text.replace("/usr/src/", "$(dir $(lastword $(MAKEFILE_LIST)))../"))

    return cached("kbuild", map(str, roots), assemble) / "usr/src" / package


def _sources(folders: Sequence[Path]) -> list[Path]:
    patterns = ("*.[ch]", "Kbuild")
    return sorted(path for folder in folders for each in patterns for path in folder.glob(each))


def _make(target: Kernel, sources: Sequence[Path], folder: Path, *options: str) -> str:
    """Returns the warnings."""
    for source in sources:
        shutil.copy(source, folder)
    if target.is_backport:
        command = backports.with_its_tools("make", "-C", f"/usr/src/linux-headers-{target.release}")
    else:
        command = ["make", "-C", str(_headers(target))]
    # Our modules need no BTF, and it would take pahole.
    command += ["-s", f"M={folder}", "CONFIG_DEBUG_INFO_BTF_MODULES=", *options, "modules"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise LabError(f"a module does not build for {target.release}:\n{done.stderr}")
    return done.stderr


def build_module(target: Kernel, *folders: Path) -> Path:
    """The one module that these folders make when their files are put side by side."""
    sources = _sources(folders)

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            _make(target, sources, Path(scratch), "W=1", "KCFLAGS=-Werror")
            (module,) = Path(scratch).glob("*.ko")
            run("strip", "--strip-debug", "-o", folder / module.name, module)

    names = [target.release, *(source.name for source in sources)]
    (module,) = cached("module", [*names, *sources], build).glob("*.ko")
    return module


def sparse_warnings(target: Kernel, *folders: Path) -> list[str]:
    """What sparse says of the module's own files."""
    with tempfile.TemporaryDirectory() as scratch:
        said = _make(target, _sources(folders), Path(scratch), "C=2")
        ours = [line for line in said.splitlines() if line.startswith(scratch)]
        return [line.removeprefix(f"{scratch}/") for line in ours if ": note: " not in line]


def _checkpatch() -> Path:
    """Debian has it only inside the kernel's source."""
    package = f"linux-source-{DEFAULT_SERIES}"

    def extract(folder: Path) -> None:
        run("apt-get", "download", package, cwd=folder)
        (archive,) = folder.glob("*.deb")
        run("dpkg-deb", "--extract", archive, folder / "package")
        names = ("checkpatch.pl", "spelling.txt", "const_structs.checkpatch")
        members = [f"{package}/scripts/{name}" for name in names]
        source = folder / f"package/usr/src/{package}.tar.xz"
        run("tar", "--extract", "--strip-components=2", "--file", source, *members, cwd=folder)
        shutil.rmtree(folder / "package")
        archive.unlink()

    return cached("checkpatch", [package], extract) / "checkpatch.pl"


def checkpatch_warnings(*folders: Path) -> list[str]:
    files = [str(source) for source in _sources(folders) if source.suffix]
    command = ["perl", str(_checkpatch()), "--no-tree", "--strict", "--terse", "--file", *files]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return (done.stdout + done.stderr).splitlines() if done.returncode else []
