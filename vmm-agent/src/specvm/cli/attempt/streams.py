# SPDX-License-Identifier: GPL-2.0-or-later
"""Our standard streams, as the command's."""

import fcntl
import os
import signal
import sys
import termios
from pathlib import Path
from typing import BinaryIO

from specvm.cli.common import say, wants_json
from specvm.cli.interruption import Interruption
from specvm.guest.command import MOST_INPUT, Listener


def copy_to(stream: BinaryIO, stop: Interruption) -> Listener | None:
    def write(data: bytes) -> None:
        try:
            stream.write(data)
            stream.flush()
        except BrokenPipeError:
            # Later writes, and Python's last flush, must not fail too.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            stop.handle(signal.SIGPIPE, None)

    return None if wants_json() else write


def has_waiting_input() -> bool:
    """Neither reads nor waits: the input may be meant for the script that runs us."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError:  # as for /dev/null
        return False


def read_input() -> bytes:
    if sys.stdin.isatty():
        say("type all of the command's input, then Ctrl-D. It starts only after that.")
    return sys.stdin.buffer.read(MOST_INPUT + 1)
