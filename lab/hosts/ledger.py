# SPDX-License-Identifier: GPL-2.0-or-later
"""A pytest plugin for runs of hours: --ledger FILE notes each result, and passed tests are
not run again. A failure is also explained at once, instead of at the end."""

from collections import defaultdict
from pathlib import Path

import pytest


class Ledger:
    """A line for each result: outcome, seconds, test. A test's last line counts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reports: dict[str, list[pytest.TestReport]] = defaultdict(list)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        outcomes = {test: outcome for outcome, _, test in (line.split(" ", 2) for line in lines)}
        passed = {item for item in items if outcomes.get(item.nodeid) == "passed"}
        config.hook.pytest_deselected(items=list(passed))
        items[:] = [item for item in items if item not in passed]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports[report.nodeid].append(report)
        if report.failed:
            sections = (f"--- {title} ---\n{text}" for title, text in report.sections)
            print("", report.longreprtext, *sections, sep="\n", flush=True)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        reports = self._reports.pop(nodeid)
        outcome = next((each.outcome for each in reports if not each.passed), "passed")
        with self._path.open("a") as file:
            print(outcome, f"{sum(each.duration for each in reports):.1f}", nodeid, file=file)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ledger", type=Path, help="note results in this file, and resume from it")


def pytest_configure(config: pytest.Config) -> None:
    if path := config.getoption("ledger"):
        config.pluginmanager.register(Ledger(path))
