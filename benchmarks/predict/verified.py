# SPDX-License-Identifier: GPL-2.0-or-later
"""A job whose intervals are checked beside it, against one that stands still for each check.

The guest compresses files, and tells a client of each. The check hashes what has changed, at
a cost for each byte that makes all checks of a job take as long as the job does unverified.
"""

import hashlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.result import Result, progress
from lab.host import LabError
from lab.machines.devices import Serial
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from specvm.verify import Epoch, Finding, Settings, Verifier


@dataclass(frozen=True)
class Hashing(Verifier):
    """Spends processor time, which waiting for a core does not use up."""

    seconds_per_byte: float

    def check(self, epoch: Epoch) -> Iterator[Finding]:
        end = time.process_time() + self.seconds_per_byte * len(epoch.raw)
        while time.process_time() < end:
            for at in range(0, len(epoch.raw), 1 << 18):
                hashlib.sha256(epoch.raw[at : at + (1 << 18)]).digest()
                if time.process_time() >= end:
                    break
        yield from ()


@dataclass(frozen=True)
class _Run:
    seconds: float
    checked_bytes: int = 0
    epochs: int = 0


def _job(vm: LabVM, files: int) -> _Run:
    """Until the client has heard of the last file."""
    script = (
        f"for n in $(seq {files}); do gzip </bin/busybox >/tmp/$n.gz; echo $n >/dev/port2; done"
    )
    before, started = vm.status().verification, time.perf_counter()
    request = vm.agent.start("sh", script)
    heard = [vm.channel("client").receive() for _ in range(files)]
    seconds, after = time.perf_counter() - started, vm.status().verification
    if heard != [str(n + 1) for n in range(files)]:
        raise LabError(f"the client heard {heard}")
    vm.agent.result(request)
    vm.agent.run("rm /tmp/*.gz")
    if not before or not after:
        return _Run(seconds)
    return _Run(seconds, after.passed_bytes - before.passed_bytes, after.passed - before.passed)


def _verified_job(vm: LabVM, files: int, check: Hashing, ahead: int) -> _Run:
    with (
        tempfile.TemporaryDirectory() as evidence,
        vm.verify([check], ahead=ahead, workers=1, evidence=evidence),
    ):
        return _job(vm, files)


@contextmanager
def _two_cores() -> Iterator[None]:
    """For all that starts meanwhile: QEMU, the controller and its worker."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def measure(quick: bool) -> Result:
    files, turns = (2, 1) if quick else (8, 3)
    runs: dict[str, list[_Run]] = {"unverified": [], "verified": [], "stop_and_scan": []}
    with _two_cores(), boot(Machine(devices=[Serial("client", "virtio")])) as vm:
        _job(vm, 1)
        runs["unverified"] = [_job(vm, files) for _ in range(turns)]
        work = statistics.median(run.seconds for run in runs["unverified"])
        free = _verified_job(vm, files, Hashing(0), Settings.ahead)
        check = Hashing(work / free.checked_bytes)
        for _ in range(turns):
            for name, ahead in (("verified", Settings.ahead), ("stop_and_scan", 0)):
                runs[name].append(_verified_job(vm, files, check, ahead))
                progress(f"{name}: {runs[name][-1]}")

    median = {
        name: sorted(each, key=lambda run: run.seconds)[turns // 2] for name, each in runs.items()
    }
    details = {
        name: {
            "seconds": round(run.seconds, 3),
            "check_seconds": round(run.checked_bytes * check.seconds_per_byte, 3),
            "epochs": run.epochs,
        }
        for name, run in median.items()
    }
    details["free_check"] = {
        "seconds": round(free.seconds, 3),
        "check_seconds": 0,
        "epochs": free.epochs,
    }
    verified = median["verified"].seconds
    ratios = {
        "verified_vs_stop_and_scan": median["stop_and_scan"].seconds / verified,
        "verified_vs_work_then_check": 2 * work / verified,
        "free_check_throughput": work / free.seconds,
    }
    return Result(ratios, {"verified_job": details})
