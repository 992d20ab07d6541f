# SPDX-License-Identifier: GPL-2.0-or-later
"""QEMUs that have a VM's devices, and wait to become its forks."""

import os
import shutil
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from specvm.errors import DisconnectedError, Error, MonitorError
from specvm.history.command_line import Parent, fork_arguments
from specvm.history.process import SOCKET_NAME, Process
from specvm.locations import TPM_DEVICE
from specvm.ownership import user_by_id
from specvm.qemu import jobs
from specvm.qemu.monitor import Monitor, SocketMonitor

_PREFIX = "specvm-fork-"
_TIMEOUT = 60

# False for none, True for one like the parent's user network, or the name of one of libvirt's.
Network = bool | str


class Shell(Protocol):
    """A QEMU that has been started, however that was done."""

    name: str

    def connect(self) -> Monitor: ...

    def end(self) -> None: ...


@dataclass
class Blank:
    """It waits for a state on the other end of `socket`, and quits if that closes first."""

    shell: Shell
    monitor: Monitor
    socket: socket.socket
    job: int

    def end(self) -> None:
        self.socket.close()
        self.shell.end()
        self.monitor.close()


def wake(shell: Shell) -> Blank:
    ours, theirs = socket.socketpair()
    try:
        monitor = shell.connect()
        return Blank(shell, monitor, ours, jobs.start_with(monitor, "become", theirs))
    except BaseException:
        ours.close()
        theirs.close()
        raise


def process_starter(monitor: SocketMonitor, network: Network) -> Callable[[], Shell]:
    """The parent's QEMU says what to run, so a fork has no more rights than that has."""
    if isinstance(network, str):
        raise Error("only a libvirt domain's fork can join a network by its name")
    start = monitor.execute("query-speculation-start", None)
    uid = monitor.peer_uid()
    if os.geteuid() not in (0, uid):
        raise Error(f"its QEMU belongs to user {uid}. Run this as that user or root")
    disks = [disk for disk in start["disks"] if disk["device"] != TPM_DEVICE]
    tpm = _tpm_version(monitor) if disks != start["disks"] else ""
    parent = Parent(
        arguments=start["arguments"][1:],
        drives=[each["device"] for each in monitor.execute("query-block", None) if each["device"]],
        sizes={disk.get("drive", disk["node"]): disk["size"] for disk in disks},
    )
    folder = Path(start["folder"] if Path(start["folder"]).is_dir() else "/")

    def start_one() -> Shell:
        process = Process(_PREFIX, None if uid == os.geteuid() else user_by_id(uid))
        try:
            words = fork_arguments(parent, len(disks), process.folder, network=network)
            process.start(words, folder, tpm)
        except BaseException:
            process.end()
            raise
        return process

    return start_one


def _tpm_version(monitor: Monitor) -> str:
    if monitor.execute("qom-get", {"path": TPM_DEVICE, "property": "encrypted"}):
        raise Error(
            "its TPM is encrypted, and only libvirt can give a fork's swtpm the key. "
            "Run the VM as a libvirt domain"
        )
    return str(monitor.execute("qom-get", {"path": TPM_DEVICE, "property": "version"}))


def remove_process(path: str) -> bool:
    """End the fork with that socket, or clear up after it. False if it is none."""
    folder = Path(path).absolute().parent
    if Path(path).name != SOCKET_NAME or not folder.name.startswith(_PREFIX):
        return False
    if not folder.is_dir():
        raise Error(f"{path}: there is no such fork. It may have been removed already.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        with suppress(FileNotFoundError, ConnectionRefusedError):
            with suppress(BlockingIOError):
                probe.connect(path)
            probe.close()
            _quit(path)
    # An exiting QEMU removes its sockets meanwhile.
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder)
    return True


def _quit(path: str) -> None:
    monitor = SocketMonitor(path, _TIMEOUT, greeting_timeout=5)
    try:
        with suppress(DisconnectedError):
            monitor.execute("quit", None)
            while monitor.next_event(_TIMEOUT):
                pass
            raise MonitorError(f"{path}: QEMU does not end. Check the storage.")
    finally:
        monitor.close()
