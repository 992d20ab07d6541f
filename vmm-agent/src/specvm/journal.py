# SPDX-License-Identifier: GPL-2.0-or-later
"""Inspect and recover the journal of a VM that is not running.

specvm-qemu does the reading and writing, so the format is defined in one place.
"""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specvm.errors import Error
from specvm.locations import MARKER_SUFFIX, find_qemu

# Tells QEMU which of the journal's disks a node is, marker or not.
_CHOSEN_NODE = "specvm-recover-{}"


@dataclass(frozen=True)
class JournalDisk:
    index: int
    kind: str  # "file", "address" or "temporary"
    name: str
    format: str
    location: str  # relative to the journal's folder, if it was in there
    size: int
    records: int
    encrypted: bool = False


@dataclass(frozen=True)
class JournalFile:
    version: int
    state: str  # "clean" or "undrained"
    session: str
    size: int
    records: int
    bytes: int
    uncommitted_records: int
    torn_tail: bool
    disks: tuple[JournalDisk, ...]


def inspect(journal: Path) -> JournalFile:
    """Check `journal` and tell what recovery would replay. Writes nothing."""
    reply = _run_qemu([], Path.cwd(), "speculation-inspect-journal", {"path": str(journal)})
    fields = {key.replace("-", "_"): value for key, value in reply.items()}
    return JournalFile(**{**fields, "disks": tuple(JournalDisk(**d) for d in reply["disks"])})


def recover(journal: Path, disks: Mapping[int, str] | None = None) -> JournalFile:
    """Replay `journal` into its images, and return what it held.

    `disks` gives the path or NBD URI of each disk that has moved or lost its marker.
    """
    found = inspect(journal)
    journal = journal.resolve()
    chosen = disks or {}
    if unknown := chosen.keys() - {disk.index for disk in found.disks}:
        raise Error(
            f"journal '{journal}' has no disk {min(unknown)}. 'specvm journal inspect' lists them."
        )

    arguments = ["-object", f"speculation,id=spec,rollback=off,journal={_escape(journal)}"]
    for disk in found.disks:
        if disk.index in chosen:
            place = chosen[disk.index]
            place = place if "://" in place else str(Path(place).absolute())
            node = _CHOSEN_NODE.format(disk.index)
            arguments += ["-drive", f"{_drive(disk, place)},node-name={node}"]
        elif _is_at_hand(disk, found, journal.parent):
            place = str(journal.parent / disk.location) if disk.kind == "file" else disk.location
            arguments += ["-drive", _drive(disk, place)]
    _run_qemu(arguments, journal.parent, "query-status", {})
    return found


def _is_at_hand(disk: JournalDisk, journal: JournalFile, folder: Path) -> bool:
    """Whether to open it. QEMU decides if a disk that is left out is missed."""
    if disk.kind != "file":
        # Even without records, it may have a flag to clear.
        has_flag = disk.format == "qcow2" or Path(disk.location).is_file()
        is_undrained = journal.state == "undrained" and disk.kind == "address"
        return disk.records > 0 or (is_undrained and has_flag)
    image = folder / disk.location
    marked = Path(f"{image}{MARKER_SUFFIX}").exists()
    return image.exists() and (marked or journal.state == "undrained")


def _escape(text: object) -> str:
    return str(text).replace(",", ",,")


def _drive(disk: JournalDisk, place: str) -> str:
    # A journal is untrusted: it may not name any other protocol.
    if not place.startswith(("/", "nbd://", "nbd+unix://", "nbd+tcp://")):
        raise Error(
            f"disk {disk.index} is at '{place}', which is neither a path nor an NBD URI. "
            f"Start its VM instead, or name it with --disk {disk.index}=PLACE."
        )
    return f"if=none,discard=unmap,format={_escape(disk.format)},file={_escape(place)}"


def _run_qemu(
    arguments: Sequence[str], folder: Path, command: str, parameters: Mapping[str, str]
) -> Any:
    """Start a QEMU without a machine, and return its reply to one command."""
    qemu = find_qemu()
    requests = [
        {"execute": "qmp_capabilities"},
        {"execute": command, "arguments": parameters, "id": command},
        {"execute": "quit"},
    ]
    bare = ["-machine", "none", "-nodefaults", "-display", "none", "-qmp", "stdio"]
    try:
        done = subprocess.run(
            [str(qemu), *bare, *arguments],
            input="\n".join(map(json.dumps, requests)),
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise Error(f"cannot run {qemu}: {error.strerror}") from error

    replies = map(json.loads, done.stdout.splitlines())
    reply = next((each for each in replies if each.get("id") == command), None)
    if done.returncode or reply is None:
        complaint = done.stderr.strip().removeprefix(f"{qemu.name}: ")
        raise Error(complaint or f"{qemu} ended with status {done.returncode}")
    if "error" in reply:
        raise Error(reply["error"]["desc"])
    return reply["return"]
