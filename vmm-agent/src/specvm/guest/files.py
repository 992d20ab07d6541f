# SPDX-License-Identifier: GPL-2.0-or-later
"""`VM.files`: copies in and out of the guest, whose targets are chosen as by cp."""

import os
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from specvm.errors import CopyError
from specvm.guest.download import Download
from specvm.guest.lookout import Guard, Guarded
from specvm.guest.shell import check_text
from specvm.guest.tally import Copied, Progress, Tally
from specvm.guest.upload import Upload

AnyPath = str | os.PathLike[str]


def _in_guest(path: AnyPath) -> str:
    return posixpath.join("/", check_text(os.fspath(path)))


def _last_name(path: str) -> str:
    """What it is called in a folder. With "." for a name, its contents go there."""
    name = posixpath.basename(path.rstrip("/"))
    return "." if name in ("", "..") else name


class Files:
    """A copy runs inside the speculations that the connection has begun, or not at all.

    If `destination` is a folder, the copy goes into it. Files replace older ones whole, and only
    once all have arrived. `progress` is called with the bytes so far.
    """

    def __init__(self, guarded: Guarded) -> None:
        self._guarded = guarded

    def put(
        self,
        source: AnyPath,
        destination: AnyPath,
        *,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        progress: Progress | None = None,
    ) -> Copied:
        """Copy a file or a folder into the guest."""
        here, there, tally = os.fspath(source), _in_guest(destination), Tally(progress)
        with self._copying(timeout, cancel) as guard:
            Upload(guard, tally).run(here, there, check_text(_last_name(here)))
        return tally.result()

    def get(
        self,
        source: AnyPath,
        destination: AnyPath,
        *,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        progress: Progress | None = None,
    ) -> Copied:
        """Copy a file or a folder out of the guest. Links that lead out of it are skipped."""
        there, here, tally = _in_guest(source), os.fspath(destination), Tally(progress)
        with self._copying(timeout, cancel) as guard:
            Download(guard, tally).run(there, here, _last_name(there))
        return tally.result()

    @contextmanager
    def _copying(self, timeout: float | None, cancel: threading.Event | None) -> Iterator[Guard]:
        with self._guarded(timeout, cancel) as guard:
            guard.when = " during the copy"
            try:
                yield guard
            except OSError as error:
                path = error.filename2 or error.filename or "this side"
                cause = f"cannot copy: {os.fsdecode(path)}: {error.strerror}"
                raise CopyError(f"{guard.monitor.name}: {cause}. Check that path.") from error
