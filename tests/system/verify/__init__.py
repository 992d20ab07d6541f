# SPDX-License-Identifier: GPL-2.0-or-later
"""Verifiers and their epochs."""
