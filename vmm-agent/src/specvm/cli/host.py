# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands that are about the host, and not about one VM."""

import click

from specvm.cli import completion
from specvm.cli.common import libvirt_uri, report
from specvm.doctor.finding import Finding


def _describe(finding: Finding) -> str:
    fix = f". {finding.fix}" if finding.fix else ""
    return f"{finding.level:<9}{finding.check + ':':<14}{finding.message}{fix}"


@click.command()
@click.option("--arbiter", metavar="ARBITER", help="Check that this arbiter answers, too.")
def doctor(arbiter: str | None) -> None:
    """Check that this host can run speculative VMs.

    Each problem comes with its fix. The exit status is 1 if there is an error.
    """
    from specvm.doctor.examination import examine

    findings = examine(libvirt_uri(), arbiter)
    healthy = all(finding.level != "error" for finding in findings)
    report({"ok": healthy, "findings": findings}, "\n".join(map(_describe, findings)))
    click.get_current_context().exit(0 if healthy else 1)


@click.command("completion")
@click.argument("shell", type=click.Choice(completion.SHELLS, case_sensitive=False))
def completion_command(shell: str) -> None:
    """Print a shell's script for completion.

    The package and 'make install' put it in place.
    """
    script = completion.script(click.get_current_context().find_root().command, shell)
    report({"script": script}, script)


@click.command("apparmor-hook", hidden=True)
def apparmor_hook() -> None:
    """For libvirt's hook: extend the AppArmor profile of the domain on standard input."""
    from specvm.domains.apparmor import run_hook

    run_hook()


COMMANDS = (doctor, completion_command, apparmor_hook)
