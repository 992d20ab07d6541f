# SPDX-License-Identifier: GPL-2.0-or-later
"""--allow, --defer and --block, and `specvm rules`."""

import functools
from collections.abc import Callable

import click

from specvm.cli.common import domain_argument, id_argument, open_vm, say
from specvm.rules import Action, Rule, by_precedence, parse_rule

_HELP: dict[Action, str] = {
    "allow": "Let the output for TARGET out at once: HOST:PORT, a URL, guest-port=PORT or a "
    "channel. A rollback resets its connections. Repeat it for more.",
    "defer": "Hold the output for TARGET, although something wider allows it.",
    "block": "Hold the output for TARGET, and make its sender wait.",
}


def _parse_list(action: Action, text: str) -> list[Rule]:
    parts = [part for part in text.split(",") if part.strip()]
    return [parse_rule(action, part) for part in parts or [text]]


def _resolved(rule: Rule) -> Rule:
    rule = rule.resolved()
    if rule.action == "allow" and rule.names_a_host and not rule.addresses:
        say(f"{rule.host} has no address here, so only the guest's own lookups count")
    return rule


def rule_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the three options, as its one argument `rules`."""

    @functools.wraps(command)
    def with_rules(**arguments: object) -> None:
        given: list[Rule] = []
        for action in _HELP:
            lists = arguments.pop(action)
            assert isinstance(lists, tuple)
            given += [rule for each in lists for rule in each]
        command(rules=[_resolved(rule) for rule in by_precedence(given)], **arguments)

    def parser(action: Action) -> Callable[[str], list[Rule]]:
        return lambda text: _parse_list(action, text)

    for action, help in reversed(_HELP.items()):
        option = click.option(
            f"--{action}", type=parser(action), multiple=True, metavar="TARGET", help=help
        )
        option(with_rules)
    return with_rules


@click.command("rules")
@domain_argument
@id_argument
@rule_options
def rules_command(domain: str, id: int, rules: list[Rule]) -> None:
    """Replace the rules for the output of speculation ID.

    Without an option it then has none. 'specvm status' shows the rules.
    """
    with open_vm(domain) as vm:
        vm.set_rules(id, rules)


COMMANDS = (rules_command,)
