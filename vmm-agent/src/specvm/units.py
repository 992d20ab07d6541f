# SPDX-License-Identifier: GPL-2.0-or-later
"""Durations and sizes as people write them."""

import re
import unicodedata
from fractions import Fraction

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


def _plain(text: str) -> str:
    """Without the capitals, wide digits and odd spaces that pasting brings along."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def parse_duration(text: str) -> float:
    """Seconds in "500ms", "1.5 min" or "1h30m". A bare number is seconds."""
    plain = _plain(text)
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    terms = re.findall(_TERM, plain)
    if not re.fullmatch(f"(?:{_TERM})+", plain) or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError(f"{text!r} is not a duration. Write it like 500ms, 30s, 10m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def parse_size(text: str) -> int:
    """Bytes in "512M", "1.5 GiB" or "2gb". As in QEMU, every unit is a power of 1,024."""
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b|i)?|b|bytes?)?", _plain(text))
    if not found or (not found[2] and Fraction(found[1]).denominator != 1):
        raise ValueError(f"{text!r} is not a size. Write it like 64K, 512M or 1.5G.")
    return int(Fraction(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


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
