# SPDX-License-Identifier: GPL-2.0-or-later
"""The demo's main act and the checkpoint benchmark, run as a user runs them."""

import json
import subprocess
import sys

import pytest

from benchmarks import page
from demo import __main__ as demo
from lab.host import REPOSITORY, run


def test_demo_wrecks_debian_and_takes_it_back():
    done = subprocess.run(
        [sys.executable, "-m", "demo", "rollback"],
        cwd=REPOSITORY,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    assert "ok: every order is there" in done.stdout


def test_demo_exits_non_zero_when_a_check_fails(monkeypatch):
    monkeypatch.setattr(demo, "ACTS", {"false": lambda stage: stage.check(False, "pigs fly")})
    monkeypatch.setattr(sys, "argv", ["demo"])
    with pytest.raises(SystemExit, match="it is not true that pigs fly"):
        demo.main()


def test_checkpoint_benchmark_writes_its_ratios(tmp_path):
    output = tmp_path / "result.json"
    arguments = ["checkpoint", "--quick", "--output", output]
    run(sys.executable, "-m", "benchmarks", *arguments, cwd=REPOSITORY)
    result = json.loads(output.read_text())
    assert result["accelerator"]
    assert {"begin_vs_savevm", "fail_vs_loadvm"} <= result["ratios"].keys()
    for point in result["details"]["points"]:
        # What is measured must include the pages and the memory that the guest uses.
        assert point["pages_restored"] >= point["dirty_pages"]
        assert min(point["host_memory_mib"].values()) > point["held_mib"]


def test_benchmarks_page_shows_the_published_results():
    assert page.PAGE.read_text() == page.render()
