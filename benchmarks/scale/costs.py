# SPDX-License-Identifier: GPL-2.0-or-later
"""What one size costs."""

from benchmarks.checkpoint import Samples

Costs = dict[str, float]
"""Milliseconds by name, and "memory" in MiB."""

# The allocator's own slack hides smaller amounts.
_LEAST_MIB = 0.1


def costs_of(samples: Samples, memory_before: int, *times: str) -> Costs:
    """The medians of `times`, and the most memory that the host has had to add."""
    added_mib = (max(samples.memory) - memory_before) / (1 << 20)
    medians = {name: samples.median(name) * 1000 for name in times}
    return medians | {"memory": max(added_mib, _LEAST_MIB)}
