# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks, storage that fails, and models of what a disk may hold."""
