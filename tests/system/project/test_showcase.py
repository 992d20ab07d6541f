# SPDX-License-Identifier: GPL-2.0-or-later
"""The demo and the benchmarks, run as a user runs them."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import fleet, page, report
from demo import __main__ as demo
from lab.host import REPOSITORY, run


def play(act):
    done = subprocess.run(
        [sys.executable, "-m", "demo", act],
        cwd=REPOSITORY,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.guest
def test_demo_wrecks_debian_and_takes_it_back():
    assert "ok: every order is there" in play("rollback")


@pytest.mark.long
@pytest.mark.guest
@pytest.mark.parametrize("act", sorted(demo.ACTS.keys() - {"rollback"}))
def test_further_act_of_the_demo_passes_its_checks(act):
    assert "ok: " in play(act)


def test_demo_exits_non_zero_when_a_check_fails(monkeypatch):
    monkeypatch.setattr(demo, "ACTS", {"false": lambda stage: stage.check(False, "pigs fly")})
    monkeypatch.setattr(sys, "argv", ["demo"])
    with pytest.raises(SystemExit, match="it is not true that pigs fly"):
        demo.main()


@pytest.mark.guest
@pytest.mark.thorough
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


@pytest.mark.thorough
def test_report_goes_on_after_a_benchmark_fails_and_names_no_path(tmp_path):
    output = tmp_path / "report.md"
    assert report.write(["unknown", "checkpoint"], True, output) == ["unknown"]
    text = output.read_text()
    assert "## unknown\n\nIt failed." in text
    assert '"begin_vs_mapped_ram"' in text
    assert "/" not in text


def test_report_has_a_table_for_every_benchmark():
    for path in page.PUBLISHED.iterdir():
        assert len(page.overview(json.loads(path.read_text()))) > 4


@pytest.mark.long
@pytest.mark.parametrize("name", ["summary", "scale"])
def test_trial_of_a_benchmark_can_fill_its_part_of_the_page(tmp_path, name):
    arguments = [name, "--quick", "--output", tmp_path / f"{name}.json"]
    run(sys.executable, "-m", "benchmarks", *arguments, cwd=REPOSITORY)
    files = page.render(tmp_path)
    assert f"B={name} ARGS=--publish` fills" in page.render(tmp_path / "none")[page.PAGE]
    assert f"B={name} ARGS=--publish` fills" not in files[page.PAGE]
    assert [path for path in files if path.name.startswith(f"{name}-")]


@pytest.mark.long
def test_trial_of_the_history_benchmark_has_every_figure_of_its_tables(tmp_path):
    arguments = ["history", "--quick", "--output", tmp_path / "history.json"]
    run(sys.executable, "-m", "benchmarks", *arguments, cwd=REPOSITORY)
    text = page.render(tmp_path)[page.PAGE]
    assert "| `rewind_vs_loadvm` |" in text
    assert "| not measured |" not in text


@pytest.mark.long
@pytest.mark.root
def test_trial_of_the_fleet_benchmark_fills_its_tables(tmp_path):
    result = fleet.measure(2, 2, "--link-timeout", "5s")
    figures = {"benchmark": "fleet", "ratios": result.ratios, "details": result.details}
    machine = {"accelerator": "any", "machine": {"cores": 1, "cpu": "any"}}
    (tmp_path / "fleet.json").write_text(json.dumps(figures | machine))
    text = page.render(tmp_path)[page.PAGE]
    assert "| standby supervisor: MiB |" in text
    assert "| not measured |" not in text
    # A host that dies says nothing, so its standbys must have waited for their timeout.
    assert result.details["answer"]["min_ms"] > 3000


def test_benchmarks_page_and_plots_show_the_published_results():
    files = page.render()
    assert {path: path.read_text() for path in [page.PAGE, *page.PLOTS.iterdir()]} == files
    for path in files.keys() - {page.PAGE}:
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
