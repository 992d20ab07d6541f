# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks, xsync and the journal."""
