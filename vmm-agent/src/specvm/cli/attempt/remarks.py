# SPDX-License-Identifier: GPL-2.0-or-later
"""Causes of a failure that the user may not think of."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from specvm.cli.common import say
from specvm.errors import Error, GuestError, MonitorError
from specvm.guest.obstacles import Obstacle, find_finding
from specvm.status import Status
from specvm.vm import VM


def _finding_since(before: Status, vm: VM) -> Obstacle | None:
    try:
        return find_finding(vm.qmp("query-status")["status"], before, vm.status())
    except MonitorError:  # as when the guest has powered off after the commit
        return None


@contextmanager
def naming_findings(vm: VM) -> Iterator[None]:
    """A finding can upset any step, and may pause the VM until the very end."""
    before = vm.status()
    try:
        yield
    except Error as error:
        if isinstance(error, MonitorError) or not (finding := _finding_since(before, vm)):
            raise
        raise GuestError(f"{vm.name}: {finding.cause}. {finding.fix}. Nothing was kept.") from None
    except click.exceptions.Exit:
        _tell_finding(before, vm)
        raise
    _tell_finding(before, vm)


def _tell_finding(before: Status, vm: VM) -> None:
    if finding := _finding_since(before, vm):
        say(f"{vm.name}: meanwhile, {finding.cause}. {finding.fix}.")


def tell_unmatched(vm: VM) -> None:
    """The user may not know that the network is held, or of a redirect or a proxy."""
    if unmatched := vm.status().policy.unmatched:
        say(
            f"{vm.name}: no rule let the guest reach {', '.join(unmatched)}. "
            "If the command needs a host, give --allow HOST:PORT."
        )


def tell_of_one_word(command: Sequence[str]) -> None:
    if len(command[0].split()) > 1:
        line = " ".join([command[0], *map(shlex.quote, command[1:])])
        say(f"no shell splits a command into words. For that, give -- sh -c {shlex.quote(line)}")
