# SPDX-License-Identifier: GPL-2.0-or-later
"""One attempt, from the start of its speculation to its report."""

import shlex
from collections.abc import Sequence
from typing import Literal

import click

from specvm.cli.attempt.decision import Decision
from specvm.cli.attempt.log import Entry
from specvm.cli.attempt.plan import Plan, Result, Way
from specvm.cli.attempt.remarks import naming_findings, tell_unmatched
from specvm.cli.common import report, say, wants_json
from specvm.cli.interruption import deferred_signals
from specvm.errors import GuestError
from specvm.guest.command import Completed
from specvm.guest.ssh import Ssh
from specvm.rules import Rule
from specvm.vm import VM

Keep = Literal["on success", "if asked", "never"]


def attempt(
    vm: VM,
    way: Way,
    plan: Plan,
    keep: Keep,
    deadline: float | None,
    rules: Sequence[Rule],
    undo: bool,
    entry: Entry,
) -> None:
    """Exits with a status unless it commits."""
    context = click.get_current_context()
    ping, own_rules = (way.ping, [way.rule]) if isinstance(way, Ssh) else (vm.check_agent, [])
    with (
        deferred_signals() as stop,
        naming_findings(vm),
        vm.speculate(deadline=deadline, rules=[*own_rules, *rules]) as speculation,
    ):
        decision = Decision(vm, speculation, ping)
        if plan.on_terminal:
            say(f"{vm.name}: exit within {decision.time_left()} to decide, or it rolls back")
        try:
            result = plan.carry_out(vm, way, stop)
        except GuestError as error:
            outcome = entry.outcome = decision.roll_back()
            tell_unmatched(vm)
            if stop.is_set():
                say(f"{vm.name}: {stop.reason}; {outcome}")
                context.exit(128 + stop.signal)
            raise GuestError(f"{error} Nothing was kept.") from None

        ending = str(result)
        if keep == "if asked":
            is_kept = decision.ask(ending, stop)
        else:
            is_kept = keep == "on success" and not result.status
        if stop.is_set():
            is_kept, ending = False, f"{ending}, but {stop.reason}"
        note = (shlex.join(plan.command) or "a shell") if undo else None
        outcome = decision.commit(note, stop) if is_kept else decision.roll_back()
        entry.outcome = outcome

        if not wants_json():
            say(f"{vm.name}: {ending}; {outcome}")
        report({"id": speculation.id, "committed": is_kept, **describe(result)})
        if stop.is_set() and not is_kept:
            context.exit(128 + stop.signal)
        if not is_kept:
            context.exit(result.status or int(keep == "if asked"))


def describe(result: Result) -> dict[str, object]:
    def fields(done: Completed) -> dict[str, object]:
        return {
            "returncode": done.returncode,
            "stdout": done.stdout.decode(errors="replace"),
            "stderr": done.stderr.decode(errors="replace"),
            "truncated": done.truncated,
        }

    check = fields(result.check) if result.check else None
    return {**fields(result.command), "rebooted": result.rebooted, "check": check}
