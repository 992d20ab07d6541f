# SPDX-License-Identifier: GPL-2.0-or-later
"""Tests that measure real time. They run alone, after all others."""
