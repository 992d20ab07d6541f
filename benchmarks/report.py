# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs many benchmarks, and writes one file that a user can read and send to the project."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks import page
from benchmarks.result import progress
from lab.host import REPOSITORY
from lab.machines.machine import uses_kvm

_INTRODUCTION = """# specvm's benchmarks

This file has the figures, the CPU's model, the numbers of cores and of MiB, and the versions of
kernel and QEMU. It names no host, user or path.
"""
_NO_KVM = "This machine has no hardware KVM, so its guests are emulated.\n"


def _section(name: str, quick: bool) -> list[str] | None:
    """In a process of its own, so that one that fails spoils no other."""
    with tempfile.NamedTemporaryFile("r") as result:
        command = [sys.executable, "-m", "benchmarks", name, "--output", result.name]
        if subprocess.run(command + ["--quick"] * quick, cwd=REPOSITORY, check=False).returncode:
            return None
        figures = json.load(result)
    table = [] if quick else page.overview(figures)
    return [*table, "", "```json", json.dumps(figures), "```"]


def write(names: Iterable[str], quick: bool, output: Path) -> list[str]:
    """Returns the names of those that failed. The file is whole after each benchmark."""
    lines, failed = [_INTRODUCTION], []
    if not uses_kvm():
        progress(_NO_KVM)
        lines.append(_NO_KVM)
    for name in names:
        if not (section := _section(name, quick)):
            failed.append(name)
        lines += [f"## {name}", "", *(section or ["It failed."]), ""]
        output.write_text("\n".join(lines))
    return failed
