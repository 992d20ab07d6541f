# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands that only look: status, top and metrics."""

import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress

import click

from specvm.cli.common import domain_argument, duration, libvirt_uri, open_vm, report, wants_json
from specvm.cli.completion import complete_domain
from specvm.cli.status_text import format_coverage, format_status
from specvm.errors import Error, ShutOffError
from specvm.vm import query_status
from specvm.watch.watcher import Sample, Watcher, find_exposure

_domains = click.argument(
    "domains", nargs=-1, metavar="[DOMAIN]...", shell_complete=complete_domain
)


def _check_interval(seconds: float) -> float:
    if not 0.1 <= seconds <= 3600:
        raise ValueError(f"an interval must be from 100 ms to 1 hour, not {seconds:g} s")
    return seconds


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not (port.isdecimal() and len(port) <= 5 and int(port) < 65536):
        raise ValueError(f"{text!r} is not [HOST:]PORT, such as 9477, 0.0.0.0:9477 or [::]:9477")
    return host.strip("[]") or "127.0.0.1", int(port)


def _end_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@click.command()
@domain_argument
def status(domain: str) -> None:
    """Show what is open, what is held, and why.

    With --json, print the reply to query-speculation. A domain that 'specvm protect' has
    set up also tells whether it is protected now, even while it is shut off.
    """
    try:
        with open_vm(domain) as vm:
            reply, now = query_status(vm)
            report(reply, format_status(now))
    except ShutOffError:
        if (exposure := find_exposure(domain, libvirt_uri())) is None:
            raise
        report(exposure.as_json(), format_coverage(exposure))


def _rounds(watcher: Watcher, count: int | None) -> Iterator[list[Sample]]:
    """Only the first can fail. Later, a VM or libvirtd may be restarting."""
    first = watcher.sample()
    if first and first[0].error and all(each.error for each in first):
        raise Error(first[0].error)
    yield first
    for _ in itertools.islice(itertools.count(), count and count - 1):
        try:
            yield watcher.sample()
        except Error as error:
            yield [Sample(libvirt_uri() or "libvirt", error=str(error))]


@click.command()
@_domains
@click.option(
    "-d",
    "--interval",
    type=duration(_check_interval),
    default="1s",
    show_default=True,
    metavar="DURATION",
    help="The time between updates.",
)
@click.option(
    "-n", "--count", type=click.IntRange(1, 2**31), metavar="N", help="Print N updates, and end."
)
def top(domains: tuple[str, ...], interval: float, count: int | None) -> None:
    """Watch what is held, for how long, and by which source.

    Without a DOMAIN, it watches all speculative domains that run or should be protected.
    Into a pipe, it prints one update after another.
    """
    from specvm.cli.top import format_samples, full_screen

    _end_on_sigterm()
    with closing(Watcher(domains, libvirt_uri())) as watcher, suppress(KeyboardInterrupt):
        rounds = _rounds(watcher, count)
        is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        if is_terminal and not count and not wants_json():
            first = next(rounds)
            with full_screen() as screen:
                screen.show(format_samples(first))
                while screen.wait(interval):
                    screen.show(format_samples(next(rounds)))
            return
        for number, samples in enumerate(rounds, start=1):
            replies = {each.name: each.reply or {"error": each.error} for each in samples}
            report({"time": time.time(), "domains": replies}, format_samples(samples))
            if number != count:
                click.echo("" if wants_json() else "\n", nl=False)
                time.sleep(interval)


@click.command()
@_domains
@click.option(
    "--listen",
    type=_address,
    metavar="[HOST:]PORT",
    help="Serve them over HTTP, without a login. HOST is 127.0.0.1 by default.",
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Replace FILE atomically, for node_exporter's textfile collector.",
)
def metrics(domains: tuple[str, ...], listen: tuple[str, int] | None, output: str | None) -> None:
    """Print or serve Prometheus metrics.

    Without a DOMAIN, they cover all speculative domains that run or should be protected.
    """
    import prometheus_client

    from specvm.watch.metrics import registry

    if listen and output:
        raise click.UsageError("Give --listen or --output, not both", click.get_current_context())
    with closing(Watcher(domains, libvirt_uri(), points=True)) as watcher:
        source = registry(watcher, lists_domains=not domains)
        if listen:
            _end_on_sigterm()
            try:
                server, thread = prometheus_client.start_http_server(listen[1], listen[0], source)
            except (OSError, UnicodeError) as error:
                raise Error(
                    f"cannot listen on {listen[0]}:{listen[1]}: "
                    f"{getattr(error, 'strerror', error)}. Give another --listen."
                ) from None
            host = f"[{listen[0]}]" if ":" in listen[0] else listen[0]
            url = f"http://{host}:{server.server_port}/metrics"
            with suppress(KeyboardInterrupt):
                report({"url": url}, url)
                thread.join()
        elif output:
            try:
                prometheus_client.write_to_textfile(output, source)
            except OSError as error:
                raise Error(
                    f"cannot write '{output}': {error.strerror}. Name a file in a writable folder."
                ) from None
        elif wants_json():
            points = [point for family in source.collect() for point in family.samples]
            fields = [{"name": p.name, "labels": p.labels, "value": p.value} for p in points]
            report({"metrics": fields})
        else:
            click.echo(prometheus_client.generate_latest(source), nl=False)


COMMANDS = (status, top, metrics)
