# SPDX-License-Identifier: GPL-2.0-or-later
"""A QEMU of our own, with a private folder for its sockets and its log."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from specvm.errors import Error, MonitorError
from specvm.locations import find_qemu
from specvm.ownership import User
from specvm.qemu.bare import as_user
from specvm.qemu.monitor import SocketMonitor

MONITOR_ID = "specvm-qmp"
SOCKET_NAME = "qmp.sock"

_TIMEOUT = 120


class Process:
    """With `user` None, it has this program's rights. A `helper` dies with this thread."""

    def __init__(self, prefix: str, user: User | None = None, *, helper: bool = False) -> None:
        self._launcher = ["setpriv", "--pdeathsig", "KILL"] if helper else []
        # Not /tmp, which may be in RAM, and is cleaned while VMs run.
        self.folder = Path(tempfile.mkdtemp(None, prefix, os.environ.get("TMPDIR") or "/var/tmp"))
        self.folder = self.folder.absolute()
        self.name = str(self.folder / SOCKET_NAME)
        self._user = user
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, arguments: Sequence[str], start_folder: Path = Path()) -> None:
        """Does not wait for QEMU."""
        with (
            socket.socket(socket.AF_UNIX) as listener,
            (self.folder / "qemu.log").open("wb") as log,
            as_user(find_qemu(), self._user, start_folder) as (words, program, options),
        ):
            try:
                listener.bind(self.name)
            except OSError as error:
                raise Error(f"cannot make '{self.name}': {error}. Set a shorter TMPDIR.") from None
            listener.listen()
            if self._user:
                for path in (self.name, log.name, self.folder):
                    os.chown(path, self._user.uid, self._user.gid)
            monitor = f"socket,id={MONITOR_ID},fd={listener.fileno()},server=on,wait=off"
            qmp = ["-chardev", monitor, "-mon", f"{MONITOR_ID},mode=control"]
            self._child = subprocess.Popen(
                [*self._launcher, *words, *arguments, *qmp],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[program, listener.fileno()],
                **{"start_new_session": True, "umask": 0o077, **options},
            )
        # Reaps it, in a program that lives longer.
        threading.Thread(target=self._child.wait, daemon=True).start()

    def connect(self) -> SocketMonitor:
        try:
            return SocketMonitor(self.name, _TIMEOUT)
        except MonitorError:
            raise Error(f"its QEMU did not start: {self.last_words()}") from None

    def last_words(self) -> str:
        lines = (self.folder / "qemu.log").read_text(errors="replace").splitlines()
        return " ".join(lines[-2:]).rstrip(".") or "it has said nothing"

    def end(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
