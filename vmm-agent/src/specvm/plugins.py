# SPDX-License-Identifier: GPL-2.0-or-later
"""Classes that packages offer through entry points, as a command line names them."""

import re
from typing import TypeVar

T = TypeVar("T")


def parse(text: str) -> tuple[str, dict[str, list[str]]]:
    """The name and the options in "NAME:KEY=VALUE,KEY=VALUE". As in QEMU, ",," is a comma."""
    found = re.fullmatch(r"\s*([\w.-]+(?::[\w.]+)??)\s*(?:[:,](\s*[\w-]+\s*=.*|\s*))?", text, re.S)
    if not found:
        raise ValueError(f"{text!r} is not of the form NAME or NAME:KEY=VALUE,KEY=VALUE")
    options: dict[str, list[str]] = {}
    for part in filter(str.strip, re.findall(r"(?:[^,]|,,)+", found[2] or "")):
        key, equals, value = part.replace(",,", ",").partition("=")
        if not equals:
            raise ValueError(f"{part!r} is no KEY=VALUE. Write a comma in a value as ',,'")
        options.setdefault(key.strip().lower().replace("_", "-"), []).append(value.strip())
    return found[1], options


def load(group: str, name: str, base: type[T]) -> type[T]:
    """The subclass of `base` with that entry point's name, or at "MODULE:CLASS"."""
    from importlib import metadata  # slow to load

    installed = {point.name: point for point in metadata.entry_points(group=group)}
    if ":" in name:
        point = metadata.EntryPoint(name, name, group)
    elif (plain := name.lower().replace("_", "-")) in installed or name in installed:
        point = installed.get(name) or installed[plain]
    else:
        raise ValueError(
            f"no {base.__name__.lower()} is called '{name}'. Choose among "
            f"{', '.join(sorted(installed))}; or give MODULE:CLASS"
        )
    try:
        found = point.load()
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {point.value}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{point.value} is no subclass of specvm.{base.__name__}")
    return found
