# SPDX-License-Identifier: GPL-2.0-or-later
"""The alert rules, under Prometheus's own promtool. test_exposure.py finds their series."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from lab.host import REPOSITORY
from lab.packages import unpacked
from tests.support.alerts import RULES

CASES = Path(__file__).with_name("alerts-test.yml")


def promtool(folder, rules, *words):
    (folder / RULES.name).write_text(rules)
    shutil.copy(CASES, folder)
    # Installing the package would start a server.
    command = [unpacked("prometheus") / "usr/bin/promtool", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.downloads
def test_alerts_fire_when_they_should_and_only_then(tmp_path):
    rules = RULES.read_text()
    for words in (("check", "rules", RULES.name), ("test", "rules", CASES.name)):
        done = promtool(tmp_path, rules, *words)
        assert done.returncode == 0, done.stdout + done.stderr
    broken = rules.replace("specvm_exposed == 1", "specvm_exposed == 2")
    assert promtool(tmp_path, broken, "test", "rules", CASES.name).returncode


def test_every_alert_has_a_case_and_is_in_the_manual():
    alerts = set(re.findall(r"- alert: (\w+)", RULES.read_text()))
    assert alerts == set(re.findall(r"alertname=\"(\w+)", CASES.read_text()))
    assert alerts == set(
        re.findall(r"`(Specvm\w+)", (REPOSITORY / "docs/monitoring.md").read_text())
    )
