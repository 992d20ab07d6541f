# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs one benchmark and writes build/bench/NAME.json, or all of them into one report."""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import benchmarks
from benchmarks import page, report
from benchmarks.result import Result
from lab.guests.kernel import kernel
from lab.host import REPOSITORY, run
from lab.machines.machine import default_accelerator
from lab.machines.vm import qemu_binary


def find_benchmarks() -> dict[str, Callable[[bool], Result]]:
    names = (each.name for each in pkgutil.iter_modules(benchmarks.__path__))
    modules = {
        name: importlib.import_module(f"benchmarks.{name}") for name in names if name != "__main__"
    }
    return {
        name: module.run
        for name, module in modules.items()
        # Helper modules may import lab's run().
        if getattr(module, "run", run).__module__.startswith(module.__name__)
    }


def describe_machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_mib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
        "load_before": round(os.getloadavg()[0], 2),
        "host_kernel": platform.release(),
        "guest_kernel": kernel().release,
        "qemu": run(qemu_binary(), "--version").splitlines()[0],
    }


def report_all(names: list[str], quick: bool, output: Path | None) -> str | None:
    """Returns a complaint, if there is one."""
    output = output or REPOSITORY / "build/bench/report.md"
    output.parent.mkdir(parents=True, exist_ok=True)
    failed = report.write(names, quick, output)
    print(f"\nThe report is {output}")
    return f"These failed, as their output above says: {', '.join(failed)}" if failed else None


def main() -> None:
    known = find_benchmarks()
    parser = argparse.ArgumentParser(usage="make bench B=NAME [ARGS=--quick]", prog="make bench")
    parser.add_argument("name", nargs="?", choices=[*sorted(known), "all"])
    parser.add_argument("--quick", action="store_true", help="a small trial, to NAME-quick.json")
    parser.add_argument("--output", type=Path, help="write the result to this file instead")
    parser.add_argument("--publish", action="store_true", help="also update docs/benchmarks.md")
    arguments = parser.parse_args()
    if arguments.quick and arguments.publish:
        parser.error("only a full run can be published: leave out --quick")
    if arguments.publish and arguments.name == "loads" and os.geteuid():
        parser.error("only root can measure all of loads: use sudo, or leave out --publish")
    if not arguments.name:
        parser.error(f"name a benchmark, or all: {', '.join(sorted(known))}")
    if arguments.name == "all":
        if arguments.publish:
            parser.error("publish one benchmark at a time: name it")
        sys.exit(report_all(sorted(known), arguments.quick, arguments.output))
    stem = f"{arguments.name}-quick" if arguments.quick else arguments.name
    output = arguments.output or REPOSITORY / "build/bench" / f"{stem}.json"
    output.parent.mkdir(parents=True, exist_ok=True)

    machine = describe_machine()
    started = time.monotonic()
    result = known[arguments.name](arguments.quick)
    ratios = {name: float(f"{value:.4g}") for name, value in result.ratios.items()}
    figures = {
        "benchmark": arguments.name,
        "quick": arguments.quick,
        "accelerator": result.accelerator or default_accelerator(),
        "machine": machine,
        "seconds": round(time.monotonic() - started),
        "ratios": ratios,
        "details": result.details,
    }
    output.write_text(json.dumps(figures, indent=2) + "\n")
    if arguments.publish:
        page.publish(arguments.name, output.read_text())

    print(f"\n{stem} under {figures['accelerator']} on {machine['cpu']}; higher is better")
    for name, value in ratios.items():
        print(f"  {value:>9g}  {name}")
    print(f"All figures are in {output}")


if __name__ == "__main__":
    main()
