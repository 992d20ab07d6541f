# SPDX-License-Identifier: GPL-2.0-or-later
"""Ways to show that something has not happened, without waiting to see whether it will.

First wait for proof that the guest has made its output: the gate's count, a later message, or
a flag. Then `assert_silent` shows that QEMU has not passed it on.
"""

import itertools
import time
from contextlib import contextmanager

import pytest

from lab.host import wait_for

# The first UART's scratch register. It is no output, so the host sees it while all else is held.
FLAG_PORT = 0x3FF
_flags = itertools.cycle(range(1, 256))


def settle(vm):
    """Returns once QEMU's main loop has done what was due, and what that made due."""
    for _ in range(2):
        vm.qmp("query-status")


def assert_silent(vm, *outside):
    """Of what the guest has sent so far, nothing has reached these channels."""
    __tracebackhide__ = True
    settle(vm)
    for each in outside:
        assert each.is_silent(0), "output has got past the gate"


@contextmanager
def flag(vm):
    """Yields a number. The block ends once the guest has written that to the flag's port."""
    number = next(_flags)
    yield number

    def shown():
        return int(vm.hmp(f"i /b {FLAG_PORT}").split("=")[1], 16)

    wait_for(lambda: shown() == number, "the guest's flag")


def run_flagged(vm, script, shell=None):
    """Returns once an outsider's shell in the guest, or else the agent, has run the script."""
    with flag(vm) as number:
        script += f"; printf '\\{number:o}' | dd of=/dev/port bs=1 seek={FLAG_PORT} 2>&-"
        if shell:
            shell.send(script)
        else:
            vm.agent.start("sh", script)


def assert_unanswered(vm, request):
    """As `assert_silent`, for the answer to a request to the agent."""
    settle(vm)
    with pytest.raises(TimeoutError):
        vm.agent.result(request, 0)


class SteppedClock:
    """Stands in for the module `time` in a module of this process, and can jump ahead."""

    def __init__(self, monkeypatch, module):
        self._ahead = 0
        self.was_read = False  # since the last step
        monkeypatch.setattr(f"{module}.time", self)

    def monotonic(self):
        self.was_read = True
        return time.monotonic() + self._ahead

    def step(self, seconds):
        self._ahead += seconds
        self.was_read = False
