# SPDX-License-Identifier: GPL-2.0-or-later
"""A service for the small guest, whose processes the tracker can tell apart. See store.c."""

from pathlib import Path

from lab.guests.initramfs import static_program


def store_binary() -> Path:
    return static_program("store", Path(__file__).parent)
