# SPDX-License-Identifier: GPL-2.0-or-later
"""Storage that forgets unsynced writes when its power is cut.

Killing QEMU is no power cut, because the host's page cache survives it. This
FUSE file system keeps its files in memory and knows which sectors, sizes and
names were synced. It can also be slow, stall and fail.

    with powercut.mount(folder) as storage:
        ...  # run a VM on files under storage.path
        storage.power_off()
        ...  # kill the VM
        storage.power_on(seed=7)

A pattern is a glob for a file's name, without its folder.
"""

import contextlib
import functools
import os
import random
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lab.cache import cached
from lab.host import LabError, run, wait_for
from lab.machines.devices import Wiring

_SOURCE = Path(__file__).parent
_CFLAGS = ("-O2", "-g", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")
_ALWAYS = 2**63
# Low chances leave holes everywhere. High ones leave long intact runs, which
# is when a single lost sector is hardest to notice.
_KEEP_CHANCES = (0.0, 0.2, 0.5, 0.9, 0.99, 1.0)


@functools.cache
def built() -> Path:
    def build(folder: Path) -> None:
        overlap = _SOURCE / "overlap.c"
        server = sorted(set(_SOURCE.glob("*.c")) - {overlap})
        libraries = run("pkg-config", "--cflags", "--libs", "fuse3", "glib-2.0", "libxxhash")
        run("gcc", *_CFLAGS, "-o", folder / "powercut", *server, *libraries.split())
        run("gcc", *_CFLAGS, "-shared", "-fPIC", "-o", folder / "overlap.so", overlap)

    return cached("powercut", [*_CFLAGS, *sorted(_SOURCE.glob("*.[ch]"))], build)


@dataclass(frozen=True)
class Counters:
    """What has happened to some files since the mount."""

    writes: int
    written_bytes: int
    syncs: int
    errors: int
    stalled: int
    """Syncs that wait in stalled_syncs() right now."""


class Storage:
    """A mounted file system. Any thread may call it."""

    def __init__(self, path: Path, server: subprocess.Popen[str]) -> None:
        self.path = path
        self._server = server
        self._lock = threading.Lock()
        self._answer()

    @property
    def environment(self) -> dict[str, str]:
        """Lets a program's writes overlap its syncs here; see overlap.h."""
        # LD_PRELOAD cannot hold a path with a space, but the search path can.
        search = filter(None, [str(built()), os.environ.get("LD_LIBRARY_PATH")])
        return {
            "LD_LIBRARY_PATH": ":".join(search),
            "LD_PRELOAD": "overlap.so",
            "ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
        }

    def plug(self, wiring: Wiring) -> None:
        """Among a machine's devices, the storage gives QEMU that environment."""
        wiring.environment |= self.environment

    @property
    def powered(self) -> bool:
        return bool(self._ask("powered")[0])

    def power_off(self) -> None:
        """Fail every read, write and sync from now on, those in flight too."""
        self._ask("off")

    def power_off_at(self, step: int) -> None:
        """Power off in place of the `step`th write, sync or change of names from now.

        0 calls that off.
        """
        self._ask("off-at", step)

    def power_on(self, seed: int, keep: float | None = None) -> None:
        """Come back with what was synced, and some of the rest.

        Each unsynced change survives with the chance `keep`, whatever became of
        those before it, and some writes are torn between sectors. The seed
        decides, and picks the chance if none is given. Files that were open stay
        dead.
        """
        if keep is None:
            keep = random.Random(seed).choice(_KEEP_CHANCES)
        self._ask("on", seed, round(keep * 1e6))

    def settle(self) -> None:
        """Make everything stable, as after a long rest. Nothing may be writing."""
        self._ask("settle")

    def evict(self) -> None:
        """Empty the cache, so that what a failed sync dropped is gone for readers too."""
        self._ask("evict")

    def set_sync_latency(self, seconds: float) -> None:
        """Make every sync take this long. Syncs do not wait for each other."""
        self._ask("sync-ns", round(seconds * 1e9))

    def set_write_rate(self, bytes_per_second: int) -> None:
        """Limit all writes together; 0 lifts the limit."""
        self._ask("write-rate", bytes_per_second)

    def set_free_space(self, size: int) -> None:
        """What statfs() reports. Writes succeed all the same."""
        self._ask("free-space", size)

    @contextlib.contextmanager
    def stalled_syncs(self, pattern: str = "*") -> Iterator[None]:
        """Within the block, only a cut ends a sync of these files; not even SIGKILL does."""
        self._ask("stall", pattern=pattern)
        try:
            yield
        finally:
            self._ask("stall")

    def wait_stalled(self) -> None:
        wait_for(lambda: self.counters().stalled, "a sync to stall")

    def fail_writes(self, error: int, pattern: str = "*", times: int = _ALWAYS) -> None:
        """Fail writing, allocating and creating with an errno, until mend()."""
        self._ask("fail-writes", error, times, pattern)

    def fail_syncs(self, error: int, pattern: str = "*", times: int = _ALWAYS) -> None:
        """Fail syncs with an errno, until mend().

        As on Linux, the dirty data then counts as clean: it can still be read, the
        next sync succeeds, and it never becomes stable unless it is written again.
        """
        self._ask("fail-syncs", error, times, pattern)

    def mend(self) -> None:
        self._ask("fail-writes")
        self._ask("fail-syncs")

    def counters(self, pattern: str = "*") -> Counters:
        return Counters(*self._ask("count", pattern=pattern))

    def _ask(
        self, verb: str, first: int = 0, second: int = 0, pattern: str | None = None
    ) -> list[int]:
        words = [verb, first, second] + ([] if pattern is None else [pattern])
        with self._lock:
            print(*words, sep="\t", file=self._server.stdin, flush=True)
            return self._answer()

    def _answer(self) -> list[int]:
        assert self._server.stdout is not None
        words = self._server.stdout.readline().split()
        if not words:
            raise LabError(
                f"{self.path}: the file system's server has exited (status "
                f"{self._server.wait()}). It needs access to /dev/fuse, and fusermount3."
            )
        return [int(word) for word in words[1:]]


@contextlib.contextmanager
def mount(path: Path) -> Iterator[Storage]:
    """Mount an empty file system on the folder `path`, which is made if missing."""
    path.mkdir(parents=True, exist_ok=True)
    # In its own session, so that Ctrl-C cannot kill it before it has unmounted.
    server = subprocess.Popen(
        [built() / "powercut", path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield Storage(path, server)
    finally:
        with contextlib.suppress(BrokenPipeError):
            server.communicate("quit\n")
        if server.wait() != 0:
            subprocess.run(["fusermount3", "-quz", path], check=False)
