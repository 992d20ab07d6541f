# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks without a system."""

HALT = b"\xfa\xf4\xeb\xfd"  # cli; hlt; and again
GIVE_UP = b"\xcd\x18"  # back to the BIOS


def boot_sector_disk(path, code=HALT):
    path.write_bytes((code.ljust(510, b"\0") + b"\x55\xaa").ljust(1 << 20, b"\0"))
    return path
