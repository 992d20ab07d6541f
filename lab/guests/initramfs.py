# SPDX-License-Identifier: GPL-2.0-or-later
"""The small guest: busybox, the agent, and the modules that a machine needs."""

import functools
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from lab.cache import cached
from lab.guests import kernel as kernel_module
from lab.guests.kernel import DEFAULT_SERIES, kernel
from lab.host import REPOSITORY, run
from lab.packages import unpacked

_GUEST = REPOSITORY / "lab/programs/agent"
_CFLAGS = ("-O2", "-static", "-pthread", "-s", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror")

_Entry = tuple[str, int, bytes]


@functools.cache
def static_program(name: str, *folders: Path, headers_of: tuple[str, ...] = ()) -> Path:
    """The C files of these folders, linked statically so that they run in any guest.

    `headers_of` names packages of pkg-config.
    """
    files = [file for each in folders for file in sorted(each.glob("*.[ch]"))]

    def build(folder: Path) -> None:
        sources = (file for file in files if file.suffix == ".c")
        includes = [f"-I{each}" for each in folders]
        if headers_of:
            includes += run("pkg-config", "--cflags", *headers_of).split()
        run("gcc", *_CFLAGS, *includes, "-o", folder / name, *sources)

    return cached(name, [*_CFLAGS, *files], build) / name


def agent_binary() -> Path:
    return static_program("agent", _GUEST)


def initramfs(
    modules: Sequence[str] = (),
    files: Mapping[str, Path] | None = None,
    series: str = DEFAULT_SERIES,
) -> Path:
    """An archive that loads `modules` in order and starts the agent.

    `files` maps further paths in the guest to files on the host. The archive is not
    compressed, because an emulated guest would spend longer on that than on the rest.
    """
    busybox = next(unpacked("busybox-static").glob("**/bin/busybox"))
    content = {"init": _GUEST / "init", "bin/agent": agent_binary(), "bin/busybox": busybox}
    content |= {name.lstrip("/"): path for name, path in (files or {}).items()}

    def entries() -> Iterator[_Entry]:
        for name in ("dev", "proc", "sys", "tmp", "mnt"):
            yield name, stat.S_IFDIR | 0o755, b""
        for applet in run(busybox, "--list").split():
            if f"bin/{applet}" not in content:
                yield f"bin/{applet}", stat.S_IFLNK | 0o777, b"busybox"
        for name, path in content.items():
            yield name, stat.S_IFREG | 0o755, path.read_bytes()
        for index, (name, module) in enumerate(kernel(series).load_order(modules).items()):
            yield f"modules/{index:02}-{name}.ko", stat.S_IFREG | 0o644, module

    def write(folder: Path) -> None:
        (folder / "initramfs").write_bytes(b"".join(_cpio(_with_folders(entries()))))

    recipe = [Path(__file__), Path(kernel_module.__file__)]
    names = [kernel(series).release, " ".join(modules), *content]
    return cached("initramfs", [*recipe, *names, *content.values()], write) / "initramfs"


def _with_folders(entries: Iterator[_Entry]) -> Iterator[_Entry]:
    made = {"."}
    for entry in entries:
        for parent in map(str, reversed(PurePosixPath(entry[0]).parents)):
            if parent not in made:
                made.add(parent)
                yield parent, stat.S_IFDIR | 0o755, b""
        yield entry


def _cpio(entries: Iterator[_Entry]) -> Iterator[bytes]:
    """The "newc" format, as in Linux's Documentation/driver-api/early-userspace/."""
    for inode, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], start=1):
        path = name.encode() + b"\0"
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(path), 0)
        header = b"070701" + b"".join(b"%08x" % field for field in fields) + path
        for part in (header, data):
            yield part + bytes(-len(part) % 4)
