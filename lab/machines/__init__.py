# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM's description, its QEMU process, and ways to look into both."""
