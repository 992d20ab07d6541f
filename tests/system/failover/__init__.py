# SPDX-License-Identifier: GPL-2.0-or-later
"""Arbiters, supervisors and protected domains."""
