# SPDX-License-Identifier: GPL-2.0-or-later
"""The right time and new randomness for a guest that goes on from a restore point."""

import time
from contextlib import closing, suppress

from specvm.errors import GuestError
from specvm.guest.command import Command, Outputs
from specvm.guest.conversation import Conversation, find_port
from specvm.guest.lookout import Guard
from specvm.guest.reseed import has_generation_id
from specvm.guest.setting import Setting
from specvm.qemu.monitor import Monitor

_TIMEOUT = 30
_LAG = {"path": "/machine", "property": "speculation-clock-lag"}
# Under TCG, QEMU makes up for a lag in steps. This much takes it a few tenths of a second.
_SHORT_LAG_NS = 5 * 10**9
# Seconds without a step, as when the guest is paused or takes no interrupts.
_STANDSTILL = 0.5


def refresh(monitor: Monitor) -> bool:
    """Returns whether the guest has been reseeded."""
    set_clock(monitor)
    if has_generation_id(monitor):
        return True
    # Every command reseeds the guest first. This one is for the programs that run already.
    with suppress(GuestError), Outputs(None, None) as outputs:
        Command(_guard(monitor), outputs).run(["true"], None, Setting(None, None, None))
        return True
    return False


def set_clock(monitor: Monitor) -> None:
    """If the guest lets us: QEMU's own way needs no agent, but is slower."""
    lag = monitor.execute("qom-get", _LAG)
    if lag > _SHORT_LAG_NS:
        with suppress(GuestError):
            guard = _guard(monitor)
            _Clock(guard, find_port(monitor, guard.before, speculating=False)).set()
        return
    moved_at = time.monotonic()
    while lag and time.monotonic() - moved_at < _STANDSTILL:
        time.sleep(0.002)
        before, lag = lag, monitor.execute("qom-get", _LAG)
        moved_at = time.monotonic() if lag < before else moved_at


def _guard(monitor: Monitor) -> Guard:
    return Guard(monitor, (), _TIMEOUT, None, _TIMEOUT)


class _Clock(Conversation):
    def set(self) -> None:
        with closing(self._open()) as self._agent:
            self._await_answer()
            # Once to see that it can be done, before QEMU gives up its own way.
            self._set_time()
            self._lookout.monitor.execute("qom-set", {**_LAG, "value": 0})
            self._set_time()

    def _set_time(self) -> None:
        try:
            self._call("guest-set-time", {"time": time.time_ns()})
        except GuestError as error:
            # That comes after the system's time has been set.
            if "hwclock" not in str(error):
                raise
