# SPDX-License-Identifier: GPL-2.0-or-later
"""Real SPICE and VNC clients, and all that they have been told. viewer/ has the program."""

import functools
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lab.cache import cached
from lab.host import PATIENCE, LabError, run, wait_for
from lab.machines.vm import LabVM

_CFLAGS = ("-O2", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")


@functools.cache
def viewer_binary() -> Path:
    sources = Path(__file__).parent / "viewer"

    def build(folder: Path) -> None:
        libraries = run("pkg-config", "--cflags", "--libs", "spice-client-glib-2.0", "libvncclient")
        files = sorted(sources.glob("*.c"))
        run("gcc", *_CFLAGS, "-o", folder / "viewer", *files, *libraries.split())

    return cached("viewer", [*_CFLAGS, *sorted(sources.glob("*.[ch]"))], build) / "viewer"


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    rgb: bytes = field(repr=False)

    @classmethod
    def read(cls, ppm: Path) -> "Picture":
        _, size, _, rgb = ppm.read_bytes().split(b"\n", 3)
        width, height = map(int, size.split())
        return cls(width, height, rgb)

    def painted(self, shade: int, left: int, top: int, right: int, bottom: int) -> "Picture":
        """After the guest's verb "paint"."""
        rgb = bytearray(self.rgb)
        for y in range(top, bottom):
            row = 3 * y * self.width + 2
            rgb[row + 3 * left : row + 3 * right : 3] = bytes([shade]) * (right - left)
        return Picture(self.width, self.height, bytes(rgb))


def picture(width: int, height: int, shade: int) -> Picture:
    """What the guest's verb "mode" shows."""
    rgb = bytearray([shade]) * (3 * width * height)
    rgb[0::3] = bytes(x & 255 for x in range(width)) * height
    rgb[1::3] = b"".join(bytes([y & 255]) * width for y in range(height))
    return Picture(width, height, bytes(rgb))


def screendump(vm: LabVM, **options: object) -> Picture:
    vm.qmp("screendump", {"filename": str(vm.folder / "screen.ppm"), **options})
    return Picture.read(vm.folder / "screen.ppm")


class Viewer:
    """Its news are lines such as "size 640 480", "shade 7", "cursor 9" and "sound 3"."""

    def __init__(self, process: "subprocess.Popen[str]", folder: Path) -> None:
        self._process = process
        self._dump = folder / "screen.ppm"
        self._news: list[str] = []
        self._ended = False
        self._changed = threading.Condition()
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            with self._changed:
                self._news.append(line.rstrip("\n"))
                self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _wait(self, condition: Callable[[], bool], what: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._ended, PATIENCE)
            if not condition():
                fate = "was disconnected" if self._ended else "waited in vain"
                raise LabError(f"the viewer {fate} for '{what}', after {self._news[-20:]}")

    @property
    def connected(self) -> bool:
        return not self._ended

    def news(self, kind: str = "") -> list[str]:
        """All that began with `kind`, since `forget`."""
        with self._changed:
            return [line for line in self._news if line.startswith(kind)]

    def forget(self) -> None:
        with self._changed:
            self._news.clear()

    def wait(self, line: str) -> None:
        self._wait(lambda: line in self._news, line)

    def send(self, *words: object) -> None:
        """One of: down CODE, up CODE; for SPICE also copy TEXT, resize WIDTH HEIGHT."""
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), f"{' '.join(map(str, words))}\n".encode())

    def press(self, code: int) -> None:
        self.send("down", code)
        self.send("up", code)

    def picture(self) -> Picture:
        self._dump.unlink(missing_ok=True)  # to replace a file would cost a sync
        self.send("dump", self._dump)
        self.wait("dumped")
        with self._changed:
            self._news.remove("dumped")
        return Picture.read(self._dump)

    def wait_picture(self, expected: Picture) -> None:
        try:
            wait_for(lambda: self.picture() == expected, f"the viewer to show {expected}")
        except TimeoutError as error:
            error.add_note(f"{self._process.args!r} shows {self.picture()}: {self._news[-20:]}")
            raise


@contextmanager
def view_socket(protocol: str, path: Path) -> Iterator[Viewer]:
    """Enters the block once the viewer has a screen and can type."""
    with (
        tempfile.TemporaryDirectory(prefix="specvm-viewer-") as folder,
        subprocess.Popen(
            [viewer_binary(), protocol, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        viewer = Viewer(process, Path(folder))
        try:
            if protocol == "spice":
                viewer.wait("keyboard")
            wait_for(lambda: viewer.news("shade") or not viewer.connected, "the first frame")
            yield viewer
        finally:
            process.kill()
            viewer.reader.join()


@contextmanager
def view(vm: LabVM, protocol: str) -> Iterator[Viewer]:
    """A viewer of a VM with a Desktop. SPICE takes one at a time."""
    with view_socket(protocol, vm.folder / f"{protocol}.sock") as viewer:
        yield viewer
