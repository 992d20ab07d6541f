# SPDX-License-Identifier: GPL-2.0-or-later
"""Measures under KVM: this machine's if it has what is needed, else the nested host's."""

import json
import sys
from collections.abc import Callable
from typing import Any

from benchmarks.result import progress
from lab.hosts.nested import CPU, Setting, nested_host, runs_here

PATIENCE = 1800


def measured(
    measure: Callable[[bool], Any], quick: bool, backend: str = "portable", nested_cpu: str = CPU
) -> tuple[Any, str]:
    """What `measure(quick)` returns, which must be JSON, and the accelerator."""
    if runs_here(Setting(backend=backend)):
        return measure(quick), "kvm"
    progress("measuring in the nested host")
    call = f"from {measure.__module__} import {measure.__name__} as measure"
    script = f"import json; {call}; print(json.dumps(measure({quick})))"
    with nested_host(4096, cpu=nested_cpu, huge_pages=False) as host:
        output = host.run(sys.executable, "-c", script, timeout=4 * PATIENCE)
    return json.loads(output.splitlines()[-1]), "kvm, nested in tcg"
