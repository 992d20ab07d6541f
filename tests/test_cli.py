# SPDX-License-Identifier: GPL-2.0-or-later
"""The specvm command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from observe import assert_held

from specvm.units import parse_duration

pytestmark = pytest.mark.quick


def specvm(*arguments):
    command = [Path(sys.executable).parent / "specvm", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def output(*arguments):
    done = specvm(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def assert_fails(done, status, *words):
    assert (done.returncode, done.stdout) == (status, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("specvm: ")
    for word in words:
        assert word in line


def test_begin_status_commit(talker):
    vm, service = talker.vm, talker.services["uart"]
    assert "open:       none" in output("status", vm.spare_qmp)
    id = int(output("begin", vm.spare_qmp, "--deadline", "1h30m"))
    service.deliver("held")
    assert_held(vm, "uart", service.outside)

    text = output("status", vm.spare_qmp)
    assert f"open:       {id}, began" in text
    assert "fails in 1.5 h" in text
    assert "held:       uart, 5 B for" in text
    assert "waits for explicit" in text
    assert json.loads(output("status", vm.spare_qmp, "--json"))["open"][0]["id"] == id

    assert output("commit", vm.spare_qmp, id) == ""
    assert service.outside.receive() == "held"
    assert_fails(specvm("commit", vm.spare_qmp, id), 1, str(vm.spare_qmp), f"{id}")


@pytest.mark.parametrize(("options", "first"), [([], "sent"), (["--input", "drop"], "last")])
def test_fail(talker, options, first):
    vm, service = talker.vm, talker.services["net"]
    id = int(output("begin", vm.spare_qmp))
    service.deliver("sent")
    assert output("fail", vm.spare_qmp, id, *options) == ""
    assert service.outside.ask("last") == first
    assert first == "last" or service.outside.receive() == "last"


def test_missing_socket(tmp_path):
    assert_fails(specvm("status", tmp_path / "gone"), 1, str(tmp_path / "gone"), "No such file")


def test_name_that_is_no_path():
    assert_fails(specvm("begin", "web1"), 1, "web1", "./web1")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["commit", "./qmp"], "ID"),
        (["commit", "./qmp", "first"], "first"),
        (["fail", "./qmp", "1", "--input", "keep"], "replay"),
        (["begin", "./qmp", "--deadline", "soon"], "30s"),
        (["begin", "./qmp", "--deadline", "8d"], "7 days"),
        (["rollback"], "rollback"),
    ],
)
def test_wrong_usage(arguments, word):
    assert_fails(specvm(*arguments), 2, word, "--help")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("250ms", 0.25),
        (".5s", 0.5),
        ("1.5 min", 90),
        ("1h 30m", 5400),
        ("2 Days", 172800),
    ],
)
def test_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "m", "-1s", "1h30", "5 parsecs", "1e3", "nan", "1,5s"])
def test_not_a_duration(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)
