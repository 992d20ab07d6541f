# SPDX-License-Identifier: GPL-2.0-or-later
"""A downloaded disk image, which is not trusted and never written."""

import hashlib
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from specvm.errors import Error

_SECTOR = 512
_QCOW2 = b"QFI\xfb"
# As in QEMU's docs/interop/qcow2.rst.
_QCOW2_HEADER = struct.Struct(">4xIQ4xIQIIQQI12xQ")
_DATA_FILE = 1 << 2
_EXTENDED_L2 = 1 << 4
_COMPRESSED = 1 << 62
_OFFSET = (1 << 56) - _SECTOR

_CONVERT = "Convert it with 'qemu-img convert -O qcow2'"
# By where a file has its magic, and what that is.
_OTHER_FILES = {
    (0, b"\xfd7zXZ\0"): "is compressed. Unpack it with 'xz -d'",
    (0, b"\x1f\x8b"): "is compressed. Unpack it with 'gzip -d'",
    (0, b"BZh"): "is compressed. Unpack it with 'bzip2 -d'",
    (0, b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it with 'zstd -d'",
    (0, b"PK\3\4"): "is a zip archive. Unpack it with 'unzip'",
    (257, b"ustar"): "is a tar archive. Unpack it with 'tar -xf'",
    (0, b"KDMV"): f"is a VMDK image. {_CONVERT}",
    (0, b"conectix"): f"is a VHD image. {_CONVERT}",
    (0, b"vhdxfile"): f"is a VHDX image. {_CONVERT}",
    (64, b"\x7f\x10\xda\xbe"): f"is a VDI image. {_CONVERT}",
    (0x8001, b"CD001"): "is an ISO image, as of an installer. Download a cloud image",
    (0, b"<"): "is a web page. Download the image again, with 'curl -fLO'",
}


@dataclass(frozen=True)
class Image:
    """`path` has no links, and `size` is that of the disk. `stamp` changes with the file."""

    path: Path
    format: str
    size: int
    stamp: str

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class _UnfitError(Exception):
    """What is wrong with a file, and the fix."""


def examine(given: str | os.PathLike[str]) -> Image:
    """Refuses all but a whole qcow2 or raw disk that names no other file."""
    path = Path(os.path.realpath(given))
    try:
        if "://" in os.fspath(given) and not path.exists():
            raise _UnfitError("is a URL. Download it, and give the file")
        if path.exists() and not path.is_file():
            raise _UnfitError("is not a file. Give a cloud image, in qcow2 or raw format")
        with path.open("rb") as file:
            found = os.fstat(file.fileno())
            format, size, needed = _measure(file, found.st_size)
        if needed > found.st_size:
            raise _UnfitError(f"is truncated, at {found.st_size:,} bytes. Download it again")
    except OSError as error:
        raise Error(f"'{given}' cannot be read: {error.strerror}. Check the path.") from None
    except _UnfitError as error:
        raise Error(f"'{given}' {error}.") from None
    return Image(path, format, size, f"{found.st_ino} {found.st_size} {found.st_mtime_ns}")


def _measure(file: BinaryIO, length: int) -> tuple[str, int, int]:
    """The format, the disk's size, and how long the file must be at least."""
    head = file.read(64 << 10)
    if not head:
        raise _UnfitError("is empty. Download it again")
    if head.startswith(_QCOW2):
        return "qcow2", *_measure_qcow2(file, head, length)
    for (offset, magic), problem in _OTHER_FILES.items():
        if head.startswith(magic, offset):
            raise _UnfitError(problem)
    if not head.startswith(b"\x55\xaa", 510):
        raise _UnfitError("is neither qcow2 nor a raw disk that can boot. Give a cloud image")
    if head.startswith(b"EFI PART", _SECTOR):
        sectors = int.from_bytes(head[_SECTOR + 32 : _SECTOR + 40], "little") + 1
    else:
        sectors = max(map(sum, struct.iter_unpack("<8xII", head[446:510])))
    return "raw", length, sectors * _SECTOR


def _measure_qcow2(file: BinaryIO, head: bytes, length: int) -> tuple[int, int]:
    """QEMU reads zeroes past the end of a file, so only the tables show that a part is missing."""
    if len(head) < _QCOW2_HEADER.size:
        return 0, _QCOW2_HEADER.size
    version, backing, bits, size, cipher, l1_size, l1, refcounts, refcount_clusters, features = (
        _QCOW2_HEADER.unpack_from(head)
    )
    features = features if version > 2 else 0
    if backing or features & _DATA_FILE:
        raise _UnfitError(
            f"names a {'backing' if backing else 'data'} file, through which a guest could read "
            "any of your files. If you trust it, flatten it with 'qemu-img convert -O qcow2'"
        )
    if cipher:
        raise _UnfitError(f"is encrypted. {_CONVERT}")
    if version not in (2, 3) or not 9 <= bits <= 21 or l1_size > 4 << 20:
        raise _UnfitError("has a damaged header. Download it again")

    def entries(offset: int, count: int) -> list[int]:
        file.seek(offset)
        return [each for (each,) in struct.iter_unpack(">Q", file.read(8 * count))]

    cluster = 1 << bits
    needed = max(l1 + 8 * l1_size, refcounts + refcount_clusters * cluster)
    if needed > length:
        return size, needed
    # With subclusters, each entry has a bitmap after it, and a cluster may be stored in part.
    step, stored = (2, 1) if features & _EXTENDED_L2 else (1, cluster)
    for table in {each & _OFFSET for each in entries(l1, l1_size)} - {0}:
        if table % cluster or table + cluster > length:
            return size, length + 1
        for entry in entries(table, cluster // 8)[::step]:
            if entry & _COMPRESSED:
                offset_bits = 70 - bits
                more_sectors, start = divmod(entry % _COMPRESSED, 1 << offset_bits)
                needed = max(needed, (start // _SECTOR + more_sectors) * _SECTOR + 1)
            elif start := entry & _OFFSET:
                # The disk's last cluster may be short too.
                needed = max(needed, start + min(stored, size % cluster or cluster))
    return size, needed
