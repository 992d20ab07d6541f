# SPDX-License-Identifier: GPL-2.0-or-later
"""Explicit speculations: the gate, rollback and their limits."""
