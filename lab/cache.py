# SPDX-License-Identifier: GPL-2.0-or-later
"""Downloads and built images, kept outside the checkout and keyed by their inputs."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("SPECVM_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specvm"


def cached(name: str, inputs: Iterable[str | bytes | Path], build: Callable[[Path], None]) -> Path:
    """Return the folder that `build` fills for these inputs, building it if need be.

    A Path counts by the file's content. Of several processes one builds and the others
    wait. The folder appears whole or not at all, and is renamed after `build` returns.
    """
    key = hashlib.sha256()
    for each in inputs:
        data = each.read_bytes() if isinstance(each, Path) else os.fsencode(each)
        key.update(hashlib.sha256(data).digest())
    folder = cache_root() / "lab" / f"{name}-{key.hexdigest()[:16]}"
    if folder.exists():
        return folder

    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder


def mark_used(folder: Path) -> Path:
    """Keep a folder of the cache from `remove_unused`."""
    os.utime(folder)
    return folder


def remove_unused(name: str, seconds: float) -> None:
    """Remove the folders of that name which nobody has built or marked for so long."""
    for folder in (cache_root() / "lab").glob(f"{name}-{'?' * 16}"):
        with suppress(FileNotFoundError):  # another process is removing it too
            if folder.stat().st_mtime < time.time() - seconds:
                shutil.rmtree(folder)
