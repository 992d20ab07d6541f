# SPDX-License-Identifier: GPL-2.0-or-later
"""How the words after `specvm try` reach the guest. Each test has a fork of one guest."""

import json

import pytest

from tests.support.guests.commanded import commanded_guest
from tests.support.specvm_command import command

pytestmark = pytest.mark.guest


@pytest.fixture(scope="module")
def specvm_parent():
    with commanded_guest() as guest:
        yield guest.vm.spare_qmp


@pytest.fixture
def domain(specvm_fork):
    """A QMP socket has one client at a time."""
    specvm_fork.close()
    return specvm_fork.name


def test_words_and_input_arrive_as_they_are(domain):
    words = ["a b", "", "it's", '"$HOME"', "--json", "*", "ü,\n"]
    script = 'cat; printf "[%s]" "$@"'
    arguments = ["--stdin", "--json", "--", "sh", "-c", script, "sh", *words]
    done = command("try", domain, *arguments, input="x" * 100_000)
    result = json.loads(done.stdout)
    assert result["stdout"] == "x" * 100_000 + "".join(f"[{word}]" for word in words)
    assert (result["committed"], result["returncode"], done.stderr) == (True, 0, "")


def test_options_after_the_program_are_its_own(domain):
    words = ["--deadline", "1m", "sh", "-c", 'echo "$@"', "sh", "--json", "--", "--ask"]
    assert command("try", domain, *words).stdout == "--json -- --ask\n"


def test_missing_program_is_a_failed_command(domain):
    done = command("try", domain, "--", "no-such-program")
    assert done.returncode == 127
    assert "no-such-program: not found" in done.stderr
    assert "sh -c" not in done.stderr


def test_command_line_in_one_word_gets_a_hint(domain):
    done = command("try", domain, "--", "ls -l /")
    assert done.returncode == 127
    assert "-- sh -c 'ls -l /'" in done.stderr
