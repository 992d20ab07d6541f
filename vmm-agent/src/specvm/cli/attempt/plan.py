# SPDX-License-Identifier: GPL-2.0-or-later
"""What an attempt does in the guest: a command or a shell, then a reboot, then a check."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from specvm.cli.attempt.remarks import tell_of_one_word, tell_unmatched
from specvm.cli.attempt.streams import copy_to
from specvm.cli.common import say, wants_json
from specvm.cli.interruption import Interruption
from specvm.guest.command import MOST_KEPT, Completed
from specvm.guest.setting import Setting
from specvm.guest.ssh import Ssh
from specvm.vm import VM

_NOT_FOUND = 127

# What runs things in the guest: the VM through its agent, or a login.
Way = VM | Ssh


def _exit_status(done: Completed) -> int:
    """As a shell would give it. A Windows status can be 0 modulo 256."""
    code = 128 - done.returncode if done.returncode < 0 else done.returncode
    return min(code, 255)


@dataclass(frozen=True)
class Result:
    command: Completed
    rebooted: bool = False
    check: Completed | None = None

    @property
    def status(self) -> int:
        return _exit_status(self.check or self.command)

    def __str__(self) -> str:
        parts = [f"the command exited with {_exit_status(self.command)}"]
        parts += ["the guest rebooted"] if self.rebooted else []
        parts += [f"the check exited with {self.status}"] if self.check else []
        return ", ".join(parts)


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    input: bytes | None
    setting: Setting
    on_terminal: bool
    reboot: bool
    check: Sequence[str]

    def carry_out(self, vm: VM, way: Way, stop: Interruption) -> Result:
        """With its output on ours, and with remarks."""

        def run(words: Sequence[str], input: bytes | None) -> Completed:
            out, err = copy_to(sys.stdout.buffer, stop), copy_to(sys.stderr.buffer, stop)
            done = way.run(
                words, input=input, cancel=stop, on_stdout=out, on_stderr=err, **self._options
            )
            if done.truncated and max(len(done.stdout), len(done.stderr)) < MOST_KEPT:
                say(f"{vm.name}: the end of the command's output could not be read")
            return done

        def reboot() -> None:
            if not wants_json():
                say(f"{vm.name}: rebooting the guest")
            way.reboot(cancel=stop)

        if self.on_terminal:
            status = way.terminal(self.command, cancel=stop, **self._options)
            first = Completed(status, b"", b"", truncated=False)
        else:
            first = run(self.command, self.input)
        result = self._go_on(Result(first), run, reboot)
        if result.status:
            tell_unmatched(vm)
        if self.command and _exit_status(first) == _NOT_FOUND:
            tell_of_one_word(self.command)
        return result

    def carry_out_quietly(self, vm: VM, stop: threading.Event) -> Result:
        def run(words: Sequence[str], input: bytes | None) -> Completed:
            return vm.run(words, input=input, cancel=stop, **self._options)

        return self._go_on(
            Result(run(self.command, self.input)), run, partial(vm.reboot, cancel=stop)
        )

    @property
    def _options(self) -> dict[str, Any]:
        return {"cwd": self.setting.cwd, "env": self.setting.env, "user": self.setting.user}

    def _go_on(
        self,
        result: Result,
        run: Callable[[Sequence[str], bytes | None], Completed],
        reboot: Callable[[], None],
    ) -> Result:
        """Up to the first step that fails. A shell's status is only that of its last command."""
        if self.command and result.status:
            return result
        if self.reboot:
            reboot()
            result = replace(result, rebooted=True)
        return replace(result, check=run(self.check, None)) if self.check else result
