# SPDX-License-Identifier: GPL-2.0-or-later
"""The specvm command on a terminal, as a user at a keyboard has it."""

import os
import pty
import select
import subprocess
import termios
from contextlib import contextmanager

from lab.host import PATIENCE
from tests.support.specvm_command import SPECVM


class Terminal:
    def __init__(self, ours, process):
        self._ours, self.process, self._unread = ours, process, b""

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, text):
        """What the screen has shown since the last call, up to `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._ours], [], [], PATIENCE)[0], (text, self._unread[-2000:])
            self._unread += os.read(self._ours, 1 << 16)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))

    def is_raw(self):
        return not termios.tcgetattr(self._ours)[3] & termios.ICANON


@contextmanager
def on_terminal(*arguments):
    """Its terminal controls it, so Ctrl-C is a signal unless the command turns that off."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 101))
    words = ["setsid", "--ctty", SPECVM, *map(str, arguments)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(words, env=os.environ | {"TERM": "vt220"}, **streams) as process:
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
