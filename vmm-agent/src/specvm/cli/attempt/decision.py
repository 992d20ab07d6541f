# SPDX-License-Identifier: GPL-2.0-or-later
"""The end of an attempt's speculation. `Decision.commit` is the only place that commits."""

import math
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress

import click

from specvm.cli.common import say
from specvm.cli.interruption import Interruption
from specvm.errors import CommandError, Error, GuestError, MonitorError
from specvm.units import format_duration
from specvm.vm import VM, Speculation

_UNTOLD_WAIT = 2


def ask(question: str, answers: Collection[str], stop: Interruption) -> str:
    """One of `answers`; or nothing after an empty line, the end of the input or a signal."""
    try:
        stop.at_prompt = True
        while not stop.is_set():
            click.echo(f"specvm: {question} ", nl=False, err=True)
            answer = sys.stdin.buffer.readline().decode(errors="replace").strip().lower()
            if not sys.stdin.isatty():
                click.echo(err=True)
            if not answer or answer in answers:
                return answer
    except click.Abort:
        click.echo(err=True)
    finally:
        stop.at_prompt = False
    return ""


def confirm(ping: Callable[[], None]) -> str:
    """Our word of a commit is output too: a power cut or a failover must not take it back."""
    try:
        ping()
    except GuestError as error:
        say(str(error))
        return "committed, but the guest has not confirmed that it would outlast a crash"
    return "committed"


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
        question = f"{ending}. Commit? It rolls back in {self.time_left()}. [y/N]"
        return ask(question, ("y", "yes", "n", "no"), stop).startswith("y")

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

    def commit(self, note: str | None, stop: Interruption) -> str:
        """With a `note`, the state before it stays as a restore point."""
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
        await_point, problem = None, None
        try:
            await_point = None if note is None else attempt.keep_beginning(note)
        except CommandError as error:  # the commit does not depend on it
            problem = error
        try:
            attempt.commit()
        except CommandError:
            raise Error(
                f"{vm.name}: too late to commit speculation {attempt.id}: its deadline has passed, "
                "or someone else has decided it. Give a later --deadline."
            ) from None
        if not await_point:
            with suppress(CommandError):  # nor will an undo open the points, then
                vm.forget_undo()
        if earlier := [each.id for each in vm.status().open if each.id < attempt.id]:
            return f"committed, but held until speculation {earlier[0]} commits too"
        outcome = confirm(self._ping)
        try:
            if await_point:
                await_point(_Waiting(vm.name, stop))
        except click.Abort:
            return f"{outcome}; QEMU goes on keeping the point for an undo"
        except CommandError as error:
            problem = error
        except MonitorError:  # as when the guest has powered off
            return f"{outcome}, but QEMU ended before it had kept a point for an undo"
        if problem:
            say(str(problem))
        return f"{outcome}, with no point for an undo" if problem else outcome


class _Waiting:
    """A VM's first point has all of its RAM."""

    def __init__(self, name: str, stop: Interruption) -> None:
        self._name, self._stop = name, stop
        self._tell_at = time.monotonic() + _UNTOLD_WAIT

    def __call__(self) -> None:
        if self._stop.is_set():
            raise click.Abort
        if time.monotonic() > self._tell_at and sys.stderr.isatty():
            self._tell_at = math.inf
            say(f"{self._name}: keeping the state before the commit, for 'specvm undo'")
