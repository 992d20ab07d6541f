# SPDX-License-Identifier: GPL-2.0-or-later
"""The verifier that matches YARA rules."""

import io
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import yara

from specvm.verify.seams import write_seams
from specvm.verify.streams import reassemble
from specvm.verify.verifier import (
    PLACES,
    Finding,
    Options,
    State,
    Verifier,
    check_places,
    expand_home,
    split_scan_options,
)
from specvm.verify.view import Epoch, Region

# As much as QEMU adds to a run of pages.
_CONTEXT = 256
_ADVICE = "YARA needs UTF-8 without a byte order mark, and takes a no-break space for no space"


class Yara(Verifier):
    """Matches the rules in `files` against each region and each piece of a stream by itself."""

    main_option = "rules"

    def __init__(self, *files: str | os.PathLike[str], scan: Collection[str] = PLACES) -> None:
        self._places = check_places(scan)
        self._compiled = _compile([expand_home(file) for file in files])
        self._rules: Any = None

    @classmethod
    def from_options(cls, options: Options) -> Self:
        files, places = split_scan_options("yara", options, cls.main_option, PLACES)
        return cls(*files, scan=places)

    def start(self) -> None:
        self._rules = yara.load(file=io.BytesIO(self._compiled))

    def check(self, epoch: Epoch) -> Iterator[Finding]:
        if "memory" in self._places:
            yield from self._match_regions(epoch.memory)
        if "disks" in self._places:
            yield from self._match_regions(epoch.writes)
        if "output" in self._places:
            yield from self._match_regions(epoch.output)

    def follow(self, epoch: Epoch, state: State) -> Iterator[Finding]:
        if "disks" in self._places:
            yield from self._match_regions(write_seams(epoch, state, _CONTEXT))
        if "output" in self._places:
            for piece in reassemble(epoch, state, _CONTEXT):
                for rule, _ in self._match(piece.data):
                    yield Finding(rule, str(piece.stream))

    def _match_regions(self, regions: Iterable[Region]) -> Iterator[Finding]:
        for region in regions:
            for rule, offset in self._match(region.data):
                yield Finding(rule, region.place(offset))

    def _match(self, data: bytes | memoryview) -> Iterator[tuple[str, int]]:
        for match in self._rules.match(data=data) if data else ():
            offsets = (each.offset for string in match.strings for each in string.instances)
            yield f"rule {match.rule}", min(offsets, default=0)


def _check_lines(file: Path) -> None:
    """YARA's own error names no missing file, and its comments run on to the next line feed."""
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if re.search(rb"//.*\r[^\r\n]", line):
                raise ValueError(
                    f"{file}({number}): YARA would take the lines after a lone carriage return "
                    "for a comment. Save the file with line feeds"
                )


def _compile(files: list[Path]) -> bytes:
    for file in files:
        _check_lines(file)
    try:
        rules = yara.compile(filepaths={str(file): str(file) for file in files})
    except yara.Error as error:
        is_plain = "non-ascii" not in str(error) and all(f.read_bytes().isascii() for f in files)
        advice = "" if is_plain else f". {_ADVICE}"
        raise ValueError(f"YARA refuses the rules: {error}{advice}") from error
    if not any(not rule.is_private for rule in rules):
        raise ValueError(f"there is no YARA rule in {', '.join(map(str, files)) or 'no file'}")
    compiled = io.BytesIO()
    rules.save(file=compiled)
    return compiled.getvalue()
