# SPDX-License-Identifier: GPL-2.0-or-later
"""Guests and a launcher for them, shared by the tests, the benchmarks and the demo."""
