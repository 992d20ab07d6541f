# SPDX-License-Identifier: GPL-2.0-or-later
"""Checks that our C keeps to the layers of docs/architecture.md.

A call is any use of another file's symbol, as nm finds it in QEMU's build folder.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "qemu-patches"
QEMU = ROOT / "build/qemu"

# A file belongs to the first of these that contains it, and may use that one and those before.
LAYERS = [
    "core",
    "speculation/base",
    "speculation/gate",
    "speculation/state",
    "speculation/timeline",
    "speculation/channels",
    "speculation/features",
    "speculation",
]
MAX_CIRCLE = 4
MAX_FILES = 25

INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)

# The symbols that each caller takes from each callee. Paths are relative to SOURCES.
Calls = dict[tuple[Path, Path], list[str]]


@dataclass(frozen=True)
class Fault:
    files: Iterable[Path]
    text: str


def layer(file: Path) -> int:
    # Every layer implements some of the hooks that QEMU calls, and has trace points.
    if file.parent == Path("speculation") and file.name.endswith(("hooks.h", "trace.h")):
        return LAYERS.index("speculation/base")
    return next(rank for rank, folder in enumerate(LAYERS) if file.is_relative_to(folder))


def own_file(path: Path) -> Path | None:
    real = Path(os.path.realpath(path))
    return real.relative_to(SOURCES) if real.is_relative_to(SOURCES) and real.is_file() else None


def find_objects() -> dict[str, Path]:
    """Maps each of our object files to its source."""
    commands = QEMU / "obj/compile_commands.json"
    objects = {}
    for entry in json.loads(commands.read_text()) if commands.exists() else []:
        source = own_file(QEMU / "obj" / entry["file"])
        # The stubs stand in for the hooks in QEMU's tools, and are not in the emulator.
        if source and source.name != "stubs.c":
            objects[entry["output"]] = source
    return objects


def read_calls() -> Calls:
    objects = find_objects()
    if not objects or not all((QEMU / "obj" / name).exists() for name in objects):
        sys.exit("specvm: QEMU's build lacks some of our files. Run make.")
    command = ["nm", "--extern-only", "--print-file-name", "--portability", *objects]
    listing = subprocess.check_output(command, cwd=QEMU / "obj", text=True)
    definers = {}
    uses = []
    for line in listing.splitlines():
        name, symbol, kind, *_ = line.split()
        source = objects[name.removesuffix(":")]
        if kind == "U":
            uses.append((source, symbol))
        else:
            definers[symbol] = source
    calls: Calls = defaultdict(list)
    for source, symbol in uses:
        if symbol in definers:
            calls[source, definers[symbol]].append(symbol)
    return dict(sorted(calls.items()))


def describe(edge: tuple[Path, Path], calls: Calls) -> str:
    return f"{edge[0]} -> {edge[1]}: {' '.join(calls[edge])}"


def check_includes() -> Iterator[Fault]:
    for path in sorted(SOURCES.rglob("*.[ch]")):
        file = path.relative_to(SOURCES)
        for bracket, name in INCLUDE.findall(path.read_text()):
            if header := own_file(path.parent / name) or own_file(SOURCES / name):
                if layer(header) > layer(file):
                    yield Fault([file, header], f"includes a later layer: {file} -> {header}")
            # The guest's headers are linked into core/.
            elif (SOURCES / name).parent.resolve().is_relative_to(SOURCES / "core"):
                continue
            elif file.is_relative_to("core") and (
                bracket == '"' or (QEMU / "src/include" / name).exists()
            ):
                yield Fault([file], f"includes a header of QEMU: {file} -> {name}")


def check_sizes() -> Iterator[Fault]:
    files = filter(None, map(own_file, SOURCES.rglob("*.[ch]")))
    for folder, count in sorted(Counter(file.parent for file in files).items()):
        if count > MAX_FILES:
            yield Fault([folder], f"{count} files in {folder}, which may have {MAX_FILES}")


def check_order(calls: Calls) -> Iterator[Fault]:
    for edge in calls:
        if layer(edge[1]) > layer(edge[0]):
            yield Fault(edge, f"calls a later layer: {describe(edge, calls)}")


def find_circles(edges: Iterable[tuple[Path, Path]]) -> list[list[Path]]:
    """Returns the groups of files in which each calls every other, directly or not."""
    reach: dict[Path, set[Path]] = defaultdict(set)
    for caller, callee in edges:
        reach[caller].add(callee)
    for middle, beyond in reach.items():
        for reached in reach.values():
            if middle in reached:
                reached.update(beyond)
    groups = {frozenset(b for b in reach[a] if a in reach.get(b, ())) for a in reach}
    return sorted(sorted(group) for group in groups if group)


def check_circles(calls: Calls) -> Iterator[Fault]:
    # A circle through several layers has a call to a later one, which check_order() reports.
    edges = [edge for edge in calls if layer(edge[0]) == layer(edge[1])]
    for circle in find_circles(edges):
        folders = {file.parent for file in circle}
        if len(folders) > 1 or len(circle) > MAX_CIRCLE:
            place = f"{len(folders)} folders" if len(folders) > 1 else circle[0].parent
            inside = [describe(edge, calls) for edge in edges if set(edge) <= set(circle)]
            yield Fault(
                circle, "\n    ".join([f"a circle of {len(circle)} files in {place}:", *inside])
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "prefix", nargs="*", help="report only what involves such paths, as in core/journal"
    )
    prefixes = tuple(p.removeprefix("qemu-patches/") for p in parser.parse_args().prefix) or ("",)
    calls = read_calls()
    faults = [
        fault.text
        for fault in (*check_sizes(), *check_includes(), *check_order(calls), *check_circles(calls))
        if any(str(file).startswith(prefixes) for file in fault.files)
    ]
    if faults:
        print(*faults, sep="\n", flush=True)
        sys.exit("specvm: our C files break the layers of docs/architecture.md.")
    print("specvm: our C files keep to their layers")


if __name__ == "__main__":
    main()
