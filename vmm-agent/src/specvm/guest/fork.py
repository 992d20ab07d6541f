# SPDX-License-Identifier: GPL-2.0-or-later
"""New randomness for a fork whose kernel cannot tell that it is one."""

from contextlib import suppress

from specvm.errors import GuestError
from specvm.guest.command import Command, Outputs
from specvm.guest.lookout import Guard
from specvm.guest.port import Port
from specvm.guest.reseed import has_generation_id
from specvm.guest.setting import Setting
from specvm.qemu.monitor import Monitor

_TIMEOUT = 60


def reseed_fork(monitor: Monitor) -> None:
    """Every command reseeds the guest first. This is for the programs that run there already."""
    if has_generation_id(monitor):
        return
    with suppress(GuestError), Outputs(None, None) as outputs:
        if Port(monitor).is_open_in_guest():
            guard = Guard(monitor, (), _TIMEOUT, None, _TIMEOUT)
            Command(guard, outputs).run(["true"], None, Setting(None, None, None))
