# SPDX-License-Identifier: GPL-2.0-or-later
"""What an attempt does in the guest: a command or a shell, then a reboot, then a check."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
        """Up to the first step that fails. A shell's status is only that of its last command."""
        if self.on_terminal:
            cwd, env, user = self.setting.cwd, self.setting.env, self.setting.user
            status = way.terminal(self.command, cwd=cwd, env=env, user=user, cancel=stop)
            result = Result(Completed(status, b"", b"", truncated=False))
        else:
            result = Result(self._run(vm, way, stop, self.command, self.input))
        if self.command and result.status:
            tell_unmatched(vm)
            if result.status == _NOT_FOUND:
                tell_of_one_word(self.command)
            return result
        if self.reboot:
            if not wants_json():
                say(f"{vm.name}: rebooting the guest")
            way.reboot(cancel=stop)
            result = replace(result, rebooted=True)
        if self.check:
            result = replace(result, check=self._run(vm, way, stop, self.check, None))
        if result.status:
            tell_unmatched(vm)
        return result

    def _run(
        self, vm: VM, way: Way, stop: Interruption, words: Sequence[str], input: bytes | None
    ) -> Completed:
        done = way.run(
            words,
            input=input,
            cwd=self.setting.cwd,
            env=self.setting.env,
            user=self.setting.user,
            cancel=stop,
            on_stdout=copy_to(sys.stdout.buffer, stop),
            on_stderr=copy_to(sys.stderr.buffer, stop),
        )
        if done.truncated and max(len(done.stdout), len(done.stderr)) < MOST_KEPT:
            say(f"{vm.name}: the end of the command's output could not be read")
        return done
