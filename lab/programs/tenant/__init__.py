# SPDX-License-Identifier: GPL-2.0-or-later
"""A program for a guest, which runs a VM of its own."""

from pathlib import Path

from lab.guests.initramfs import static_program


def tenant_binary() -> Path:
    return static_program("tenant", Path(__file__).parent)
