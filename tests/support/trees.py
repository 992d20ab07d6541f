# SPDX-License-Identifier: GPL-2.0-or-later
"""A folder with awkward contents, for copies."""

import json
import random

from tests.support.specvm_command import output

ODD = "-a b'\"$(id)\\\n*ü:"


def describe(top):
    def content(path):
        return path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()

    paths = [top, *top.rglob("*")]
    return {each.relative_to(top): (each.lstat().st_mode, content(each)) for each in paths}


def make_tree(top):
    (top / "sub/empty").mkdir(parents=True)
    files = {
        ODD: (b"odd", 0o600),
        ".hidden": (b"", 0o444),
        "sub/" + "long" * 60: (b"#!/bin/sh\n", 0o755),
        "sub/latin-\udce9": (b"text " * 500_000, 0o640),
        "random": (random.Random(1).randbytes(300_000), 0o666),
    }
    for name, (data, mode) in files.items():
        (top / name).write_bytes(data)
        (top / name).chmod(mode)
    (top / "sub/link").symlink_to("../random")
    (top / "sub/empty").chmod(0o500)
    top.chmod(0o750)
    return top


def assert_round_trip(tmp_path, name, *options):
    tree, back = make_tree(tmp_path / ODD), tmp_path / "back"
    sent = json.loads(output(*options, "--json", "cp", tree, f"{name}:/tmp"))
    assert sent == {"files": 6, "bytes": 2_800_013, "skipped": {}}
    assert json.loads(output(*options, "--json", "cp", f"{name}:/tmp/{ODD}", back)) == sent
    assert describe(back) == describe(tree)


def names(folder):
    return sorted(each.name for each in folder.iterdir())
