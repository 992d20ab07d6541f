# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm evacuate`: switch over every protected VM of a host."""

from contextlib import suppress
from functools import partial

import click

from specvm.cli.common import duration, libvirt_uri, report, say
from specvm.cli.interruption import deferred_signals


def _tell(name: str, remark: str) -> None:
    # A closed terminal must not cut a switchover short.
    with suppress(OSError):
        say(f"{name}: {remark}")


@click.command()
@click.option("--shutdown", is_flag=True, help="Keep no standby here until the host has rebooted.")
@click.option("--back", is_flag=True, help="Bring back the VMs and standbys that have left.")
@click.option(
    "--at-once",
    type=click.IntRange(1, 100),
    default=3,
    show_default=True,
    metavar="N",
    help="How many VMs move at a time.",
)
@click.option(
    "--patience",
    type=duration(),
    default="1m",
    show_default=True,
    metavar="DURATION",
    help="How long to wait for speculations, syncs and backups to end, in all.",
)
def evacuate(shutdown: bool, back: bool, at_once: int, patience: float) -> None:
    """Switch over every protected VM that runs on the host.

    Each keeps its connections, and is protected again with its standby here. The exit status
    is 0 only if no guest runs on the host any more, and nothing has failed.
    """
    from specvm.protection import evacuation

    context = click.get_current_context()
    if shutdown and back:
        raise click.UsageError("Give --shutdown or --back, not both", context)
    move = evacuation.bring_back if back else partial(evacuation.evacuate, shutdown=shutdown)
    with deferred_signals() as stop:
        done = move(libvirt_uri(), at_once=at_once, patience=patience, progress=_tell, cancel=stop)

    count = f"{len(done.moved)} VM{'' if len(done.moved) == 1 else 's'}"
    lines = [f"{count} came back." if back else f"{count} left."]
    lines += [f"{name} is still here: {why}" for name, why in done.stayed.items()]
    lines += [f"{name}: {why}" for name, why in done.problems.items()]
    if not back and not done.stayed:
        lines[0] += " No guest runs on this host."
    report(done, "\n".join(lines))
    if not done.complete:
        context.exit(128 + stop.signal if stop.is_set() else 1)


COMMANDS = (evacuate,)
