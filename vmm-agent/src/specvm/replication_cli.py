# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands for replication and failover."""

import logging
import sys
from contextlib import nullcontext

import click

from specvm.replication import OnLoss, check_link_timeout
from specvm.report import format_progress
from specvm.status import SyncProgress
from specvm.units import parse_duration
from specvm.vm import connect

_ARBITER = "etcd://HOST:PORT,..., etcds://... or a folder on shared storage."
_ERASE_LINE = "\r\x1b[K"

_domain = click.argument("domain")
_uri = click.argument("uri")
_tls_creds = click.option("--tls-creds", metavar="ID", help="A tls-creds object of this QEMU.")
_arbiter = click.option("--arbiter", metavar="ARBITER", help=f"Claim there first: {_ARBITER}")


def _link_timeout(text: str) -> float:
    return check_link_timeout(parse_duration(text))


def _show(text: str) -> None:
    if sys.stderr.isatty():
        click.echo(_ERASE_LINE + text, nl=False, err=True)


def _show_progress(sync: SyncProgress) -> None:
    _show(f"Syncing: {format_progress(sync)}")


@click.command()
@_domain
@_uri
@_tls_creds
@click.option("--tls-authz", metavar="ID", help="An authz object that checks the primary's name.")
def standby(domain: str, uri: str, tls_creds: str | None, tls_authz: str | None) -> None:
    """Listen for a primary at URI, and print that.

    URI is tcp:HOST:PORT or unix:PATH. The VM needs '-incoming defer', and the first
    sync overwrites its disks.
    """
    with connect(domain) as vm:
        click.echo(vm.standby(uri, tls_creds=tls_creds, tls_authz=tls_authz))


@click.command()
@_domain
@_uri
@click.option(
    "--on-loss",
    type=click.Choice(["continue", "wait"]),
    default="continue",
    show_default=True,
    help="What the primary does without its standby. Automatic failover needs 'wait'.",
)
@click.option(
    "--link-timeout",
    type=_link_timeout,
    metavar="DURATION",
    help="A link that is silent for this long is lost.  [default: 1s]",
)
@_tls_creds
@click.option("--tls-hostname", metavar="NAME", help="The name in the standby's certificate.")
def replicate(
    domain: str,
    uri: str,
    on_loss: OnLoss,
    link_timeout: float | None,
    tls_creds: str | None,
    tls_hostname: str | None,
) -> None:
    """Sync the standby at URI, and wait until the VM is protected."""
    with connect(domain) as vm:
        try:
            vm.replicate(
                uri,
                on_loss=on_loss,
                link_timeout=link_timeout,
                tls_creds=tls_creds,
                tls_hostname=tls_hostname,
                progress=_show_progress,
            )
        finally:
            _show("")


@click.command()
@_domain
@_arbiter
@click.option("--peer", metavar="DOMAIN", help="Ask this standby first, and end it.")
def unprotect(domain: str, arbiter: str | None, peer: str | None) -> None:
    """Go on without the standby.

    Ends replication, or lets a VM go on that is lost or unconfirmed. With neither
    option, you vouch that the other side does not run and never will.
    """
    if arbiter is not None and peer is not None:
        raise click.UsageError("Give --arbiter or --peer, not both", click.get_current_context())
    with connect(domain) as vm, nullcontext() if peer is None else connect(peer) as other:
        vm.unprotect(arbiter=arbiter, peer=other)


@click.command()
@_domain
@_arbiter
def takeover(domain: str, arbiter: str | None) -> None:
    """Run a standby from its last whole epoch.

    Without --arbiter, you vouch that the primary does not go on.
    """
    with connect(domain) as vm:
        vm.takeover(arbiter=arbiter)


@click.command()
@_domain
@click.option("--arbiter", metavar="ARBITER", required=True, help=_ARBITER)
def supervise(domain: str, arbiter: str) -> None:
    """Fail over automatically, until QEMU exits.

    Run one for the primary and one for the standby, with the same arbiter, each on
    a QMP socket of its own. Exits with 3 after ending a QEMU that has lost.
    """
    logging.basicConfig(format="specvm: %(message)s")
    logging.getLogger("specvm").setLevel(logging.INFO)
    with connect(domain) as vm:
        vm.supervise(arbiter)


COMMANDS = (standby, replicate, unprotect, takeover, supervise)
