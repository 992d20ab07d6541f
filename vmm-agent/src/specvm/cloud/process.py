# SPDX-License-Identifier: GPL-2.0-or-later
"""The VM's QEMU, which outlives the command that has started it."""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from specvm.cloud.folder import Folder
from specvm.cloud.machine import console_option
from specvm.errors import Error, MonitorError
from specvm.qemu.monitor import SocketMonitor

# In seconds. QEMU may have a large journal to drain, as it starts or ends.
_PATIENCE = 300
_MONITOR_TIMEOUT = 30


def connect(folder: Folder) -> closing[SocketMonitor]:
    """Not for long: another `run` or `stop` waits meanwhile."""
    return closing(SocketMonitor(str(folder.socket("control")), _MONITOR_TIMEOUT))


def find(folder: Folder) -> int | None:
    """The pid, if QEMU runs."""
    with suppress(OSError, ValueError):
        pid = int(folder.pid.read_text())
        # After a crash, another process may have that number.
        words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        if os.fsencode(console_option(folder)) in words:
            return pid
    return None


def last_words(folder: Folder) -> str:
    lines = folder.log.read_text(errors="replace").splitlines()
    return " ".join(lines[-3:]).rstrip(".")


def start(folder: Folder, words: Sequence[str]) -> None:
    """Returns once its monitors answer."""
    with folder.log.open("wb") as log:
        qemu = subprocess.Popen(
            words,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            umask=0o077,
        )
    # Reaps it, in a program that lives longer.
    threading.Thread(target=qemu.wait, daemon=True).start()
    try:
        folder.pid.write_text(f"{qemu.pid}\n")
        deadline = time.monotonic() + _PATIENCE
        while not has_ended(qemu.pid, 0.02):
            with suppress(MonitorError), connect(folder):
                return
            if time.monotonic() > deadline:
                raise Error(f"{folder.name}: QEMU hangs as it starts. Check the storage.")
    except BaseException:
        end(qemu.pid)
        raise
    raise Error(f"{folder.name}: QEMU did not start: {last_words(folder)}.")


def has_ended(pid: int, timeout: float) -> bool:
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        ended = select.poll()
        ended.register(descriptor, select.POLLIN)
        return bool(ended.poll(timeout * 1000))
    finally:
        os.close(descriptor)


def end(pid: int) -> None:
    """SIGTERM is QMP's quit. After SIGKILL, the next start recovers the journal."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        if has_ended(pid, _PATIENCE):
            return
    raise Error(f"QEMU, process {pid}, does not end. Check the storage.")
