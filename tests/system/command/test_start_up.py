# SPDX-License-Identifier: GPL-2.0-or-later
"""What the command loads, and what it draws on a terminal, without a VM."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import specvm
from lab.host import run

pytestmark = pytest.mark.quick

SLOW_TO_LOAD = {"cattrs", "libvirt", "lxml", "prometheus_client", "rich", "ssl", "urllib3", "yara"}

SYNC = """
from specvm import SyncProgress
from specvm.cli.progress import sync_progress
with sync_progress() as show:
    show(SyncProgress(1 << 20, 4 << 20, "[a] speculation"))
"""


def loaded_by(code):
    script = f"from specvm.cli import cli; {code}; import sys; print(*sys.modules)"
    return set(run(sys.executable, "-c", script).split())


def test_command_starts_without_its_large_libraries():
    assert not loaded_by("cli.list_commands(None)") & SLOW_TO_LOAD
    assert "rich" in loaded_by("import specvm.cli.top")


def test_a_verb_loads_no_other_job():
    jobs = {f"specvm.{job}" for job in ("domains", "guest", "predict", "protection", "replication")}
    assert not loaded_by("cli.get_command(None, 'status')") & jobs
    assert loaded_by("cli.list_commands(None)") >= jobs


def test_every_public_name_is_there():
    assert all(getattr(specvm, name).__name__ == name for name in specvm.__all__)
    assert set(dir(specvm)) >= set(specvm.__all__)
    assert not hasattr(specvm, "Nothing")


def test_first_sync_is_shown_on_a_terminal_and_then_erased():
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", SYNC], stderr=theirs, env={"TERM": "xterm"}, check=True)
    os.close(theirs)
    seen = b""
    with suppress(OSError):  # how a terminal ends
        while piece := os.read(ours, 4096):
            seen += piece
    os.close(ours)
    assert b"Syncing: 1.0 MiB of 4.0 MiB to go, waits for [a] speculation" in seen
    assert seen.endswith(b"\x1b[2K")
