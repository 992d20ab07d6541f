# SPDX-License-Identifier: GPL-2.0-or-later
"""The table of limits has the code's values, and names tests that exist."""

import re

import pytest

from lab.host import REPOSITORY

pytestmark = pytest.mark.quick

DOCS = REPOSITORY / "docs"
LINK = re.compile(r'\[([^]]+)\]\((\S+) "(\w+)"\)')
ROWS = [
    [cell.strip() for cell in line.strip("|\n").split("|")]
    for line in (DOCS / "limits.md").read_text().splitlines()
    if line.startswith("| ") and not line.startswith(("| Limit |", "| **"))
]
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
UNITS |= {"ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "days": 86_400_000}


def defined(path, name):
    """The value of a constant of C or Python."""
    pattern = rf"^(?:#define )?{name}\s+(?:= )?([^#/\n]+)"
    found = re.search(pattern, path.read_text(), re.MULTILINE)
    assert found, f"{path.name} has no {name}"
    return eval(found[1], {"__builtins__": {}, "JOURNAL_MIB": 1 << 20, **UNITS})


def faults(row):
    _, value, _, tried = row
    for text, path, name in LINK.findall(value):
        number, _, unit = text.replace(",", "").partition(" ")
        # Python counts time in seconds.
        scale = 1 if unit == "s" and path.endswith(".py") else UNITS.get(unit, 1)
        if int(number) * scale != defined(DOCS / path, name):
            yield f"{name} is not {text}"
    if not LINK.search(tried):
        yield "it names no test"
    for _, path, name in LINK.findall(tried):
        if not re.search(rf"^(def|static void) {name}\(", (DOCS / path).read_text(), re.MULTILINE):
            yield f"{name} does not exist"


def test_each_limit_has_its_value_and_its_test():
    assert {row[0]: found for row in ROWS if (found := list(faults(row)))} == {}


def test_a_stale_row_would_be_found():
    (row,) = (each for each in ROWS if "MAX_DEPTH" in each[1])
    stale = [cell.replace("1,024", "1,000").replace("begin_past", "gone") for cell in row]
    assert len(list(faults(stale))) == 2
    assert list(faults(["Other", "1", "Nothing", ""])) == ["it names no test"]


def test_no_other_page_has_a_table_of_limits():
    heading = re.compile(r"^\| (Limit|What \| Limit) \|", re.MULTILINE)
    assert [page.name for page in DOCS.glob("*.md") if heading.search(page.read_text())] == [
        "limits.md"
    ]
