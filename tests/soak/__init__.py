# SPDX-License-Identifier: GPL-2.0-or-later
"""A database VM with every feature on, under seeded faults, and judged from outside."""
