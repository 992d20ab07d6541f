# SPDX-License-Identifier: GPL-2.0-or-later
"""An attempt with several commands, each in a fork."""

import shlex
import sys
import threading
from collections.abc import Sequence
from functools import partial

import click

from specvm.cli.attempt.course import Keep, describe
from specvm.cli.attempt.decision import ask, confirm
from specvm.cli.attempt.log import Entry
from specvm.cli.attempt.plan import Plan, Result
from specvm.cli.common import report, say, wants_json
from specvm.cli.interruption import Interruption, deferred_signals
from specvm.errors import Error
from specvm.history.race import run_all
from specvm.vm import VM

Ending = Result | Error


def race(
    vm: VM, plans: Sequence[Plan], keep: Keep, deadline: float | None, undo: bool, entry: Entry
) -> None:
    """Exits with a status unless one has become the VM."""

    def carry_out(plan: Plan, fork: VM, is_over: threading.Event) -> Result:
        fork.patience = vm.patience
        return plan.carry_out_quietly(fork, is_over)

    with deferred_signals() as stop:
        with vm.racing(len(plans), deadline=deadline) as racers:
            tasks = [partial(carry_out, *each) for each in zip(plans, racers.forks, strict=True)]
            first_wins = keep == "on success"
            winner, endings = run_all(tasks, lambda end: first_wins and not end.status, stop)
            if winner is None and not (stop.is_set() or wants_json()):
                for index, ending in enumerate(endings):
                    _show(index, plans[index], ending)
            if keep == "if asked":
                winner = _ask(endings, stop)
            if stop.is_set():
                winner = None
            if winner is not None:
                racers.adopt(winner, keep=undo, note=shlex.join(plans[winner].command))
        outcome = "the VM is as it was" if winner is None else confirm(vm.check_agent)
        entry.outcome = "rolled back" if winner is None else f"{outcome}; command {winner + 1} won"

    results = [describe(e) if isinstance(e, Result) else None for e in endings]
    report({"committed": winner is not None, "winner": winner, "results": results})
    if not wants_json():
        if winner is not None and first_wins:
            _show(winner, plans[winner], endings[winner])
        cause = f"{stop.reason}; " if stop.is_set() and winner is None else ""
        say(f"{vm.name}: {cause}{outcome}")
    if winner is None:
        statuses = [each.status if isinstance(each, Result) else 1 for each in endings]
        status = statuses[0] if all(statuses) else int(keep == "if asked")
        click.get_current_context().exit(128 + stop.signal if stop.is_set() else status)


def _show(index: int, plan: Plan, ending: Ending) -> None:
    if isinstance(ending, Result):
        for done in filter(None, (ending.command, ending.check)):
            click.echo(done.stdout, nl=False)
            click.echo(done.stderr, nl=False, err=True)
        sys.stdout.flush()
    say(f"{index + 1}. {shlex.join(plan.command)}: {ending}")


def _ask(endings: Sequence[Ending], stop: Interruption) -> int | None:
    numbers = [str(at + 1) for at, each in enumerate(endings) if isinstance(each, Result)]
    question = f"Which one becomes the VM? [{'/'.join(numbers)}/None]"
    answer = ask(question, [*numbers, "n", "no", "none"], stop) if numbers else ""
    return int(answer) - 1 if answer in numbers else None
