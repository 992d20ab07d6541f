# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm stop`: shutting down and removing a fork, or a VM that `specvm run` has made."""

import os
import time
from contextlib import suppress

from specvm.cloud import process
from specvm.cloud.folder import Folder
from specvm.errors import Error, MonitorError
from specvm.history import forks
from specvm.status import parse_status

# Seconds between presses of the power button, which a guest misses while it boots.
_PRESS_INTERVAL = 3


def stop(
    domain: str | os.PathLike[str],
    *,
    remove: bool = False,
    timeout: float = 120,
    uri: str | None = None,
) -> bool:
    """Shut the guest down and end its QEMU. False if its power had to be cut after `timeout`.

    With `remove`, it ends at once, and all its state is deleted. So it is with every fork.
    """
    if not (folder := Folder.of(os.fspath(domain))):
        if forks.remove(domain, uri):
            return True
        raise Error(
            f"{domain}: neither a fork nor a VM of 'specvm run'. Give the name that 'specvm fork' "
            "or 'specvm run' has printed."
        )
    is_clean = True
    with folder.locked():
        if pid := process.find(folder):
            is_clean = remove or _shut_down(folder, pid, timeout)
            if process.find(folder):
                process.end(pid)
        if remove:
            folder.remove()
    return is_clean


def _shut_down(folder: Folder, pid: int, timeout: float) -> bool:
    folder.link_sockets()
    deadline = time.monotonic() + timeout
    while True:
        with suppress(MonitorError):  # QEMU is ending, or hangs
            _press_power_button(folder)
        left = max(deadline - time.monotonic(), 0)
        if process.has_ended(pid, min(left, _PRESS_INTERVAL)):
            return True
        if left <= _PRESS_INTERVAL:
            return False


def _press_power_button(folder: Folder) -> None:
    with process.connect(folder) as monitor:
        for each in parse_status(monitor.execute("query-speculation", None)).open:
            if each.owner == "operator":
                raise Error(
                    f"{folder.domain}: speculation {each.id} is open, and would hold back the "
                    "shutdown. Commit or fail it first."
                )
        if monitor.execute("query-status", None)["status"] == "paused":
            monitor.execute("cont", None)
        monitor.execute("system_powerdown", None)
