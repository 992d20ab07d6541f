# SPDX-License-Identifier: GPL-2.0-or-later
"""Reads what a journal holds."""

from dataclasses import dataclass, replace
from pathlib import Path

from specvm.errors import Error
from specvm.journal import tpm
from specvm.ownership import OwnedFile, owned_file
from specvm.qemu.bare import BareQemu

_WHERE_IT_IS = (
    "A VM's journal is its journal=PATH, or else IMAGE.specvm-journal beside its first image. "
    "For a libvirt domain, see 'virsh dumpxml DOMAIN | grep journal='."
)


DISCARD_ADVICE = "'specvm journal discard IMAGE' lets any tool open the image as it is"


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
    tpm_waits: bool = False  # the TPM's image has a state that swtpm has yet to get


def inspect(journal: Path) -> JournalFile:
    """Check `journal` and tell what recovery would replay. Writes nothing."""
    return open_journal(journal)[1]


def open_journal(journal: Path) -> tuple[OwnedFile, JournalFile]:
    try:
        file = owned_file(journal)
        found = inspect_with(BareQemu(file.user), file.path)
        return file, replace(found, tpm_waits=tpm.has_state(file))
    except Error as error:
        if "No such file" in str(error):
            raise with_advice(error, _WHERE_IT_IS) from None
        if "is not a specvm journal" in str(error):
            advice = f"{_WHERE_IT_IS} If that is clean or lost, {DISCARD_ADVICE}."
            raise with_advice(error, advice) from None
        raise


def inspect_with(qemu: BareQemu, journal: Path) -> JournalFile:
    reply = qemu.execute("speculation-inspect-journal", {"path": str(journal)})
    fields = {key.replace("-", "_"): value for key, value in reply.items()}
    return JournalFile(**{**fields, "disks": tuple(JournalDisk(**d) for d in reply["disks"])})


def with_advice(error: Error, advice: str) -> Error:
    return Error(f"{str(error).rstrip('.')}. {advice}")
