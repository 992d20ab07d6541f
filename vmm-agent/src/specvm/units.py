# SPDX-License-Identifier: GPL-2.0-or-later
"""Durations and sizes as people write them."""

import re

_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = rf"({_NUMBER})\s*([a-z]+)\s*"


def parse_duration(text: str) -> float:
    """Seconds in "500ms", "1.5 min" or "1h30m". A bare number is seconds."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    terms = re.findall(_TERM, plain)
    if not re.fullmatch(f"(?:{_TERM})+", plain) or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError(f"{text!r} is not a duration. Write it like 500ms, 30s, 10m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.1f} ms"


def format_size(size: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"
