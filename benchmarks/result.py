# SPDX-License-Identifier: GPL-2.0-or-later
"""What a benchmark returns, and the arithmetic that all of them use."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """`ratios` compare with a peer of the same run; higher is better. `details` is any JSON."""

    ratios: Mapping[str, float]
    details: Mapping[str, object]
    accelerator: str | None = None  # if not the lab's default


class Figures:
    """What the parts of a benchmark have measured so far."""

    def __init__(self) -> None:
        self.ratios: dict[str, float] = {}
        self.details: dict[str, object] = {}

    def record(self, name: str, figures: object) -> None:
        progress(f"{name}: {figures}")
        self.details[name] = figures


def seconds_for(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def alternating(peers: Sequence[T], rounds: int) -> Iterator[T]:
    """Each peer once a round, in alternating order so that drift favours none."""
    for round in range(rounds):
        yield from reversed(peers) if round % 2 else peers


def by_turn(dividends: Sequence[float], divisors: Sequence[float]) -> float:
    """The median of each turn's ratio, from which a drift of the machine's speed drops out."""
    return statistics.median(a / b for a, b in zip(dividends, divisors, strict=True))


def summarize_ms(seconds: Sequence[float]) -> dict[str, float]:
    """Times in milliseconds. There is a 99th percentile only with samples enough for one."""
    ordered = sorted(seconds)
    figures = {"median_ms": statistics.median(ordered), "max_ms": ordered[-1]}
    if len(ordered) >= 100:
        figures["p99_ms"] = ordered[math.ceil(0.99 * len(ordered)) - 1]
    return {"samples": len(ordered)} | {key: round(s * 1000, 3) for key, s in figures.items()}


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
