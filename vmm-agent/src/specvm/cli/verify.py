# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm verify` and `specvm unverify`."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from specvm.cli.common import (
    SIZE,
    Command,
    domain_argument,
    duration,
    input_option,
    names_option,
    open_vm,
    report,
    say,
    wants_json,
)
from specvm.vm import Input

if TYPE_CHECKING:
    from specvm.verify import Controller, Incident, Verifier

_ENDINGS = {
    "finished": "verification has ended",
    "unverified": "someone has ended verification with 'specvm unverify'",
    "exited": "QEMU has exited",
}


def _load(text: str) -> "Verifier":
    # Other verbs need not wait for YARA to load.
    from specvm.verify.verifier import load

    try:
        return load(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--with") from error


def _expand_home(_context: object, _option: object, path: str | None) -> Path | None:
    from specvm.verify.verifier import expand_home

    try:
        return None if path is None else expand_home(path)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _tell(domain: str, incident: "Incident") -> None:
    if wants_json():
        findings = [{"verifier": name, **vars(finding)} for name, finding in incident.findings]
        report({**vars(incident), "findings": findings})
    for name, finding in incident.findings:
        say(f"{domain}: {name} found {finding.rule}" + (finding.place and f" in {finding.place}"))
    saved = f"is in {incident.evidence}" if incident.evidence else f"is lost: {incident.error}"
    paused = ", and paused the VM until it is resumed" if incident.paused else ""
    say(f"{domain}: rolled back{paused}. The evidence {saved}")


def _finish_on_interrupt(controller: "Controller") -> None:
    def interrupted(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        controller.finish()

    signal.signal(signal.SIGINT, interrupted)


def _duration_option(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, type=duration(), metavar="DURATION", help=help)


@click.command()
@domain_argument
@click.option(
    "--with",
    "verifiers",
    multiple=True,
    required=True,
    metavar="VERIFIER",
    help="yara:RULES, secrets:FILE, or another installed one. Repeat it for more.",
)
@click.option(
    "--evidence",
    type=click.Path(file_okay=False),
    callback=_expand_home,
    metavar="FOLDER",
    help="Where findings are saved.  [default: ~/.local/state/specvm/evidence]",
)
@names_option("--exempt", "CHANNEL", "Let the output of this allow channel leave unchecked.")
@click.option(
    "--workers",
    type=int,
    metavar="N",
    help="Processes that check intervals.  [default: one less than the CPUs, up to 4]",
)
@click.option(
    "--ahead",
    type=int,
    metavar="N",
    help="How many unchecked intervals the VM may run ahead of.  [default: 4]",
)
@_duration_option("--interval", "The longest interval.  [default: 100ms]")
@click.option(
    "--epoch-size", type=SIZE, metavar="SIZE", help="The largest interval.  [default: 16M]"
)
@_duration_option("--hold", "How long to wait for the rest of a secret.  [default: 1s]")
@_duration_option("--timeout", "How long a verifier may take for an interval.  [default: 1m]")
def verify(domain: str, verifiers: tuple[str, ...], **settings: Any) -> None:
    """Check all that the VM changes and says, before any of it gets out.

    Ctrl-C checks what is left, and ends verification. If this command ends in any other way,
    the VM waits for the next one.
    """
    loaded = [_load(text) for text in verifiers]
    given = {name: value for name, value in settings.items() if value is not None}
    with open_vm(domain) as vm:
        try:
            controller = vm.verify(loaded, on_incident=lambda each: _tell(domain, each), **given)
        except ValueError as error:
            raise click.UsageError(str(error), click.get_current_context()) from error
    # The monitor is free for others from here on.
    _finish_on_interrupt(controller)
    say(f"{domain}: verifying with {', '.join(each.name for each in loaded)}. Ctrl-C ends it.")
    try:
        ending = controller.run()
    except KeyboardInterrupt:
        say(f"{domain}: the VM waits for 'specvm verify' or 'specvm unverify'")
        raise
    say(f"{domain}: {_ENDINGS[ending]}")
    report({"ending": ending})


@click.command()
@domain_argument
@input_option("since the last clean interval")
def unverify(domain: str, input: Input) -> None:
    """Go back to the last clean interval, and let the VM run on without verifiers."""
    with open_vm(domain) as vm:
        vm.unverify(input=input)


COMMANDS = (verify, unverify)
