# SPDX-License-Identifier: GPL-2.0-or-later
"""The specvm command: each verb is a call into the library."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import click

from specvm import domain_cli, host_cli, replication_cli, rules_cli, try_cli, verify_cli, watch_cli
from specvm.cli_common import (
    add_common_options,
    deadline_option,
    domain_argument,
    id_argument,
    input_option,
    open_vm,
    report,
    report_done,
    say,
)
from specvm.errors import Error, SupersededError
from specvm.journal_cli import journal
from specvm.predict import cli as predict_cli
from specvm.rules import Rule
from specvm.vm import Input


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="specvm", prog_name="specvm")
def cli() -> None:
    """Let a VM run ahead while its output is held, then commit or roll back.

    DOMAIN is the name of a libvirt domain; or, if it has a slash, the path of a QMP
    socket, such as ./qmp.sock.
    """


@cli.command()
@domain_argument
@deadline_option
@rules_cli.rule_options
def begin(domain: str, deadline: float | None, rules: list[Rule]) -> None:
    """Begin a speculation and print its id."""
    with open_vm(domain) as vm:
        id = vm.begin(deadline=deadline, rules=rules).id
        report({"id": id}, str(id))


@cli.command()
@domain_argument
@id_argument
def commit(domain: str, id: int) -> None:
    """Keep what speculation ID did, and release its output."""
    with open_vm(domain) as vm:
        vm.commit(id)


@cli.command()
@domain_argument
@id_argument
@input_option("that arrived meanwhile")
def fail(domain: str, id: int, input: Input) -> None:
    """Roll the VM back to where speculation ID began."""
    with open_vm(domain) as vm:
        vm.fail(id, input=input)


@cli.result_callback()
def _finish(_: object) -> None:
    report_done()


for command in (
    *try_cli.COMMANDS,
    *predict_cli.COMMANDS,
    *verify_cli.COMMANDS,
    *rules_cli.COMMANDS,
    *watch_cli.COMMANDS,
    *host_cli.COMMANDS,
    journal,
    *domain_cli.COMMANDS,
    *replication_cli.COMMANDS,
):
    cli.add_command(command)
add_common_options(cli)


def _exit(message: str, code: int) -> NoReturn:
    say(message)
    sys.exit(code)


def _fill_closed_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def main() -> None:
    """Exit with 0 on success, 1 on an error, 2 on wrong usage and 3 if the other side won."""
    _fill_closed_streams()
    try:
        sys.exit(cli(prog_name="specvm", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "specvm"
        _exit(f"{error.format_message().rstrip('.')}. See '{command} --help'.", error.exit_code)
    except click.ClickException as error:
        _exit(error.format_message(), error.exit_code)
    except click.Abort:
        _exit("interrupted", 130)
    except SupersededError as error:
        _exit(str(error), 3)
    except Error as error:
        _exit(str(error), 1)
    except Exception as error:
        if os.environ.get("SPECVM_DEBUG"):
            raise
        if isinstance(error, OSError):
            where = f"{error.filename}: " if error.filename else ""
            _exit(f"{where}{error.strerror or error}", 1)
        _exit(f"internal error: {error!r}. Report it, with what SPECVM_DEBUG=1 prints.", 1)
