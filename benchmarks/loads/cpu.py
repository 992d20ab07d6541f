# SPDX-License-Identifier: GPL-2.0-or-later
"""The CPU time of each process, which tells what separate hosts would give."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from lab.machines.vm import LabVM


def _clocks(vms: Mapping[str, LabVM]) -> dict[str, float]:
    clocks = {"wall": time.perf_counter(), "client": sum(os.times()[:4])}
    for name, vm in vms.items():
        fields = Path(f"/proc/{vm.process.pid}/stat").read_text().rpartition(")")[2].split()
        clocks[name] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return clocks


class CpuUse:
    """Of the named VMs, and of the client: this process and the children that it has reaped."""

    def __init__(self) -> None:
        self._seconds: Counter[str] = Counter()

    @contextmanager
    def counting(self, **vms: LabVM) -> Iterator[None]:
        before = _clocks(vms)
        yield
        self._seconds.update({name: now - before[name] for name, now in _clocks(vms).items()})

    def seconds(self) -> dict[str, float]:
        return {name: round(each, 2) for name, each in self._seconds.items()}
