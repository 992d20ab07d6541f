# SPDX-License-Identifier: GPL-2.0-or-later
"""Keeps one thread of our own QEMU from going on, as a busy host's scheduler might."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DETACH, _SYSCALL, _SEIZE, _INTERRUPT = 17, 24, 0x4206, 0x4207
_WAIT_FOR_THREADS = 0x40000000
_IOCTL = "16"

_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request: int, thread: int, data: int = 0) -> None:
    if _libc.ptrace(request, thread, None, ctypes.c_long(data)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class TracedThread:
    def __init__(self, id: int) -> None:
        self._id = id

    def run_until_ioctl(self, request: int) -> None:
        """The thread stays stopped, and has not made that call yet."""
        pending = 0
        while True:
            _ptrace(_SYSCALL, self._id, pending)
            stop = os.WSTOPSIG(os.waitpid(self._id, _WAIT_FOR_THREADS)[1])
            pending = 0 if stop == signal.SIGTRAP else stop
            number, *arguments = Path(f"/proc/{self._id}/syscall").read_text().split()
            if number == _IOCTL and int(arguments[1], 16) & 0xFFFFFFFF == request:
                return

    def has_pending_signal(self) -> bool:
        status = Path(f"/proc/{self._id}/status").read_text()
        return int(status.split("SigPnd:")[1].split()[0], 16) != 0


@contextmanager
def stopped(thread: int) -> Iterator[TracedThread]:
    _ptrace(_SEIZE, thread)
    try:
        _ptrace(_INTERRUPT, thread)
        os.waitpid(thread, _WAIT_FOR_THREADS)
        yield TracedThread(thread)
    finally:
        _ptrace(_DETACH, thread)
