# SPDX-License-Identifier: GPL-2.0-or-later
"""The time and memory of forks, beside new QEMUs that load the same guest from a file."""

import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import specvm
from benchmarks.checkpoint import Samples, filled_guest, guest_machine, set_up_fastest_file
from benchmarks.history.plan import Plan
from benchmarks.result import Figures, progress
from lab.guests.agent import Agent
from lab.host import LabError, run
from lab.machines import saved
from lab.machines.fork import LabFork
from lab.machines.vm import LabVM, start

_BY_COMMAND = 8
_LOADED = 6
_LOAD_PAGES = 10_000
_SETTLE_SECONDS = 2


@dataclass(frozen=True)
class Copy:
    """A running copy of the guest, however it was made."""

    agent: Agent
    pid: int


def _mib(file: str, field: str) -> float:
    return int(re.findall(rf"^{field}:\s+(\d+) kB", Path(file).read_text(), re.M)[0]) / 1024


def _memory_mib(copies: Sequence[Copy]) -> float:
    """PSS, and the page tables, which it leaves out."""
    return sum(
        _mib(f"/proc/{each.pid}/smaps_rollup", "Pss") + _mib(f"/proc/{each.pid}/status", "VmPTE")
        for each in copies
    )


def _ask_all(copies: Sequence[Copy], verb: str, *args: object) -> list[str]:
    requests = [(each.agent, each.agent.start(verb, *args)) for each in copies]
    return [agent.result(request) for agent, request in requests]


def _check(copies: Sequence[Copy], digest: str) -> None:
    if set(_ask_all(copies, "digest")) != {digest}:
        raise LabError("a copy's memory differs from the guest's")


def _memory_under_load(copies: Sequence[Copy], digest: str) -> float:
    """The check reads every page that the guest holds, so PSS includes what forks share."""
    _check(copies, digest)
    _ask_all(copies, "dirty", _LOAD_PAGES)
    _ask_all(copies, "sh", "dd if=/dev/zero bs=1M count=4 | sha256sum")
    return _memory_mib(copies)


@contextmanager
def _answering(forks: Sequence[specvm.VM]) -> Iterator[list[Copy]]:
    """Enters once each has answered, and removes them at the end."""
    with ExitStack() as stack:
        for fork in forks:
            stack.callback(specvm.stop, fork.name)
            stack.enter_context(fork)
        inside = [stack.enter_context(closing(LabFork(fork))) for fork in forks]
        copies = [Copy(each.agent, each.pid()) for each in inside]
        _ask_all(copies, "echo")
        yield copies


@contextmanager
def _restored(plan: Plan, state: Path, samples: Samples) -> Iterator[Copy]:
    with (
        guest_machine(plan.guest.ram_mib, speculation=False) as machine,
        start(saved.incoming(machine)) as vm,
    ):
        set_up_fastest_file(vm)
        with samples.timing("restore_ahead"):
            vm.qmp("migrate-incoming", {"uri": f"file:{state}"})
            saved.await_migration(vm)
            vm.qmp("cont")
            vm.agent.call("echo")
        # The lab writes this just before it starts QEMU. Its own set-up must not count.
        started = (vm.folder / "command.log").stat().st_mtime
        samples.seconds["restore"].append(time.time() - started)
        yield Copy(vm.agent, vm.process.pid)


def _measure_restores(plan: Plan, samples: Samples) -> float:
    """Returns the MiB of several under load."""
    progress("new QEMUs that load a file with mapped-ram")
    with tempfile.TemporaryDirectory(prefix="specvm-bench-", dir="/var/tmp") as folder:
        state = Path(folder, "state")
        with filled_guest(plan.guest.ram_mib, speculation=False) as vm:
            set_up_fastest_file(vm)
            digest = vm.agent.call("digest")
            vm.qmp("stop")
            saved.save(vm, state)
        for _ in range(plan.slow_rounds):
            with _restored(plan, state, samples):
                pass
        with ExitStack() as stack:
            copies = [
                stack.enter_context(_restored(plan, state, Samples())) for _ in range(_LOADED)
            ]
            return _memory_under_load(copies, digest)


def _time_fork(vm: LabVM, plan: Plan, name: str, samples: Samples) -> None:
    vm.agent.call("dirty", plan.guest.dirty_pages)
    with ExitStack() as stack, samples.timing(name):
        stack.enter_context(_answering([vm.fork()]))


def _time_command(vm: LabVM, samples: Samples) -> None:
    command = Path(sys.executable).parent / "specvm", "fork", vm.spare_qmp
    with ExitStack() as stack, samples.timing("eight_by_command"):
        names = run(*command, "--count", str(_BY_COMMAND)).splitlines()
        stack.enter_context(_answering([specvm.connect(name) for name in names]))


def _idle_mib(vm: LabVM, count: int, name: str, samples: Samples) -> float:
    """Of each."""
    with ExitStack() as stack:
        with samples.timing(name):
            copies = stack.enter_context(_answering(vm.forks(count)))
        time.sleep(_SETTLE_SECONDS)
        return _memory_mib(copies) / count


def measure(plan: Plan, figures: Figures) -> None:
    samples = Samples()
    memory = {"six_vms": _measure_restores(plan, samples)}
    progress("forks")
    with filled_guest(plan.guest.ram_mib, speculation=True) as vm:
        _time_fork(vm, plan, "first_fork", samples)
        for _ in range(2 * plan.slow_rounds):
            _time_fork(vm, plan, "fork", samples)
            vm.prepare_forks(1)
            _time_fork(vm, plan, "fork_ahead", samples)
        for _ in range(plan.slow_rounds):
            _time_command(vm, samples)
        memory["idle_fork"] = _idle_mib(vm, _BY_COMMAND, "eight", Samples())
        digest = vm.agent.call("digest")
        with _answering(vm.forks(_LOADED)) as copies:
            memory["six_forks"] = _memory_under_load(copies, digest)

        needed = 2 * plan.crowd * memory["idle_fork"]
        if _mib("/proc/meminfo", "MemAvailable") < needed:
            progress(f"leaving out {plan.crowd} forks at once: {needed:,.0f} MiB must be free")
        else:
            memory["fork_in_crowd"] = _idle_mib(vm, plan.crowd, "crowd", samples)

    figures.record("crowd", plan.crowd)
    figures.record("forks", samples.summary())
    figures.record("memory_mib", {name: round(mib, 1) for name, mib in memory.items()})
    figures.ratios |= {
        "fork_vs_restore": samples.median("restore") / samples.median("fork"),
        "fork_vs_restore_ahead": samples.median("restore_ahead") / samples.median("fork_ahead"),
        "first_fork_vs_restore": samples.median("restore") / samples.median("first_fork"),
        "six_vms_over_six_forks": memory["six_vms"] / memory["six_forks"],
    }
