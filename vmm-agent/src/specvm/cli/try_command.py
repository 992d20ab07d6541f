# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm try`: run a command in the guest, then keep or undo all that happened."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

import click

from specvm.cli.attempt.course import Keep, attempt
from specvm.cli.attempt.log import logged
from specvm.cli.attempt.plan import Plan
from specvm.cli.attempt.streams import has_waiting_input, read_input
from specvm.cli.common import deadline_option, domain_argument, duration, open_vm, say, wants_json
from specvm.cli.rules import rule_options
from specvm.guest.command import check_command
from specvm.guest.interactive import awaits_commands
from specvm.guest.setting import Setting
from specvm.guest.ssh_client import destination
from specvm.rules import Rule
from specvm.vm import DEFAULT_PATIENCE

# GNU parallel has the same word, so it parts commands only under --race.
_BETWEEN = ":::"


class _OptionsEndAtCommand(click.Command):
    """Without a "--", the -c of "sh -c" would be taken for ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (each for each in self.params if isinstance(each, click.Option))
        take_a_value = {name for each in options if not each.is_flag for name in each.opts}
        words, seen_domain = enumerate(args), False
        for index, word in words:
            if word == "--":
                break
            if word in take_a_value:
                next(words, None)
            elif not word.startswith("-"):
                if seen_domain:
                    return super().parse_args(ctx, [*args[:index], "--", *args[index:]])
                seen_domain = True
        return super().parse_args(ctx, args)


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise ValueError(f"{name!r} is not set here. Write NAME=VALUE")
    return name, value if has_value else os.environ[name]


def _address(text: str) -> str:
    destination(text)
    return text


def _split_commands(words: Sequence[str]) -> list[Sequence[str]]:
    from specvm.history.forks import MOST_FORKS

    commands: list[list[str]] = [[]]
    for word in words:
        if word == _BETWEEN:
            commands.append([])
        else:
            commands[-1].append(word)
    if not all(commands):
        raise ValueError(f"give a COMMAND on each side of '{_BETWEEN}'")
    if len(commands) > MOST_FORKS:
        raise ValueError(f"at most {MOST_FORKS} commands can race")
    return [*commands]


def _check_plan(plan: Plan, stdin: bool) -> None:
    if plan.on_terminal:
        if stdin or wants_json():
            raise ValueError("--shell goes with neither --stdin nor --json")
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise ValueError("--shell needs a terminal. For a script, give '--stdin -- sh'")
    elif not plan.command:
        raise ValueError("give a COMMAND after '--', or --shell")
    for words in filter(None, (plan.command, plan.check)):
        check_command(words, plan.input, plan.setting)
    if plan.check and not plan.check[-1].strip():
        raise ValueError("--check is empty, and would always pass. Give it a command line")
    if not (stdin or plan.on_terminal) and awaits_commands(plan.command):
        raise ValueError(
            f"'{' '.join(plan.command)}' would end at once, since a command has no terminal and "
            "no input. Give --shell, or something to run, as in \"sh -c 'COMMANDS'\", or a "
            "script with --stdin"
        )


@click.command("try", cls=_OptionsEndAtCommand)
@domain_argument
@click.argument("command", nargs=-1, metavar="-- COMMAND [ARGUMENT]... [::: COMMAND ...]")
@click.option("--ask", is_flag=True, help="Ask whether to commit, however the command ends.")
@click.option("--dry-run", is_flag=True, help="Roll back, however the command ends.")
@click.option("--race", is_flag=True, help="Run the commands between ':::' in forks; one wins.")
@click.option("--no-keep", is_flag=True, help="Keep no restore point for 'specvm undo'.")
@click.option("--stdin", is_flag=True, help="Give the command our standard input, up to 1 MiB.")
@click.option("--shell", is_flag=True, help="Give a login shell, or COMMAND, a terminal; then ask.")
@click.option("--cwd", metavar="FOLDER", help="Start in this folder of the guest.")
@click.option(
    "--env",
    type=_variable,
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable, by default to its value here. Repeat it for more.",
)
@click.option("--user", metavar="NAME", help="Run as this user of the guest.")
@click.option("--reboot", is_flag=True, help="Reboot the guest once the command has succeeded.")
@click.option("--check", metavar="LINE", help="Run this line of sh last, and decide by its status.")
@click.option(
    "--patience",
    type=duration(),
    default=f"{DEFAULT_PATIENCE}s",
    show_default=True,
    metavar="DURATION",
    help="How long a reboot, or a restart of the guest's agent, may take.",
)
@click.option(
    "--ssh", type=_address, metavar="[USER@]HOST[:PORT]", help="Use ssh in place of the agent."
)
@click.option("--ssh-option", multiple=True, metavar="OPTION", help="As ssh's -o. Repeat it.")
@click.option(
    "--log-arguments",
    is_flag=True,
    envvar="SPECVM_LOG_ARGUMENTS",
    help="Put all words of COMMAND into the system's log. They may hold secrets.",
)
@deadline_option
@rule_options
def try_command(
    domain: str,
    command: tuple[str, ...],
    ask: bool,
    dry_run: bool,
    race: bool,
    no_keep: bool,
    stdin: bool,
    shell: bool,
    cwd: str | None,
    env: tuple[tuple[str, str], ...],
    user: str | None,
    reboot: bool,
    check: str | None,
    patience: float,
    ssh: str | None,
    ssh_option: tuple[str, ...],
    log_arguments: bool,
    deadline: float | None,
    rules: list[Rule],
) -> None:
    """Run COMMAND in the guest; commit on success, else roll back.

    It runs once, as root through qemu-guest-agent or as the user of --ssh, while all other
    output of the VM is held, except what --allow names. The exit status is 0 after a commit,
    and else that of the command or the check; or 1 if you declined after a success.

    With --race, each command runs in a fork without a network. The first that succeeds, or
    with --ask the one that you pick, becomes the VM.
    """
    try:
        if ask and (dry_run or stdin):
            raise ValueError("--ask goes with neither --dry-run nor --stdin")
        if ssh_option and not ssh:
            raise ValueError("--ssh-option needs --ssh")
        setting = Setting(cwd, dict(env), user)
        input = read_input() if stdin and not shell else None
        last = () if check is None else ("/bin/sh", "-c", check)
        if race and (shell or ssh or rules):
            raise ValueError("--race goes with neither --shell, --ssh nor rules")
        commands = _split_commands(command) if race else [command]
        plans = [Plan(each, input, setting, shell, reboot, last) for each in commands]
        for plan in plans:
            _check_plan(plan, stdin)
    except ValueError as error:
        raise click.UsageError(str(error), click.get_current_context()) from None
    keep: Keep = "never" if dry_run else "if asked" if ask or shell else "on success"

    with (
        logged(domain, plans, ssh, arguments=log_arguments) as entry,
        open_vm(domain) as vm,
        vm.ssh(ssh, options=ssh_option) if ssh else nullcontext() as login,
    ):
        vm.patience = patience
        if not login:
            vm.check_agent()
        if not (stdin or ask) and has_waiting_input():
            say("the command will not get the data on standard input. To pass it on, give --stdin.")
        if race:
            from specvm.cli.attempt import race as racing

            racing.race(vm, plans, keep, deadline, not no_keep, entry)
        else:
            if _BETWEEN in command:
                say(
                    f"'{_BETWEEN}' goes to the command as it is. For several commands, give --race."
                )
            attempt(vm, login or vm, plans[0], keep, deadline, rules, not no_keep, entry)


COMMANDS = (try_command,)
