# SPDX-License-Identifier: GPL-2.0-or-later
"""Where a journal's images are, and the marks that keep other tools out of them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specvm.errors import Error
from specvm.journal import state
from specvm.journal.inspection import JournalDisk, JournalFile, with_advice
from specvm.ownership import OwnedFile
from specvm.qemu.bare import BareQemu

NETWORK_URIS = ("nbd://", "nbd+unix://", "nbd+tcp://", "iscsi://", "rbd:")
# As QEMU writes it. Any further option would go to Ceph's library.
_PLAIN_RBD = re.compile(r"rbd:(\\.|[^\\:])+(:(id|conf|mon_host)=(\\.|[^\\:])+)*")


def place_of(disk: JournalDisk, journal: OwnedFile) -> str:
    return str(journal.path.parent / disk.location) if disk.kind == "file" else disk.location


def checked_place(disk: JournalDisk, place: str) -> str:
    """A journal is untrusted: it may not name any other protocol."""
    has_options = place.startswith("rbd:") and not _PLAIN_RBD.fullmatch(place)
    if not place.startswith(("/", *NETWORK_URIS)) or (has_options and place == disk.location):
        raise Error(
            f"disk {disk.index} is at '{place}', which is neither a path nor an NBD, iSCSI or RBD "
            f"address. Start its VM instead, or name it with --disk {disk.index}=PLACE."
        )
    return place


def is_file(place: str | Path) -> bool:
    # Path raises in a closed folder.
    return os.fspath(place).startswith("/") and os.path.isfile(place)  # noqa: PTH113


def is_same_file(place: str, other: str | Path) -> bool:
    with suppress(OSError):
        return Path(place).samefile(other)
    return False


def has_session(place: str, found: JournalFile) -> bool:
    return any(found.session.encode() in mark for mark in state.marks(Path(place)))


def is_marked(place: str, found: JournalFile) -> bool:
    """A marker may outlast its image."""
    return is_file(place) and has_session(place, found)


def clear_marks(qemu: BareQemu, image: str, **only: str) -> None:
    try:
        qemu.execute("speculation-discard-marks", {"image": image, **only})
    except Error as error:
        if '" lock' not in str(error):
            raise
        raise Error(f"image {image!r} is in use by a VM or another program. Stop that.") from None


@contextmanager
def denial_explained(journal: OwnedFile, way: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if journal.user is None or "Permission denied" not in str(error):
            raise
        raise with_advice(
            error,
            f"It was opened as user {journal.user.uid}, who owns the journal, and libvirt takes "
            f"images back from that user once QEMU has ended. If it is this VM's image, {way}.",
        ) from None
