# SPDX-License-Identifier: GPL-2.0-or-later
"""Verifiers that misbehave on cue. Workers import this file, so it imports little."""

import os
import signal
import time
from pathlib import Path

from specvm.verify import Verifier


class Tripwire(Verifier):
    """At output with `word`, it leaves its process id in `folder`, and does `action`."""

    def __init__(self, word, action, folder):
        self.word, self.action, self.folder = word.encode(), action, Path(folder)

    def check(self, epoch):
        if any(self.word in bytes(region.data) for region in epoch.output):
            (self.folder / f"{os.getpid()}.tripped").touch()
            if self.action == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.action == "raise":
                raise RuntimeError("tripped")
            if self.action == "answer wrongly":
                return [True]
            while not (self.folder / "go").exists():
                time.sleep(0.02)
        return ()


def tripped(folder):
    return [int(path.stem) for path in folder.glob("*.tripped")]
