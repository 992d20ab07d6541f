# SPDX-License-Identifier: GPL-2.0-or-later
"""examples/shell.py, which runs the likely next command in a fork."""

import os
import pty
import subprocess
import sys
from contextlib import closing

import pytest

from examples.shell import Shell, predict
from lab.host import PATIENCE, REPOSITORY, wait_for
from tests.support.guests.commanded import commanded_guest
from tests.support.terminal import Terminal


@pytest.fixture
def commanded():
    with commanded_guest() as commanded:
        yield commanded


@pytest.fixture
def shell(commanded):
    with closing(Shell(commanded.vm)) as shell:
        yield shell


def run_ahead(shell, prefix):
    shell.typed(prefix)
    assert shell.guess.has_run.wait(PATIENCE)


@pytest.mark.parametrize(
    ("prefix", "expected"), [("", "test"), ("t", "test"), ("to", "top"), ("e", "edit"), ("x", None)]
)
def test_guess_is_what_followed_last_time_or_else_fits_the_prefix(prefix, expected):
    assert predict(["make", "edit", "make", "test", "top", "make"], prefix) == expected
    assert predict([], prefix) is None


@pytest.mark.guest
def test_right_guess_runs_once_and_in_the_fork(commanded, shell):
    command = "echo x >>/tmp/count; cat /proc/uptime"
    shell.enter(command)
    run_ahead(shell, "e")
    entered = float(commanded.vm.agent.run("sleep 1; cat /proc/uptime").split()[0])
    assert float(shell.enter(command).stdout.split()[0]) < entered - 0.5
    assert shell.enter("wc -l </tmp/count").stdout == b"2\n"


@pytest.mark.guest
def test_wrong_guess_leaves_no_trace(commanded, shell):
    shell.enter("echo x >>/tmp/count")
    run_ahead(shell, "echo")
    assert shell.enter("echo other; wc -l </tmp/count").stdout == b"other\n1\n"
    assert not commanded.vm.status().open
    assert all(point.kind == "fork" for point in commanded.vm.history().points)


@pytest.mark.guest
def test_guess_that_fails_in_the_fork_runs_in_the_vm(shell):
    command = "echo x >>/tmp/count; wc -l </tmp/count; exit 3"
    shell.enter(command)
    run_ahead(shell, "e")
    done = shell.enter(command)
    assert (done.returncode, done.stdout) == (3, b"2\n")


@pytest.mark.guest
def test_shell_on_a_terminal_ends_with_no_fork_and_nothing_open(commanded, tmp_path_factory):
    vm, forks = commanded.vm, tmp_path_factory.mktemp("f")
    ours, theirs = pty.openpty()
    words = [sys.executable, REPOSITORY / "examples/shell.py", vm.spare_qmp]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(words, env=os.environ | {"TMPDIR": str(forks)}, **streams) as process:
        try:
            terminal = Terminal(ours, process)
            for count in (1, 2, 3):
                terminal.expect("$ ")
                terminal.type("echo é\x7fx >>/tmp/count; grep -cx x /tmp/count\n")
                terminal.expect(f"\n{count}\r\n")
            wait_for(lambda: vm.status().open, "the next guess")
            terminal.type("\x04")
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert vm.agent.run("wc -l </tmp/count") == "3"
    assert not vm.status().open
    assert not list(forks.iterdir())
