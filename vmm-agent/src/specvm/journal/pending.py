# SPDX-License-Identifier: GPL-2.0-or-later
"""Finds, from an image, the journal whose writes it still lacks."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specvm.errors import Error
from specvm.journal import state
from specvm.journal.images import is_file, is_marked, is_same_file, place_of
from specvm.journal.inspection import JournalDisk, JournalFile, inspect_with, with_advice
from specvm.locations import JOURNAL_SUFFIX
from specvm.ownership import OwnedFile, owned_file
from specvm.qemu.bare import BareQemu


@dataclass(frozen=True)
class PendingWrites:
    """An undrained journal, and the one of its disks that an image is or is a copy of."""

    file: OwnedFile
    found: JournalFile
    disk: JournalDisk


def find_pending(image: Path, but: Sequence[Path] = ()) -> PendingWrites | None:
    """A journal that has the image at its present place comes first, as in a copied folder."""
    image, fallback = Path(os.path.realpath(image)), None
    markers = state.markers(image)
    for path in _possible_journals(image):
        file = owned_file(path)
        if file.path in but:
            continue
        if state.is_in_use(file.path) or not state.is_undrained(file.path):
            continue
        try:
            found = inspect_with(BareQemu(file.user), file.path)
        except Error as error:
            way = "To give up its writes, run 'specvm journal discard IMAGE... JOURNAL'."
            raise with_advice(error, way) from None
        marked = {each.disk for each in markers if each.session == found.session}
        for disk in found.disks:
            if is_same_file(place_of(disk, file), image) and (marked or not markers):
                return PendingWrites(file, found, disk)
            if disk.index in marked:
                fallback = fallback or PendingWrites(file, found, disk)
    return fallback


def _possible_journals(image: Path) -> list[Path]:
    """Where it is by default, where the marks say, and where it is if their folder has moved."""
    paths = [Path(f"{image}{JOURNAL_SUFFIX}")]
    for journal in (marker.journal for marker in state.markers(image)):
        beside = image.parent / journal.name, image.parent / journal.parent.name / journal.name
        paths += [*beside, journal]
    return [path for path in dict.fromkeys(paths) if is_file(path)]


def original_image(place: str | Path, pending: PendingWrites) -> str | None:
    """The image that waits for the journal at its own place, if that is not `place`."""
    own = place_of(pending.disk, pending.file)
    waits = pending.found.state == "undrained" and is_marked(own, pending.found)
    return own if waits and not is_same_file(own, place) else None


def recover_command(journal: OwnedFile) -> str:
    return f"specvm journal recover {_shell_word(str(journal.path))}"


def recovery_advice(image: Path, pending: PendingWrites) -> str:
    return f"{recover_command(pending.file)} --disk {_shell_word(f'{pending.disk.index}={image}')}"


def _shell_word(text: str) -> str:
    """For a shell. Whoever chose the text must not steer the reader's terminal."""
    return shlex.quote(text) if text.isprintable() else ascii(text)
