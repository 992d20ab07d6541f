# SPDX-License-Identifier: GPL-2.0-or-later
"""An arbiter for the lab's hosts, which share their file systems."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory


@contextmanager
def folder_arbiter() -> Iterator[str]:
    """In memory: beside other tests, a disk can take longer to sync than a claim may."""
    with TemporaryDirectory(prefix="specvm arbiter's, claims ", dir="/dev/shm") as folder:
        yield folder
