# SPDX-License-Identifier: GPL-2.0-or-later
"""A TPM on a swtpm of its own."""

import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from lab.machines.devices import Wiring, escape


class Swtpm:
    """A device whose state is in the folder `state`. Each QEMU gets a new swtpm; `end` the last.

    `keys` are swtpm's options for the `passphrase`: "--key", "--migration-key" or both.
    """

    def __init__(
        self,
        state: Path,
        model: str = "tpm-crb",
        version: str = "2.0",
        keys: Sequence[str] = (),
        passphrase: str = "correct horse",
    ) -> None:
        state.mkdir()
        self.state, self.model, self.version = state, model, version
        self.keys, self.passphrase = keys, passphrase
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, folder: Path) -> Path:
        """Returns its control socket, which is in `folder`."""
        self.end()
        control, secret = folder / "swtpm.sock", folder / "swtpm.passphrase"
        control.unlink(missing_ok=True)
        secret.write_text(self.passphrase)
        words = ["--tpmstate", f"dir={self.state}", *["--tpm2"] * (self.version == "2.0")]
        for option in self.keys:
            words += [option, f"pwdfile={secret},mode=aes-256-cbc,kdf=sha512"]
        with socket.socket(socket.AF_UNIX) as listener, (folder / "swtpm.log").open("a") as log:
            listener.bind(str(control))
            listener.listen()
            words += ["--ctrl", f"type=unixio,fd={listener.fileno()}"]
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "swtpm", "socket", *words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
            )
        return control

    def plug(self, wiring: Wiring) -> None:
        wiring.args += ["-chardev", f"socket,id=swtpm,path={escape(self.start(wiring.folder))}"]
        wiring.args += ["-tpmdev", "emulator,id=tpm,chardev=swtpm"]
        wiring.add("-device", {"driver": self.model, "tpmdev": "tpm"})

    def end(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
