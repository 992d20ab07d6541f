# SPDX-License-Identifier: GPL-2.0-or-later
"""A QEMU of our own, with a private folder for its sockets and its log."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from specvm.errors import Error, MonitorError
from specvm.locations import find_qemu
from specvm.ownership import User
from specvm.qemu.bare import as_user
from specvm.qemu.monitor import SocketMonitor

MONITOR_ID = "specvm-qmp"
SOCKET_NAME = "qmp.sock"
SWTPM_SOCKET = "swtpm.control"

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
        self._children: list[subprocess.Popen[bytes]] = []

    def start(self, arguments: Sequence[str], start_folder: Path = Path(), tpm: str = "") -> None:
        """Does not wait for QEMU. With the version of a `tpm`, a blank one is at SWTPM_SOCKET."""
        with ExitStack() as stack:
            names = [SOCKET_NAME, SWTPM_SOCKET] if tpm else [SOCKET_NAME]
            fds = [stack.enter_context(self._listen(name)).fileno() for name in names]
            log = stack.enter_context((self.folder / "qemu.log").open("wb"))
            if self._user:
                for name in (*names, "qemu.log", "."):
                    os.chown(self.folder / name, self._user.uid, self._user.gid)
            if tpm:
                if not (swtpm := shutil.which("swtpm")):
                    raise Error("it has a TPM, so a fork needs swtpm. Put that on PATH")
                words = ["socket", "--terminate", "--tpmstate", "dir=."]
                words += ["--ctrl", f"type=unixio,fd={fds[1]}", *["--tpm2"] * (tpm == "2.0")]
                self._spawn(Path(swtpm), words, self.folder, fds[1], log)
            monitor = f"socket,id={MONITOR_ID},fd={fds[0]},server=on,wait=off"
            qmp = ["-chardev", monitor, "-mon", f"{MONITOR_ID},mode=control"]
            self._spawn(find_qemu(), [*arguments, *qmp], start_folder, fds[0], log)

    def _listen(self, name: str) -> socket.socket:
        path, listener = str(self.folder / name), socket.socket(socket.AF_UNIX)
        try:
            listener.bind(path)
        except OSError as error:
            listener.close()
            raise Error(f"cannot make '{path}': {error}. Set a shorter TMPDIR.") from None
        listener.listen()
        return listener

    def _spawn(
        self, program: Path, arguments: Sequence[str], folder: Path, fd: int, log: BinaryIO
    ) -> None:
        with as_user(program, self._user, folder) as (words, program_fd, options):
            child = subprocess.Popen(
                [*self._launcher, *words, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[program_fd, fd],
                **{"start_new_session": True, "umask": 0o077, **options},
            )
        self._children.append(child)
        # Reaps it, in a program that lives longer.
        threading.Thread(target=child.wait, daemon=True).start()

    def connect(self) -> SocketMonitor:
        try:
            return SocketMonitor(self.name, _TIMEOUT)
        except MonitorError:
            raise Error(f"its QEMU did not start: {self.last_words()}") from None

    def last_words(self) -> str:
        lines = (self.folder / "qemu.log").read_text(errors="replace").splitlines()
        return " ".join(lines[-2:]).rstrip(".") or "it has said nothing"

    def end(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
