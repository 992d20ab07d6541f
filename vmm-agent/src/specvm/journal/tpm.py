# SPDX-License-Identifier: GPL-2.0-or-later
"""The TPM's image beside a journal. After a crash it has the state that swtpm should have."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from specvm.errors import Error
from specvm.locations import TPM_SUFFIX
from specvm.ownership import OwnedFile
from specvm.qemu.bare import BareQemu
from specvm.qemu.options import escape

_MAGIC = b"SPECVMT\n"
_SLOTS = (0, 512 << 10)
_HEAD = struct.Struct("<8s4xIQ")  # the magic, the state's length and the generation
# A swtpm that has another client does not answer.
_TIMEOUT = 30


def has_state(journal: OwnedFile) -> bool:
    with suppress(OSError, struct.error), _opened(journal, os.O_RDONLY) as fd:
        heads = [_HEAD.unpack(os.pread(fd, _HEAD.size, offset)) for offset in _SLOTS]
        found = [(generation, length) for magic, length, generation in heads if magic == _MAGIC]
        return bool(found and max(found)[1])
    return False


def hand_over(qemu: BareQemu, journal: OwnedFile, speculation: str, swtpm: Path) -> None:
    """The journal is drained. QEMU does the rest as it starts and exits, and then ends swtpm."""
    if not os.path.lexists(f"{journal.path}{TPM_SUFFIX}"):
        raise Error(f"journal '{journal.path}' is recovered, but has no TPM. Leave out --tpm.")
    control = f"socket,id=swtpm,path={escape(swtpm.absolute())}"
    words = ["-object", speculation, "-chardev", control, "-tpmdev", "emulator,id=t,chardev=swtpm"]
    try:
        replace(qemu, timeout=_TIMEOUT).execute("query-status", {}, words)
    except Error as error:
        raise Error(
            f"the disks are recovered, but not the TPM: {str(error).rstrip('.')}. '{swtpm}' must "
            "be the control socket of the VM's swtpm, with no other client."
        ) from None


def give_up(journal: OwnedFile) -> None:
    """swtpm then keeps what it has."""
    with suppress(FileNotFoundError), _opened(journal, os.O_WRONLY) as fd:
        os.ftruncate(fd, 0)
        os.fsync(fd)


@contextmanager
def _opened(journal: OwnedFile, mode: int) -> Iterator[int]:
    """The journal's owner may have put a link or a FIFO in the image's place."""
    fd = os.open(f"{journal.path}{TPM_SUFFIX}", mode | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if os.fstat(fd).st_uid != journal.status.st_uid:
            raise FileNotFoundError
        yield fd
    finally:
        os.close(fd)
