# SPDX-License-Identifier: GPL-2.0-or-later
"""Benchmarks. A module here with `def run(quick: bool) -> Result` is `make bench B=module`."""
