# SPDX-License-Identifier: GPL-2.0-or-later
"""The `specvm journal` commands."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from specvm.cli.common import report
from specvm.units import format_size

if TYPE_CHECKING:
    from specvm.journal import JournalFile

_journal = click.argument("path", metavar="JOURNAL", type=click.Path(path_type=Path))


def _disk_place(text: str) -> tuple[int, str]:
    index, _, place = text.partition("=")
    if not index.isdecimal() or not place:
        raise ValueError(f"{text!r} is not INDEX=PLACE, such as 0=disk.qcow2")
    return int(index), place


def _describe(found: "JournalFile") -> str:
    rows = [
        ("state", found.state),
        ("format", f"version {found.version}, {format_size(found.size)}"),
        ("to replay", f"{found.records} records, {format_size(found.bytes)}"),
    ]
    if found.uncommitted_records:
        rows.append(("to drop", f"{found.uncommitted_records} records of open speculations"))
    if found.torn_tail:
        rows.append(("tail", "torn, as is normal after a power cut"))
    if found.tpm_waits:
        rows.append(("TPM", "swtpm has yet to get its state"))
    for disk in found.disks:
        kind = "temporary" if disk.kind == "temporary" else disk.format
        kind += ", encrypted" * disk.encrypted
        facts = f"{kind}, {format_size(disk.size)}, {disk.records} records"
        text = f"{disk.location} ({facts})"
        # Whoever wrote the journal must not steer the reader's terminal.
        rows.append((f"disk {disk.index}", text if text.isprintable() else ascii(text)))
    return "\n".join(f"{label + ':':<12}{text}" for label, text in rows)


@click.group()
def journal() -> None:
    """Inspect, recover or discard the journal of a VM that is not running.

    Run by root, these have the rights of the journal's owner.
    """


@journal.command("inspect")
@_journal
def inspect_command(path: Path) -> None:
    """Check JOURNAL and show what it holds. Writes nothing."""
    from specvm.journal import inspect

    found = inspect(path)
    report(found, _describe(found))


@journal.command("recover")
@_journal
@click.option(
    "--disk",
    "disks",
    type=_disk_place,
    multiple=True,
    metavar="INDEX=PLACE",
    help="The path or address of a disk that has moved, has lost its marker, or is root's again.",
)
@click.option(
    "--overwrite", is_flag=True, help="Replay even into another image, or over newer writes."
)
@click.option(
    "--tpm",
    "swtpm",
    type=click.Path(path_type=Path),
    metavar="SOCKET",
    help="The control socket of the VM's swtpm, which gets the TPM's state and then ends.",
)
def recover_command(
    path: Path, disks: tuple[tuple[int, str], ...], overwrite: bool, swtpm: Path | None
) -> None:
    """Replay JOURNAL, so that any tool can use its images.

    In JOURNAL's place you may name one of those images.
    """
    from specvm.journal import recover

    found = recover(path, dict(disks), overwrite=overwrite, swtpm=swtpm)
    lines = [f"Replayed {found.records} records, {format_size(found.bytes)}."]
    if found.state == "clean":
        lines = [
            "The journal is clean; there was nothing to replay. If tools still refuse an image, "
            "run 'specvm journal recover IMAGE'."
        ]
    if found.tpm_waits:
        lines.append(
            "The TPM gets its state at the VM's next start. Before another QEMU uses it, run this "
            "again with --tpm SOCKET, or 'specvm disable' for a libvirt domain."
        )
    elif swtpm:
        lines.append("swtpm has the TPM's state.")
    report(found, "\n".join(lines))


@journal.command("discard")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
def discard_command(paths: tuple[str, ...]) -> None:
    """Give up the writes that images lack, so that any tool opens them again.

    PATH is a journal, which is emptied; or an image or network disk whose journal is lost.
    """
    from specvm.journal import discard

    images = discard(*paths)
    lines = [f"Gave up the writes that {image!r} lacks." for image in images]
    advice = "Check the guest's file systems." if images else "The journal is empty."
    report({"images": images}, "\n".join([*lines, advice]))


COMMANDS = (journal,)
