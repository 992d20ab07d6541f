# SPDX-License-Identifier: GPL-2.0-or-later
"""An empty qcow2 image on top of another, as in QEMU's docs/interop/qcow2.rst."""

import struct
from pathlib import Path

_CLUSTER_BITS = 16
_CLUSTER = 1 << _CLUSTER_BITS
# The clusters after the header's.
_REFCOUNT_TABLE, _REFCOUNTS, _L1 = 1, 2, 3
_HEADER_SIZE = 104
_BACKING_FORMAT = 0xE2792ACA


def empty_overlay(backing: str, format: str, size: int) -> bytes:
    l1_size = -(-size // (_CLUSTER * _CLUSTER // 8))
    l1_clusters = -(-8 * l1_size // _CLUSTER)
    extensions = struct.pack(">II8s8x", _BACKING_FORMAT, len(format), format.encode())
    header = struct.pack(">4sIQI", b"QFI\xfb", 3, _HEADER_SIZE + len(extensions), len(backing))
    header += struct.pack(">IQ4xIQ", _CLUSTER_BITS, size, l1_size, _L1 * _CLUSTER)
    # No snapshots, no features, and refcounts of 2^4 bits.
    header += struct.pack(">QI36xII", _REFCOUNT_TABLE * _CLUSTER, 1, 4, _HEADER_SIZE)
    clusters = [
        header + extensions + backing.encode(),
        struct.pack(">Q", _REFCOUNTS * _CLUSTER),
        struct.pack(">H", 1) * (_L1 + l1_clusters),
        *[b""] * l1_clusters,
    ]
    return b"".join(each.ljust(_CLUSTER, b"\0") for each in clusters)


def overlay_size(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(32)[24:])
