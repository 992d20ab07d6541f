# SPDX-License-Identifier: GPL-2.0-or-later
"""The command that boots a cloud image."""

import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from specvm.cli.common import SIZE, duration, report, say

_LOG_INTERVAL = 10.0


@contextmanager
def _boot_progress() -> Iterator[Callable[[str], None]]:
    """One line that changes on a terminal, and else a line now and then for a log."""
    began = logged = time.monotonic()

    def describe(line: str) -> str:
        return f"Booting, {time.monotonic() - began:.0f} s: {line}"

    def log(line: str) -> None:
        nonlocal logged
        if time.monotonic() > logged + _LOG_INTERVAL:
            logged = time.monotonic()
            click.echo(describe(line), err=True)

    if not sys.stderr.isatty():
        yield log
        return

    from rich import console, live, text

    status = live.Live(console=console.Console(stderr=True), auto_refresh=False, transient=True)

    def show(line: str) -> None:
        status.start()
        status.update(text.Text(describe(line), no_wrap=True, overflow="ellipsis"), refresh=True)

    try:
        yield show
    finally:
        status.stop()


@click.command()
@click.argument("image", type=click.Path(readable=False))
@click.option("--name", metavar="NAME", help="The VM's name.  [default: that of IMAGE]")
@click.option("--memory", type=SIZE, metavar="SIZE", help="The guest's RAM.  [default: 2G]")
@click.option("--cpus", type=int, metavar="N", help="The number of vCPUs.  [default: 2]")
@click.option("--disk-size", type=SIZE, metavar="SIZE", help="It can only grow.  [default: 20G]")
@click.option(
    "--forward",
    multiple=True,
    metavar="HOST:GUEST",
    help="Forward a port of 127.0.0.1 to the guest: 8080:80, 5353:53/udp. Repeat it for more; "
    "'none' ends all.",
)
@click.option("--uefi/--bios", default=None, help="The firmware.  [default: bios]")
@click.option(
    "--offline/--online",
    default=None,
    help="Whether the guest is cut off from this host and its networks.  [default: online]",
)
@click.option("--tcg", is_flag=True, help="Emulate the CPU this time, even if there is KVM.")
@click.option(
    "--timeout",
    type=duration(),
    default="15m",
    show_default=True,
    metavar="DURATION",
    help="Give up if the guest is not ready after this long.",
)
def run(image: str, forward: tuple[str, ...], **options: Any) -> None:
    """Boot a cloud image, and print its DOMAIN once it is ready.

    IMAGE is a qcow2 or raw disk with cloud-init, such as Debian's or Ubuntu's, and is never
    changed. Run it again to get the same VM back, with the settings that it last had.
    """
    from specvm.cloud import boot, start

    # So that a VM which is half made does not stay.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    ports = [each for each in forward if each != "none"] if forward else None
    try:
        with _boot_progress() as show:
            vm = start.run(image, forward=ports, on_note=say, on_console=show, **options)
    except ValueError as error:
        raise click.UsageError(str(error), click.get_current_context()) from None
    except boot.BootError as error:
        for line in error.console:
            click.echo(f"  | {line}", err=True)
        raise
    say(f"{vm.name} is ready. To log in: {shlex.join(vm.ssh)}")
    report(vm, vm.domain)


COMMANDS = (run,)
