# SPDX-License-Identifier: GPL-2.0-or-later
"""Running the specvm command, and reading what it says."""

import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from lab.host import run

SPECVM = Path(sys.executable).parent / "specvm"


def command(*arguments, input=""):
    words = [SPECVM, *map(str, arguments)]
    return subprocess.run(words, input=input, capture_output=True, text=True, check=False)


def complete(line):
    """What bash offers at the end of a line."""
    script = """
        eval "$("$0" completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1}
        compopt() { echo "<$2>"; }
        _specvm_completion "$0"
        printf '%s\\n' "${COMPREPLY[@]}"
    """
    return [each for each in run("bash", "-c", script, SPECVM, line).splitlines() if each]


def output(*arguments):
    done = command(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def assert_fails(done, status, *words):
    assert (done.returncode, done.stdout) == (status, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("specvm: ")
    for word in words:
        assert word in line


def parse_metrics(text, domain):
    """By name, and the value of the label beside the domain if there is one."""
    points = [each for family in text_string_to_metric_families(text) for each in family.samples]
    values = {}
    for point in points:
        if point.labels.pop("domain", None) == str(domain):
            key = ":".join([point.name.removeprefix("specvm_"), *point.labels.values()])
            assert key not in values
            values[key] = point.value
    return values
