# SPDX-License-Identifier: GPL-2.0-or-later
"""The end of an attempt's speculation. `Decision.commit` is the only place that commits."""

import sys
from collections.abc import Callable

import click

from specvm.cli.common import say
from specvm.cli.interruption import Interruption
from specvm.errors import CommandError, Error, GuestError
from specvm.units import format_duration
from specvm.vm import VM, Speculation


class Decision:
    """Make it just after the speculation has begun: to begin, QEMU undoes open predictions.

    `ping` returns once an answer of the guest has passed the gate.
    """

    def __init__(self, vm: VM, attempt: Speculation, ping: Callable[[], None]) -> None:
        self._vm, self._attempt, self._ping = vm, attempt, ping
        now = vm.status()
        if all(each.id != attempt.id for each in now.open):
            raise Error(
                f"{vm.name}: speculation {attempt.id} has ended already, so the command was not "
                "started. If a deadline passed, give a later one."
            )
        self._rollbacks = now.rollback.count

    def time_left(self) -> str:
        times = (each.time_left for each in self._vm.status().open if each.id == self._attempt.id)
        return format_duration(next(times, 0))

    def ask(self, ending: str, stop: Interruption) -> bool:
        """Whether the operator wants to commit."""
        question = f"specvm: {ending}. Commit? It rolls back in {self.time_left()}. [y/N] "
        try:
            stop.at_prompt = True
            while not stop.is_set():
                click.echo(question, nl=False, err=True)
                answer = sys.stdin.buffer.readline().strip().lower()
                if not sys.stdin.isatty():
                    click.echo(err=True)
                if answer in (b"y", b"yes", b"n", b"no", b""):
                    return answer.startswith(b"y")
        except click.Abort:
            click.echo(err=True)
        finally:
            stop.at_prompt = False
        return False

    def roll_back(self) -> str:
        """The speculation may have ended without us."""
        vm, attempt = self._vm, self._attempt
        try:
            attempt.fail()
        except CommandError:
            now = vm.status()
            if any(each.id == attempt.id for each in now.open):
                raise
            if now.rollback.count == self._rollbacks:
                raise Error(
                    f"{vm.name}: speculation {attempt.id} was committed by someone else, "
                    "and cannot be rolled back. See what the command has done."
                ) from None
        return "rolled back"

    def commit(self) -> str:
        vm, attempt = self._vm, self._attempt
        now = vm.status()
        ids = [each.id for each in now.open]
        # The failure of a later one takes the guest back into the middle of the command.
        if attempt.id in ids and (ids[-1] != attempt.id or now.rollback.count != self._rollbacks):
            attempt.fail()
            raise Error(
                f"{vm.name}: someone began another speculation meanwhile, which could repeat "
                "part of the command. Both were rolled back. Try again once you have the VM to "
                "yourself."
            )
        try:
            attempt.commit()
        except CommandError:
            raise Error(
                f"{vm.name}: too late to commit speculation {attempt.id}: its deadline has passed, "
                "or someone else has decided it. Give a later --deadline."
            ) from None
        if earlier := [each.id for each in vm.status().open if each.id < attempt.id]:
            return f"committed, but held until speculation {earlier[0]} commits too"
        try:
            # Our word is output too: a power cut or a failover must not take it back.
            self._ping()
        except GuestError as error:
            say(str(error))
            return "committed, but the guest has not confirmed that it would outlast a crash"
        return "committed"
