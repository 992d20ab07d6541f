# SPDX-License-Identifier: GPL-2.0-or-later
"""What all verbs share: the DOMAIN argument, --connect, --json and units."""

import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from specvm.cli.completion import URI_KEY, complete_domain, complete_id
from specvm.qemu.monitor import SocketMonitor
from specvm.units import parse_duration, parse_size
from specvm.vm import VM, check_deadline, connect

_COMMAND_TIMEOUT = 60
# A running QEMU greets at once, also while it is busy, unless the socket has another client.
_GREETING_TIMEOUT = 5

_JSON = "specvm.json"
_REPORTED = "specvm.reported"

domain_argument = click.argument("domain", shell_complete=complete_domain)
Command = TypeVar("Command", bound=Callable[..., Any])

id_argument = click.argument(
    "id", type=click.IntRange(min=1, max=2**64 - 1), shell_complete=complete_id
)

SIZE = click.types.FuncParamType(parse_size)


def duration(check: Callable[[float], float] = float) -> Callable[[str], float]:
    """The type of an option in seconds. `check` raises ValueError for one out of range."""
    return lambda text: check(parse_duration(text))


deadline_option = click.option(
    "--deadline",
    type=duration(check_deadline),
    metavar="DURATION",
    help="Roll back if it is still undecided after this long: 30s, 1h30m.  [default: 10m]",
)


def _remember(key: str) -> Callable[[click.Context, click.Parameter, object], None]:
    def remember(context: click.Context, _: click.Parameter, value: object) -> None:
        if value:
            context.meta[key] = value

    return remember


def add_common_options(command: click.Command) -> None:
    """Let a command and all below it take --connect and --json."""
    command.params += [
        click.Option(
            ["-c", "--connect"],
            metavar="URI",
            help="The libvirt host, such as qemu+ssh://host/system.  [default: as for virsh]",
            expose_value=False,
            callback=_remember(URI_KEY),
        ),
        click.Option(
            ["--json"],
            is_flag=True,
            help="Print the result as JSON.",
            expose_value=False,
            callback=_remember(_JSON),
        ),
    ]
    if isinstance(command, click.Group):
        for each in command.commands.values():
            add_common_options(each)


def libvirt_uri() -> str | None:
    return click.get_current_context().meta.get(URI_KEY)


def open_vm(domain: str) -> VM:
    if "/" in domain:
        return VM(SocketMonitor(domain, _COMMAND_TIMEOUT, greeting_timeout=_GREETING_TIMEOUT))
    return connect(domain, timeout=_COMMAND_TIMEOUT, uri=libvirt_uri())


def wants_json() -> bool:
    return _JSON in click.get_current_context().meta


def _as_json(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name.replace("_", "-"): getattr(value, name) for name in names}
    return str(value)


def report(data: object, text: str = "") -> None:
    """Print a verb's result: `data` under --json, where fields get QMP's hyphens, else `text`."""
    click.get_current_context().meta[_REPORTED] = True
    if wants_json():
        click.echo(json.dumps(data, indent=2 if sys.stdout.isatty() else None, default=_as_json))
    elif text:
        click.echo(text)


def report_done() -> None:
    """Under --json, a verb without a result still prints an object."""
    if _REPORTED not in click.get_current_context().meta:
        report({})


def say(message: str) -> None:
    """One line on standard error. A guest may have supplied part of it."""
    line = " ".join(message.splitlines())
    click.echo(
        "specvm: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in line), err=True
    )


def names_option(name: str, metavar: str, help: str) -> Callable[[Command], Command]:
    """An option that may be repeated, or have commas. Its value has each name once."""

    def split(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
        return sorted({name.strip() for text in given for name in text.split(",")} - {""})

    return click.option(name, multiple=True, metavar=metavar, help=help, callback=split)


def input_option(which: str) -> Callable[[Command], Command]:
    """--input, for a command that rolls back."""
    return click.option(
        "--input",
        type=click.Choice(["replay", "drop"]),
        default="replay",
        show_default=True,
        help=f"What becomes of the input {which}.",
    )
