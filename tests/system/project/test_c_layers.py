# SPDX-License-Identifier: GPL-2.0-or-later
"""The check of the C layers, on toy trees."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lab.host import REPOSITORY

pytestmark = pytest.mark.quick


def ring(*files):
    """Each file calls the next, and the last calls the first."""
    return dict(zip(files, (*files[1:], files[0]), strict=True))


@pytest.fixture
def check(tmp_path):
    """Builds C files that each call one other, writes headers, and runs the check on them."""
    sources, objects = tmp_path / "qemu-patches", tmp_path / "build/qemu/obj"

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def build_and_check(calls, headers=None, prefixes=()):
        write(tmp_path / "build/qemu/src/include/qemu/osdep.h", "")
        objects.mkdir(exist_ok=True)
        for name, text in (headers or {}).items():
            write(sources / name, text)
        commands = []
        for name in {*calls, *calls.values()}:
            own, callee = Path(name).stem, Path(calls.get(name, "outside")).stem
            write(sources / name, f"void {callee}(void); void {own}(void) {{ {callee}(); }}")
            subprocess.run(["gcc", "-c", sources / name], cwd=objects, check=True)
            commands.append({"file": str(sources / name), "output": f"{own}.o"})
        write(objects / "compile_commands.json", json.dumps(commands))
        (tmp_path / "scripts").mkdir(exist_ok=True)
        script = shutil.copy(REPOSITORY / "scripts/check_layers.py", tmp_path / "scripts")
        command = [sys.executable, script, *prefixes]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.returncode, result.stdout.splitlines()

    return build_and_check


GOOD = {
    "speculation/qmp.c": "speculation/features/verify/verify.c",
    "speculation/features/verify/verify.c": "speculation/gate/queue.c",
    "speculation/gate/queue.c": "core/net/a.c",
    **ring("core/net/a.c", "core/net/b.c", "core/net/c.c", "core/net/d.c"),
}
UPWARD = {"speculation/base/config.c": "speculation/gate/queue.c"}


def test_calls_to_earlier_layers_and_small_circles_pass(check):
    headers = {
        "core/net/a.h": "#include <glib.h>",
        "speculation/hooks.h": "",
        "speculation/trace.h": "",
        "speculation/base/a.h": '#include "speculation/trace.h"',
        "speculation/gate/queue.h": '#include "speculation/hooks.h"\n#include "core/net/a.h"',
    }
    assert check(GOOD, headers) == (0, ["specvm: our C files keep to their layers"])


def test_a_call_to_a_later_layer_is_named(check):
    assert check(GOOD | UPWARD) == (
        1,
        ["calls a later layer: speculation/base/config.c -> speculation/gate/queue.c: queue"],
    )


@pytest.mark.parametrize("name", ["speculation/gate/b.h", "../gate/b.h"])
def test_an_include_of_a_later_layer_is_named(check, name):
    headers = {"speculation/base/a.h": f'#include "{name}"', "speculation/gate/b.h": ""}
    assert check(GOOD, headers) == (
        1,
        ["includes a later layer: speculation/base/a.h -> speculation/gate/b.h"],
    )


@pytest.mark.parametrize("name", ['"qemu/osdep.h"', "<qemu/osdep.h>"])
def test_core_may_not_include_qemu(check, name):
    assert check(GOOD, {"core/net/a.h": f"#include {name}"}) == (
        1,
        ["includes a header of QEMU: core/net/a.h -> qemu/osdep.h"],
    )


def test_core_may_include_a_header_that_is_linked_into_it(check, tmp_path):
    (tmp_path / "abi.h").touch()
    (tmp_path / "qemu-patches/core").mkdir(parents=True)
    (tmp_path / "qemu-patches/core/abi.h").symlink_to(tmp_path / "abi.h")
    assert check(GOOD, {"core/net/a.h": '#include "core/abi.h"'})[0] == 0


def test_a_circle_may_not_reach_into_a_subfolder(check):
    assert check(ring("core/journal/a.c", "core/journal/format/b.c")) == (
        1,
        [
            "a circle of 2 files in 2 folders:",
            "    core/journal/a.c -> core/journal/format/b.c: b",
            "    core/journal/format/b.c -> core/journal/a.c: a",
        ],
    )


def test_a_circle_may_not_have_five_files(check):
    status, lines = check(ring(*(f"core/net/{name}.c" for name in "abcde")))
    assert (status, lines[0], len(lines)) == (1, "a circle of 5 files in core/net:", 6)


def test_a_folder_may_have_25_files(check):
    assert check(GOOD, {f"core/ram/{number}.h": "" for number in range(25)})[0] == 0
    assert check(GOOD, {"core/ram/more.h": ""}) == (1, ["26 files in core/ram, which may have 25"])


def test_prefixes_limit_the_report(check):
    assert check(GOOD | UPWARD, prefixes=["core"])[0] == 0
    assert check(GOOD | UPWARD, prefixes=["core", "qemu-patches/speculation/base"])[0] == 1
