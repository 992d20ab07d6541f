# SPDX-License-Identifier: GPL-2.0-or-later
"""A program for a guest, which fills the tracker's tables."""

from pathlib import Path

from lab.guests.initramfs import static_program


def crowd_binary() -> Path:
    return static_program("crowd", Path(__file__).parent)
