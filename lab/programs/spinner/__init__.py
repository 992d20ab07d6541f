# SPDX-License-Identifier: GPL-2.0-or-later
"""A program for the nested host, which strains the emulator's SVM."""

from pathlib import Path

from lab.guests.initramfs import static_program


def spinner_binary() -> Path:
    return static_program("spinner", Path(__file__).parent)
