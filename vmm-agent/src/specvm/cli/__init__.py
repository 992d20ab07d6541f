# SPDX-License-Identifier: GPL-2.0-or-later
"""The specvm command: each verb is a call into the library."""

import importlib
import os
import sys
from pathlib import Path
from typing import NoReturn

import click

from specvm.cli.common import add_common_options, report_done, say
from specvm.errors import Error, SupersededError

# Those that scripts call most often come first.
_MODULES = (
    "speculation",
    "watch",
    "try_command",
    "history",
    "cp",
    "rules",
    "run",
    "stop",
    "domains",
    "host",
    "journal",
    "replication",
    "evacuate",
    "predict",
    "verify",
)


class _Verbs(click.Group):
    """Imports modules only until it has the verb: that takes longer than most verbs do."""

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        for module in _MODULES:
            if name not in self.commands:
                self._load(module)
        return self.commands.get(name)

    def list_commands(self, context: click.Context) -> list[str]:
        for module in _MODULES:
            self._load(module)
        return super().list_commands(context)

    def _load(self, module: str) -> None:
        for command in importlib.import_module(f"specvm.cli.{module}").COMMANDS:
            if command.name not in self.commands:
                add_common_options(command)
                self.add_command(command)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="specvm", prog_name="specvm")
def cli() -> None:
    """Let a VM run ahead while its output is held, then commit or roll back.

    DOMAIN is the name of a libvirt domain; or, if it has a slash, the path of a QMP
    socket, such as ./qmp.sock.
    """


@cli.result_callback()
def _finish(_: object) -> None:
    report_done()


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
