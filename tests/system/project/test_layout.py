# SPDX-License-Identifier: GPL-2.0-or-later
"""No folder is a heap of source files."""

import os
from pathlib import Path

import pytest

from lab.host import REPOSITORY

pytestmark = pytest.mark.quick

MOST_FILES = 25
SOURCES = (".c", ".h", ".py", ".sh")


def crowded_folders(root):
    for folder, below, files in os.walk(root):
        below[:] = [name for name in below if name != "build" and not name.startswith(".")]
        if sum(name.endswith(SOURCES) for name in files) > MOST_FILES:
            yield str(Path(folder).relative_to(root))


def test_no_folder_has_too_many_source_files():
    assert list(crowded_folders(REPOSITORY)) == []


def test_one_file_too_many_would_be_found(tmp_path):
    (folder := tmp_path / "a/b").mkdir(parents=True)
    for number in range(MOST_FILES):
        (folder / f"{number}.c").touch()
    assert list(crowded_folders(tmp_path)) == []
    (folder / "0.h").touch()
    assert list(crowded_folders(tmp_path)) == ["a/b"]
