# SPDX-License-Identifier: GPL-2.0-or-later
"""An ISO 9660 volume (ECMA-119) with a few files in its root."""

import struct
from collections.abc import Mapping

_SECTOR = 2048
# The sectors of the first volume descriptor, the two path tables and the root.
_DESCRIPTOR, _LITTLE_PATHS, _BIG_PATHS, _ROOT = 16, 18, 19, 20
# A fixed size, so that a new volume can take the place of an old one under a saved guest.
_SECTORS = 128


def _both(format: str, number: int) -> bytes:
    return struct.pack(f"<{format}", number) + struct.pack(f">{format}", number)


def _entry(name: bytes, sector: int, size: int, *, is_folder: bool = False) -> bytes:
    epoch = bytes([70, 1, 1, 0, 0, 0, 0])
    body = _both("I", sector) + _both("I", size) + epoch + bytes([2 * is_folder, 0, 0])
    body += _both("H", 1) + bytes([len(name)]) + name + bytes(1 - len(name) % 2)
    return bytes([len(body) + 2, 0]) + body


def volume(label: str, files: Mapping[str, bytes]) -> bytes:
    """Linux shows the names in lower case."""
    image = bytearray(_SECTORS * _SECTOR)

    def put(sector: int, data: bytes, offset: int = 0) -> None:
        start = sector * _SECTOR + offset
        memoryview(image)[start : start + len(data)] = data

    entries = [_entry(name, _ROOT, _SECTOR, is_folder=True) for name in (b"\0", b"\1")]
    sector = _ROOT + 1
    for name, content in sorted(files.items()):
        entries.append(_entry(f"{name.upper()}.;1".encode(), sector, len(content)))
        put(sector, content)
        sector += -(-len(content) // _SECTOR)
    put(_ROOT, b"".join(entries))
    paths = struct.pack("<BxIH2x", 1, _ROOT, 1)
    put(_LITTLE_PATHS, paths)
    put(_BIG_PATHS, struct.pack(">BxIH2x", 1, _ROOT, 1))

    for offset, field in {
        0: b"\1CD001\1\0" + b" " * 32 + label.encode().ljust(32),
        80: _both("I", _SECTORS),
        120: _both("H", 1) + _both("H", 1) + _both("H", _SECTOR) + _both("I", len(paths)),
        140: struct.pack("<I4x", _LITTLE_PATHS) + struct.pack(">I4x", _BIG_PATHS) + entries[0],
        190: b" " * 623 + (b"0" * 16 + b"\0") * 4 + b"\1",  # no publisher, and no dates
    }.items():
        put(_DESCRIPTOR, field, offset)
    put(_DESCRIPTOR + 1, b"\xffCD001\1")
    return bytes(image)
