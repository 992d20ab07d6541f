# SPDX-License-Identifier: GPL-2.0-or-later
"""Reads thorough.txt, the list of tests that `make test` has no time for."""

from pathlib import Path


def thorough_tests():
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return {f"tests/{line}" for line in lines if line and not line.startswith("#")}


def names_of(node_id):
    """The lines that would stand for this test."""
    return {node_id, node_id.partition("[")[0]}
