# SPDX-License-Identifier: GPL-2.0-or-later
"""A specvm-qemu without a machine, which runs one command on journals and images."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specvm.errors import Error
from specvm.locations import find_qemu
from specvm.ownership import User

SANDBOX = ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny")
BARE = ("-machine", "none", "-nodefaults", "-no-user-config", "-display", "none", *SANDBOX)


@contextmanager
def as_user(
    emulator: Path, user: User | None, folder: Path
) -> Iterator[tuple[list[str], int, dict[str, Any]]]:
    """The words that run it in `folder`, a descriptor that they need, and options for Popen."""
    options: dict[str, Any] = {}
    if user:
        options = {"user": user.uid, "group": user.gid, "extra_groups": user.groups}
        # That user can take the process over, so it has neither our variables nor our terminal.
        options |= {"env": {}, "start_new_session": True}
    # By descriptor, since the user may not be able to reach the emulator.
    program = os.open(emulator, os.O_PATH)
    try:
        # Python would change the folder before it gives up root's rights.
        yield ["/usr/bin/env", f"--chdir={folder}", f"/proc/self/fd/{program}"], program, options
    finally:
        os.close(program)


@dataclass(frozen=True)
class BareQemu:
    """With `user` None, it has this process's rights. `secrets` has base64 text by object id."""

    user: User | None
    folder: Path = Path("/")
    emulator: Path = field(default_factory=find_qemu)
    timeout: float | None = None
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def execute(
        self, command: str, parameters: Mapping[str, str], arguments: Sequence[str] = ()
    ) -> Any:
        requests = [
            {"execute": "qmp_capabilities"},
            {"execute": command, "arguments": parameters, "id": command},
            {"execute": "quit"},
        ]
        try:
            done, name = self._run(arguments, "\n".join(map(json.dumps, requests)))
        except OSError as error:
            raise Error(f"cannot run {self.emulator}: {error.strerror}") from error
        except subprocess.TimeoutExpired:
            raise Error(f"{self.emulator} ran out of time. Check the storage.") from None

        replies = map(json.loads, done.stdout.splitlines())
        reply = next((each for each in replies if each.get("id") == command), None)
        if done.returncode or reply is None:
            complaint = done.stderr.strip().removeprefix(f"{name}: ")
            raise Error(complaint or f"{self.emulator} ended with status {done.returncode}")
        if "error" in reply:
            raise Error(reply["error"]["desc"])
        return reply["return"]

    def _run(
        self, arguments: Sequence[str], requests: str
    ) -> tuple["subprocess.CompletedProcess[str]", int]:
        """Also returns the name by which QEMU calls itself."""
        with ExitStack() as stack:
            words, program, options = stack.enter_context(
                as_user(self.emulator, self.user, self.folder)
            )
            fds = [program]
            for name, text in self.secrets.items():
                file = stack.enter_context(os.fdopen(os.memfd_create(name), "wb", buffering=0))
                file.write(text)
                fds.append(file.fileno())
                words += ["-object", f"secret,id={name},format=base64,file=/proc/self/fd/{fds[-1]}"]
            done = subprocess.run(
                [*words, *BARE, "-qmp", "stdio", *arguments],
                input=requests,
                cwd="/",
                pass_fds=fds,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
                check=False,
                **options,
            )
        return done, program
