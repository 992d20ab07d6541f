# SPDX-License-Identifier: GPL-2.0-or-later
"""QEMU's jobs on restore points, and the sockets between two QEMUs."""

import socket
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from specvm.errors import Error
from specvm.qemu.monitor import Monitor

# Called about every 50 ms. If it raises, the job goes on all the same.
Meanwhile = Callable[[], object] | None


def start(monitor: Monitor, command: str, arguments: Mapping[str, object]) -> int:
    """Arguments that are None are left out."""
    given = {name: value for name, value in arguments.items() if value is not None}
    return int(monitor.execute(f"speculation-{command}", given)["job"])


def finish(monitor: Monitor, job: int, meanwhile: Meanwhile = None) -> Mapping[str, str]:
    """However long it takes. Raises `CommandError` if the job fails."""
    while not (state := monitor.execute("speculation-await", {"job": job}))["done"]:
        if meanwhile:
            meanwhile()
    return dict(state)


def run(monitor: Monitor, command: str, arguments: Mapping[str, object]) -> Mapping[str, str]:
    return finish(monitor, start(monitor, command, arguments))


def hand_over(monitor: Monitor, end: socket.socket) -> str:
    """Give QEMU the socket for good. Returns the name that it has there."""
    name = f"specvm-{uuid.uuid4().hex}"
    with end:
        monitor.pass_fd(name, end.fileno())
    return name


def start_with(monitor: Monitor, command: str, end: socket.socket, **arguments: object) -> int:
    """Start a job whose argument `fd` is that socket."""
    name = hand_over(monitor, end)
    try:
        return start(monitor, command, {"fd": name, **arguments})
    except BaseException:
        _take_back(monitor, [name])
        raise


def share(
    monitor: Monitor, use: str, ends: Iterable[socket.socket], **source: object
) -> Mapping[str, str]:
    """Send a state of the VM to the QEMUs at the other ends."""
    names: list[str] = []
    try:
        names.extend(hand_over(monitor, end) for end in ends)
        return run(monitor, "share", {"use": use, "fds": names, **source})
    except BaseException:
        _take_back(monitor, names)
        raise


def _take_back(monitor: Monitor, names: Iterable[str]) -> None:
    """A command that is refused may leave them."""
    for name in names:
        with suppress(Error):
            monitor.execute("closefd", {"fdname": name})
