# SPDX-License-Identifier: GPL-2.0-or-later
"""Keeps `specvm verify` running wherever the VM does, as a service manager would."""

from contextlib import suppress

import specvm
from lab.host import LabError
from tests.soak.crew import Crew
from tests.soak.site import Side, Site

_INTERVAL = 2.0


def keep_verified(site: Site, crew: Crew) -> None:
    while True:
        for side in site.sides:
            # The host may die at any moment.
            with suppress(specvm.Error, LabError, OSError):
                _look_after(side)
        crew.sleep(_INTERVAL)


def _look_after(side: Side) -> None:
    with side.connect() as vm:
        status = vm.status()
        if status.replication.state not in ("off", "syncing", "protected"):
            return
        if not status.verification or not status.verification.controller:
            side.start_verifier()
        # A finding that recurs pauses the VM, until the speculation that caused it has failed.
        elif not status.open and vm.qmp("query-status")["status"] == "paused":
            vm.qmp("cont")
