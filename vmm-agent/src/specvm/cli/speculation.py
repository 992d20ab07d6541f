# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands that begin and end a speculation."""

import click

from specvm.cli.common import (
    deadline_option,
    domain_argument,
    id_argument,
    input_option,
    open_vm,
    report,
)
from specvm.cli.rules import rule_options
from specvm.rules import Rule
from specvm.vm import Input


@click.command()
@domain_argument
@deadline_option
@rule_options
def begin(domain: str, deadline: float | None, rules: list[Rule]) -> None:
    """Begin a speculation and print its id."""
    with open_vm(domain) as vm:
        id = vm.begin(deadline=deadline, rules=rules).id
        report({"id": id}, str(id))


@click.command()
@domain_argument
@id_argument
def commit(domain: str, id: int) -> None:
    """Keep what speculation ID did, and release its output."""
    with open_vm(domain) as vm:
        vm.commit(id)


@click.command()
@domain_argument
@id_argument
@input_option("that arrived meanwhile")
def fail(domain: str, id: int, input: Input) -> None:
    """Roll the VM back to where speculation ID began."""
    with open_vm(domain) as vm:
        vm.fail(id, input=input)


COMMANDS = (begin, commit, fail)
