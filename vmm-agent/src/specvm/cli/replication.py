# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands for replication and failover."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import click

from specvm.cli.common import domain_argument, duration, libvirt_uri, open_vm, report
from specvm.cli.progress import sync_progress
from specvm.errors import ShutOffError
from specvm.protection.types import Protection
from specvm.replication.session import OnLoss, check_bandwidth, check_link_timeout
from specvm.units import format_duration, parse_size
from specvm.vm import VM

_ARBITER = "etcd://HOST:PORT,..., etcds://... or a folder on shared storage."

_uri = click.argument("uri")
_tls_creds = click.option("--tls-creds", metavar="ID", help="A tls-creds object of this QEMU.")
_plain_text = click.option(
    "--plain-text", is_flag=True, help="Do without TLS on a network that only you can reach."
)
_arbiter = click.option("--arbiter", metavar="ARBITER", help=f"Claim there first: {_ARBITER}")
_link_timeout = click.option(
    "--link-timeout",
    type=duration(check_link_timeout),
    metavar="DURATION",
    help="A link that is silent for this long is lost.  [default: 1s; 3s with --async]",
)
_max_bandwidth = click.option(
    "--max-bandwidth",
    type=lambda text: check_bandwidth(parse_size(text.strip().removesuffix("/s"))),
    metavar="SIZE",
    help="Bytes a second that a sync may send, as in 50M.  [default: 0, no limit]",
)
_ASYNC = "For a far standby: hold no output, and let it trail by some seconds."


@contextmanager
def _open_peer(peer: str | None) -> Iterator[VM | str | None]:
    if peer is None or "://" in peer:
        yield peer
    else:
        with open_vm(peer) as other:
            yield other


def _refuse_usage(message: str) -> click.UsageError:
    return click.UsageError(message, click.get_current_context())


def _describe(domain: str, protection: Protection) -> str:
    if protection.asynchronous:
        failover = (
            "The standby trails by some seconds, which 'specvm takeover --force' there would lose."
        )
    elif protection.arbiter:
        failover = f"It fails over by itself, with the arbiter {protection.arbiter}."
    else:
        alone = "waits for 'specvm unprotect'" if protection.on_loss == "wait" else "goes on alone"
        failover = (
            f"With no arbiter, failover is 'specvm takeover' there. Without its standby it {alone}."
        )
    return "\n".join(
        [
            *(f"Created {path} at {protection.peer}" for path in protection.created),
            f"{domain} is protected by a standby at {protection.peer}, "
            f"over TLS on {protection.link}.",
            failover,
            *(["Whenever it runs alone, it is protected again."] if protection.renew else []),
            *protection.notes,
        ]
    )


@click.command()
@domain_argument
@click.option("--to", metavar="URI", help="The standby's libvirt host: qemu+ssh://HOST/system.")
@click.option("--arbiter", metavar="ARBITER", help=f"Fail over automatically: {_ARBITER}")
@click.option(
    "--on-loss",
    type=click.Choice(["continue", "wait"]),
    help="What the VM does when it loses its standby and has no arbiter.  [default: continue]",
)
@_link_timeout
@click.option("--address", metavar="HOST[:PORT]", help="The standby's end of the link.")
@click.option("--pool", metavar="NAME", help="The storage pool for the standby's volumes.")
@click.option("--own-uri", metavar="URI", help="This host, as the standby's host reaches it.")
@click.option(
    "--renew/--no-renew",
    default=None,
    help="Protect it again after each failover or restart.  [default: no-renew]",
)
@click.option("--async/--sync", "asynchronous", default=None, help=f"{_ASYNC}  [default: sync]")
@_max_bandwidth
def protect(
    domain: str,
    to: str | None,
    arbiter: str | None,
    on_loss: OnLoss | None,
    link_timeout: float | None,
    address: str | None,
    pool: str | None,
    own_uri: str | None,
    renew: bool | None,
    asynchronous: bool | None,
    max_bandwidth: int | None,
) -> None:
    """Give a running domain a standby on another libvirt host.

    Creates the domain and its volumes there, syncs them over TLS, and starts
    supervision. An option that is left out stays as it was the last time.
    """
    with open_vm(domain) as vm, sync_progress() as progress:
        protection = vm.protect(
            to,
            arbiter=arbiter,
            on_loss=on_loss,
            link_timeout=link_timeout,
            address=address,
            pool=pool,
            own_uri=own_uri,
            renew=renew,
            asynchronous=asynchronous,
            max_bandwidth=max_bandwidth,
            progress=progress,
        )
    report(protection, _describe(domain, protection))


@click.command()
@domain_argument
@_uri
@click.option(
    "--tls-key-file",
    metavar="FILE",
    help="The key that the primary must have. A missing file gets a new one; - is standard input.",
)
@_tls_creds
@click.option("--tls-authz", metavar="ID", help="An authz object that checks the primary's name.")
@_plain_text
def standby(
    domain: str,
    uri: str,
    tls_key_file: str | None,
    tls_creds: str | None,
    tls_authz: str | None,
    plain_text: bool,
) -> None:
    """Listen for a primary at URI, and print that.

    URI is tcp:HOST:PORT or unix:PATH. The VM needs '-incoming defer', and the first
    sync overwrites its disks. An address on a network needs TLS, or --plain-text.
    """
    with open_vm(domain) as vm:
        uri = vm.standby(
            uri,
            tls_key_file=tls_key_file,
            tls_creds=tls_creds,
            tls_authz=tls_authz,
            plain_text=plain_text,
        )
    report({"uri": uri}, uri)


@click.command()
@domain_argument
@_uri
@click.option(
    "--on-loss",
    type=click.Choice(["continue", "wait"]),
    help="What the primary does without its standby.  [default: continue; wait with --arbiter]",
)
@click.option("--arbiter", metavar="ARBITER", help=f"The only one for this session: {_ARBITER}")
@_link_timeout
@click.option(
    "--tls-key-file", metavar="FILE", help="A copy of the standby's; - is standard input."
)
@_tls_creds
@click.option("--tls-hostname", metavar="NAME", help="The name in the standby's certificate.")
@_plain_text
@click.option("--async", "asynchronous", is_flag=True, help=_ASYNC)
@_max_bandwidth
def replicate(
    domain: str,
    uri: str,
    on_loss: OnLoss | None,
    arbiter: str | None,
    link_timeout: float | None,
    tls_key_file: str | None,
    tls_creds: str | None,
    tls_hostname: str | None,
    plain_text: bool,
    asynchronous: bool,
    max_bandwidth: int | None,
) -> None:
    """Sync the standby at URI, and wait until the VM is protected."""
    if arbiter is not None and on_loss == "continue":
        raise _refuse_usage("--arbiter needs --on-loss wait")
    if asynchronous and (arbiter is not None or on_loss == "wait"):
        raise _refuse_usage("With --async nothing waits. Leave out --arbiter and --on-loss")
    with open_vm(domain) as vm, sync_progress() as progress:
        vm.replicate(
            uri,
            on_loss=on_loss or ("continue" if arbiter is None else "wait"),
            link_timeout=link_timeout,
            arbiter=arbiter,
            tls_key_file=tls_key_file,
            tls_creds=tls_creds,
            tls_hostname=tls_hostname,
            plain_text=plain_text,
            asynchronous=asynchronous,
            max_bandwidth=max_bandwidth,
            progress=progress,
        )


@click.command()
@domain_argument
@_arbiter
@click.option(
    "--peer",
    metavar="DOMAIN|URI",
    help="Ask this standby first, and end it. For a protected domain, its other host.",
)
@click.option("--force", is_flag=True, help="Vouch that the other side will never run.")
@click.option("--keep-standby", is_flag=True, help="Keep the standby's domain and volumes.")
def unprotect(
    domain: str, arbiter: str | None, peer: str | None, force: bool, keep_standby: bool
) -> None:
    """Go on without the standby.

    Ends replication, or lets a VM go on that is lost or unconfirmed. A domain that
    'specvm protect' has set up asks its arbiter or its other host first, and deletes
    the standby. Any other VM that has an arbiter needs --arbiter, --peer or --force.
    """
    if arbiter is not None and peer is not None:
        raise _refuse_usage("Give --arbiter or --peer, not both")
    try:
        vm = open_vm(domain)
    except ShutOffError:
        from specvm.protection.survey import unprotect_shut_off

        if not (notes := unprotect_shut_off(domain, libvirt_uri())):
            raise
    else:
        with vm, _open_peer(peer) as other:
            notes = vm.unprotect(
                arbiter=arbiter, peer=other, force=force, keep_standby=keep_standby
            )
    report({"notes": notes}, "\n".join(notes))


@click.command()
@domain_argument
@_arbiter
@click.option("--force", is_flag=True, help="Vouch that the primary does not go on.")
def takeover(domain: str, arbiter: str | None, force: bool) -> None:
    """Run a standby from its last whole epoch.

    A domain that 'specvm protect' has set up asks its arbiter, or else the primary's
    host. With no arbiter, a primary that has not ended must consent. One that is
    merely silent may be running, so that takes --force.
    """
    with open_vm(domain) as vm:
        notes = vm.takeover(arbiter=arbiter, force=force)
    report({"notes": notes}, "\n".join(notes))


@click.command()
@domain_argument
@_arbiter
@click.option(
    "--peer", metavar="DOMAIN|URI", help="The standby. For a protected domain, its other host."
)
@click.option("--no-protect", is_flag=True, help="Do not make the old primary the new standby.")
def switchover(domain: str, arbiter: str | None, peer: str | None, no_protect: bool) -> None:
    """Move a protected VM to its standby, as planned or as a drill.

    The guest stands still for a moment, and keeps its connections. A domain that
    'specvm protect' has set up is then protected in the other direction.
    """
    with open_vm(domain) as vm, _open_peer(peer) as other, sync_progress() as progress:
        done = vm.switchover(other, arbiter=arbiter, protect=not no_protect, progress=progress)
    text = f"{domain} now runs at {done.primary}. It stood still for {format_duration(done.pause)}."
    report(done, f"{text}\n{_describe(domain, done.protection)}" if done.protection else text)


@click.command()
@click.argument("domain", required=False)
@click.option("--all", "everything", is_flag=True, help="All protected domains of the host.")
@click.option("--arbiter", metavar="ARBITER", help=f"{_ARBITER} A protected domain knows its own.")
def supervise(domain: str | None, everything: bool, arbiter: str | None) -> None:
    """Fail over automatically. Run one for each side.

    On a QMP socket, which it keeps to itself, it runs until QEMU exits, and exits with 3
    after ending a QEMU that has lost. For a libvirt domain it runs for as long as that
    is protected, and with --all for ever.
    """
    if everything == (domain is not None):
        raise _refuse_usage("Give DOMAIN or --all")
    if everything and arbiter is not None:
        raise _refuse_usage("With --all, each domain has its own arbiter. Leave out --arbiter")
    logging.basicConfig(format="specvm: %(message)s")
    logging.getLogger("specvm").setLevel(logging.INFO)
    if domain is None or "/" not in domain:
        from specvm.protection import supervision

        supervision.supervise(domain, libvirt_uri(), arbiter)
    elif arbiter is None:
        raise _refuse_usage("A VM on a QMP socket needs --arbiter")
    else:
        with open_vm(domain) as vm:
            vm.supervise(arbiter)


COMMANDS = (protect, unprotect, takeover, switchover, supervise, standby, replicate)
