# SPDX-License-Identifier: GPL-2.0-or-later
"""The wait after Enter in examples/shell.py, beside that for the same command without a guess."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from benchmarks.checkpoint import Samples, fill, guest_machine
from benchmarks.history.plan import Plan
from benchmarks.result import Figures, progress
from examples.shell import Shell
from lab.guests.qemu_ga import QemuGa, qemu_ga_files
from lab.host import LabError
from lab.machines.vm import LabVM, boot

_COMMAND = "dd if=/dev/zero bs=1M count=20 | sha256sum >>/tmp/sums"
_TYPING_SECONDS = 3


@contextmanager
def commanded_guest(ram_mib: int) -> Iterator[LabVM]:
    """The guest of `checkpoint`, with qemu-guest-agent."""
    with guest_machine(ram_mib, speculation=True) as plain:
        devices, allow = [*plain.devices, QemuGa()], {"allow": ["agent", "qga"]}
        with boot(replace(plain, devices=devices, files=qemu_ga_files(), speculation=allow)) as vm:
            yield vm


def _fork_and_run(vm: LabVM, samples: Samples) -> None:
    with ExitStack() as stack, samples.timing("fork_and_run"):
        stack.enter_context(vm.forked()).run(["true"])


def _enter(shell: Shell, guess: str | None, name: str, samples: Samples) -> None:
    shell.expect(guess)
    time.sleep(_TYPING_SECONDS if guess else 0.5)  # in which the last fork ends
    with samples.timing(name):
        shell.enter(_COMMAND)


def measure(plan: Plan, figures: Figures) -> None:
    progress("the shell that runs ahead")
    samples = Samples()
    guesses = {"no_guess": None, "right_guess": _COMMAND, "wrong_guess": f"{_COMMAND}; true"}
    with commanded_guest(plan.guest.ram_mib) as vm:
        fill(vm, plan.guest.ram_mib)
        _fork_and_run(vm, Samples())  # the first fork stores all RAM
        for _ in range(plan.slow_rounds):
            _fork_and_run(vm, samples)
        with closing(Shell(vm)) as shell:
            for _ in range(plan.slow_rounds):
                for name, guess in guesses.items():
                    _enter(shell, guess, name, samples)
        if int(vm.agent.run("wc -l </tmp/sums")) != plan.slow_rounds * len(guesses):
            raise LabError("a command of the shell did not run exactly once")

    figures.record("shell", samples.summary())
    for name in ("right_guess", "wrong_guess"):
        figures.ratios[f"shell_{name}"] = samples.median("no_guess") / samples.median(name)
