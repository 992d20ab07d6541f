# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm try`: run a command in the guest, then keep or undo all that happened."""

import fcntl
import os
import shlex
import signal
import sys
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

from specvm.cli.common import deadline_option, domain_argument, open_vm, report, say, wants_json
from specvm.cli.rules import rule_options
from specvm.errors import CommandError, Error, GuestError, MonitorError
from specvm.guest.command import MOST_INPUT, MOST_KEPT, Completed, Listener, check_command
from specvm.guest.interactive import awaits_commands
from specvm.guest.obstacles import Obstacle, find_finding
from specvm.rules import Rule
from specvm.status import Status
from specvm.units import format_duration
from specvm.vm import VM, Speculation

_NOT_FOUND = 127
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Interruption(threading.Event):
    """A signal only sets this, so that it never cuts off a request: the rollback must follow."""

    signal = 0
    at_prompt = False

    def handle(self, number: int, _: object) -> None:
        self.signal = number
        self.set()
        if self.at_prompt:
            raise click.Abort

    @property
    def reason(self) -> str:
        return "its output was closed" if self.signal == signal.SIGPIPE else "it was interrupted"


@contextmanager
def _deferred_signals() -> Iterator[_Interruption]:
    interruption = _Interruption()
    before = {number: signal.getsignal(number) for number in _ENDING_SIGNALS}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interruption.handle)
    try:
        yield interruption
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _copy_to(stream: BinaryIO, stop: _Interruption) -> Listener | None:
    def write(data: bytes) -> None:
        try:
            stream.write(data)
            stream.flush()
        except BrokenPipeError:
            # Later writes, and Python's last flush, must not fail too.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            stop.handle(signal.SIGPIPE, None)

    return None if wants_json() else write


def _exit_status(done: Completed) -> int:
    """As a shell would give it. A Windows status can be 0 modulo 256."""
    code = 128 - done.returncode if done.returncode < 0 else done.returncode
    return min(code, 255)


def _operator_agrees(vm: VM, attempt: Speculation, ending: str, stop: _Interruption) -> bool:
    left = next((each.time_left for each in vm.status().open if each.id == attempt.id), 0)
    question = f"specvm: {ending}. Commit? It rolls back in {format_duration(left)}. [y/N] "
    try:
        stop.at_prompt = True
        while not stop.is_set():
            click.echo(question, nl=False, err=True)
            answer = sys.stdin.buffer.readline().strip().lower()
            if not sys.stdin.isatty():
                click.echo(err=True)
            if answer in (b"y", b"yes", b"n", b"no", b""):
                return answer.startswith(b"y")
    except click.Abort:
        click.echo(err=True)
    finally:
        stop.at_prompt = False
    return False


def _finding_since(before: Status, vm: VM) -> Obstacle | None:
    try:
        return find_finding(vm.qmp("query-status")["status"], before, vm.status())
    except MonitorError:  # as when the guest has powered off after the commit
        return None


@contextmanager
def _naming_findings(vm: VM) -> Iterator[None]:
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


def _rollbacks_while_open(attempt: Speculation, vm: VM) -> int:
    now = vm.status()
    if all(each.id != attempt.id for each in now.open):
        raise Error(
            f"{vm.name}: speculation {attempt.id} has ended already, so the command was not "
            "started. If a deadline passed, give a later one."
        )
    return now.rollback.count


def _roll_back(attempt: Speculation, vm: VM, rollbacks: int) -> str:
    """The speculation may have ended without us."""
    try:
        attempt.fail()
    except CommandError:
        now = vm.status()
        if any(each.id == attempt.id for each in now.open):
            raise
        if now.rollback.count == rollbacks:
            raise Error(
                f"{vm.name}: speculation {attempt.id} was committed by someone else, "
                "and cannot be rolled back. See what the command has done."
            ) from None
    return "rolled back"


def _commit(attempt: Speculation, vm: VM, rollbacks: int) -> str:
    now = vm.status()
    ids = [each.id for each in now.open]
    # The failure of a later one takes the guest back into the middle of the command.
    if attempt.id in ids and (ids[-1] != attempt.id or now.rollback.count != rollbacks):
        attempt.fail()
        raise Error(
            f"{vm.name}: someone began another speculation meanwhile, which could repeat part of "
            "the command. Both were rolled back. Try again once you have the VM to yourself."
        )
    try:
        attempt.commit()
    except CommandError:
        raise Error(
            f"{vm.name}: too late to commit speculation {attempt.id}: its deadline has passed, "
            "or someone else has decided it. Give a later --deadline."
        ) from None
    if earlier := [each.id for each in vm.status().open if each.id < attempt.id]:
        return f"committed, but held until speculation {earlier[0]} commits too"
    try:
        # Our word is output too: a power cut or a failover must not take it back.
        vm.check_agent()
    except GuestError as error:
        say(str(error))
        return "committed, but the agent has not confirmed that it would outlast a crash"
    return "committed"


def _tell_unmatched(vm: VM) -> None:
    """The user may not know that the network is held, or of a redirect or a proxy."""
    if unmatched := vm.status().policy.unmatched:
        say(
            f"{vm.name}: no rule let the guest reach {', '.join(unmatched)}. "
            "If the command needs a host, give --allow HOST:PORT."
        )


def _tell_of_one_word(command: tuple[str, ...]) -> None:
    if len(command[0].split()) > 1:
        line = " ".join([command[0], *map(shlex.quote, command[1:])])
        say(f"no shell splits a command into words. For that, give -- sh -c {shlex.quote(line)}")


def _has_waiting_input() -> bool:
    """Neither reads nor waits: the input may be meant for the script that runs us."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError:  # as for /dev/null
        return False


def _read_input() -> bytes:
    if sys.stdin.isatty():
        say("type all of the command's input, then Ctrl-D. It starts only after that.")
    return sys.stdin.buffer.read(MOST_INPUT + 1)


def _report(vm: VM, attempt: Speculation, done: Completed, committed: bool, summary: str) -> None:
    if not wants_json():
        say(f"{vm.name}: {summary}")
    report(
        {
            "id": attempt.id,
            "committed": committed,
            "returncode": done.returncode,
            "stdout": done.stdout.decode(errors="replace"),
            "stderr": done.stderr.decode(errors="replace"),
            "truncated": done.truncated,
        }
    )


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


@click.command("try", cls=_OptionsEndAtCommand)
@domain_argument
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND [ARGUMENT]...")
@click.option("--ask", is_flag=True, help="Ask whether to commit, however the command ends.")
@click.option("--dry-run", is_flag=True, help="Roll back, however the command ends.")
@click.option("--stdin", is_flag=True, help="Give the command our standard input, up to 1 MiB.")
@deadline_option
@rule_options
def try_command(
    domain: str,
    command: tuple[str, ...],
    ask: bool,
    dry_run: bool,
    stdin: bool,
    deadline: float | None,
    rules: list[Rule],
) -> None:
    """Run COMMAND in the guest; commit on success, else roll back.

    It runs once, as root, through qemu-guest-agent, while all other output of the VM
    is held, except what --allow names. The exit status is 0 after a commit, and else
    the command's; or 1 if you declined a command that succeeded.
    """
    context = click.get_current_context()
    if ask and (dry_run or stdin):
        raise click.UsageError("--ask goes with neither --dry-run nor --stdin", context)
    input = _read_input() if stdin else None
    try:
        check_command(command, input)
    except ValueError as error:
        raise click.UsageError(str(error), context) from None
    if not stdin and awaits_commands(command):
        raise click.UsageError(
            f"'{' '.join(command)}' would end at once, since a command has no terminal and no "
            "input. Give it something to run, as in \"sh -c 'COMMANDS'\", or a script with --stdin",
            context,
        )

    with open_vm(domain) as vm:
        vm.check_agent()
        if not (stdin or ask) and _has_waiting_input():
            say("the command will not get the data on standard input. To pass it on, give --stdin.")
        with (
            _deferred_signals() as stop,
            _naming_findings(vm),
            vm.speculate(deadline=deadline, rules=rules) as attempt,
        ):
            # Not before: to begin, QEMU undoes open predictions.
            rollbacks = _rollbacks_while_open(attempt, vm)
            try:
                done = vm.run(
                    command,
                    input=input,
                    cancel=stop,
                    on_stdout=_copy_to(sys.stdout.buffer, stop),
                    on_stderr=_copy_to(sys.stderr.buffer, stop),
                )
            except GuestError as error:
                outcome = _roll_back(attempt, vm, rollbacks)
                _tell_unmatched(vm)
                if stop.is_set():
                    say(f"{vm.name}: {stop.reason}; {outcome}")
                    context.exit(128 + stop.signal)
                raise GuestError(f"{error} Nothing was kept.") from None

            if done.truncated and max(len(done.stdout), len(done.stderr)) < MOST_KEPT:
                say(f"{vm.name}: the end of the command's output could not be read")
            if status := _exit_status(done):
                _tell_unmatched(vm)
            if status == _NOT_FOUND:
                _tell_of_one_word(command)
            ending = f"the command exited with {status}"
            keep = _operator_agrees(vm, attempt, ending, stop) if ask else not (status or dry_run)
            if stop.is_set():
                keep, ending = False, f"{ending}, but {stop.reason}"
            outcome = (
                _commit(attempt, vm, rollbacks) if keep else _roll_back(attempt, vm, rollbacks)
            )

            _report(vm, attempt, done, keep, f"{ending}; {outcome}")
            if not keep:
                context.exit(128 + stop.signal if stop.is_set() else status or int(ask))


COMMANDS = (try_command,)
