# SPDX-License-Identifier: GPL-2.0-or-later
"""The command that ends a VM which specvm has started."""

import click

from specvm.cli.common import domain_argument, duration, libvirt_uri, report, say


@click.command()
@domain_argument
@click.option(
    "--remove", is_flag=True, help="End it at once, and delete its disk and all its state."
)
@click.option(
    "--timeout",
    type=duration(),
    default="2m",
    show_default=True,
    metavar="DURATION",
    help="Cut the power if the guest has not shut down after this long.",
)
def stop(domain: str, remove: bool, timeout: float) -> None:
    """Shut down a VM that 'specvm run' has started, or remove a fork."""
    from specvm.cloud.stop import stop as stop_cloud_vm

    is_clean = stop_cloud_vm(domain, remove=remove, timeout=timeout, uri=libvirt_uri())
    if not is_clean:
        say(f"{domain}: the guest did not shut down in time, so its power was cut")
    report({"clean": is_clean})


COMMANDS = (stop,)
