# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest follows a chain of pages at a slow origin, with predictions and waiting for each."""

import random
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.result import Result, alternating, by_turn, progress
from lab.guests.driver import HintDevice
from lab.guests.predictions import asking_programs, specvm_predict
from lab.host import LabError
from lab.machines.devices import Device, Serial
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.network.web import WebServer, chain, web_server

ORIGIN_DELAY = 0.030
STALE_SHARE = 0.01


@dataclass
class _Job:
    """A stale copy leads to decoys, which the cache has too: the guest runs on along them."""

    vm: LabVM
    web: WebServer
    length: int

    def time(self, stale: Iterable[int]) -> dict[str, float]:
        """From the request to the last line that is seen outside."""
        pages, decoys = (chain(name, self.length, name) for name in ("page", "decoy"))
        self.web.delay = 0
        self.web.pages = decoys | pages | {f"/page/{at}": b"/decoy/0\nstale\n" for at in stale}
        self._fill_cache()
        self.web.delay = ORIGIN_DELAY
        self.web.pages |= pages

        expected = b"".join(pages.values()).decode().splitlines()
        before = self.vm.status()
        started = time.perf_counter()
        request = self.vm.agent.start("sh", "chain /page/0 >/dev/port2")
        seen = [self.vm.channel("out").receive() for _ in expected]
        seconds = time.perf_counter() - started
        self.vm.agent.result(request)
        if seen != expected:
            raise LabError("the job's output is not the origin's pages")
        after = self.vm.status()
        return {
            "seconds": round(seconds, 4),
            "checkpoints": after.pause.count - before.pause.count,
            "rollbacks": after.rollback.count - before.rollback.count,
        }

    def _fill_cache(self) -> None:
        """A short chain then warms up the job."""
        self.vm.agent.run(f"""
            set -e
            asker each http $(seq 0 {self.length - 1} | sed 's|.*|/page/& /decoy/&|')
            chain /decoy/{self.length - 16} >/dev/null
        """)


def measure(quick: bool) -> Result:
    length, rounds = (100, 1) if quick else (200, 5)
    chance = random.Random(200)

    def few() -> list[int]:
        return chance.sample(range(length), round(length * STALE_SHARE))

    ahead = ("--ask-ahead", "http")
    cases = {
        "waiting": (("--exact",), few),
        "predicted": (ahead, few),
        "all_wrong": (ahead, lambda: range(length)),
        "not_ahead": ((), few),
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in cases}
    devices: list[Device] = [HintDevice(predictions=True), Serial("out", "virtio")]
    with boot(Machine(devices=devices, files=asking_programs())) as vm, web_server() as web:
        job = _Job(vm, web, length)
        for name in alternating(list(cases), rounds):
            options, stale = cases[name]
            with specvm_predict(vm, "--with", f"http:origin={web.url}", *options):
                runs[name].append(job.time(stale()))
            progress(f"{name}: {runs[name][-1]}")

    medians = {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]}
        for name, each in runs.items()
    }
    seconds = {name: [run["seconds"] for run in each] for name, each in runs.items()}
    return Result(
        {
            "prediction_speedup": by_turn(seconds["waiting"], seconds["predicted"]),
            "all_wrong_throughput": by_turn(seconds["waiting"], seconds["all_wrong"]),
            "not_ahead_throughput": by_turn(seconds["waiting"], seconds["not_ahead"]),
        },
        {"lookups": length, "lookup_medians": medians, "lookup_runs": runs},
    )
