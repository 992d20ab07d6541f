# SPDX-License-Identifier: GPL-2.0-or-later
"""Makes a sanitizer's report fail the test, even if QEMU went on or was to be killed anyway."""

import re
from collections.abc import Iterable
from pathlib import Path

from lab.host import LabError

_REPORT = re.compile(r"^.*(: runtime error: |==ERROR: \w+Sanitizer)", re.MULTILINE)
_LONGEST = 6000


def check_logs(logs: Iterable[Path]) -> None:
    for log in logs:
        text = log.read_text(errors="replace")
        if report := _REPORT.search(text):
            raise LabError(f"a sanitizer reported in {log}:\n{text[report.start() :][:_LONGEST]}")
