# SPDX-License-Identifier: GPL-2.0-or-later
"""The values of QEMU's options, such as that of -object."""

import json
import re
from collections.abc import Iterable, Iterator

Pairs = list[tuple[str, str]]


def escape(text: object) -> str:
    """For the value of an option."""
    return str(text).replace(",", ",,")


def parse_option(text: str, type_key: str) -> Pairs:
    """In either of QEMU's notations. Raises ValueError for JSON that is not valid."""
    if text.startswith("{"):
        try:
            return list(_flatten("", json.loads(text)))
        except RecursionError:
            raise ValueError("too deep") from None
    pairs = []
    for index, part in enumerate(re.findall(r"(?:[^,]|,,)+", text)):
        key, equals, value = part.replace(",,", ",").partition("=")
        pairs.append((key, value) if equals else (key, "on") if index else (type_key, key))
    return pairs


def _flatten(key: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _flatten(f"{key}.{name}" if key else name, member)
    elif isinstance(value, list):
        for each in value:
            yield from _flatten(key, each)
    else:
        yield key, ("on" if value else "off") if isinstance(value, bool) else str(value)


def format_option(kind: str, pairs: Iterable[tuple[str, str]]) -> str:
    return ",".join([kind, *(f"{key}={escape(value)}" for key, value in pairs)])
