# SPDX-License-Identifier: GPL-2.0-or-later
"""specvm(1), from the commands' own help. man/specvm.1.in has the other sections."""

import inspect
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import click


def _roff(text: str) -> str:
    escaped = text.replace("\b\n", "").replace("\\", r"\e").replace("-", r"\-")
    return re.sub(r"^(?=[.'])", r"\\&", escaped.replace("  [", " ["), flags=re.MULTILINE)


def _sections(context: click.Context, common: set[str]) -> Iterator[str]:
    command = context.command
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if not (each := command.commands[name]).hidden:
                yield from _sections(click.Context(each, context, name), common)
        return
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f'.SS "{_roff(usage)}"'
    yield _roff(inspect.cleandoc(command.help or "")).replace("\n\n", "\n.PP\n")
    for option in command.params:
        if option.name not in common and (record := option.get_help_record(context)):
            yield f".TP\n\\fB{_roff(record[0])}\\fR"
            yield from filter(None, [_roff(record[1])])


def manual_page(cli: click.Group) -> str:
    common = {option.name for option in cli.params}
    commands = "\n".join(_sections(click.Context(cli, info_name="specvm"), common))
    page = (Path(__file__).parent / "man/specvm.1.in").read_text()
    return page.replace("@VERSION@", metadata.version("specvm")).replace("@COMMANDS@", commands)
