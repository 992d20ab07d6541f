# SPDX-License-Identifier: GPL-2.0-or-later
"""The folder, the environment and the user that a command starts with."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from specvm.guest.lookout import Guard
from specvm.guest.shell import Run, check_text, sh

_NO_USER, _NO_FOLDER = 101, 102
_CHECK = f"""
[ -z "$1" ] || id -u -- "$1" || exit {_NO_USER}
[ -z "$2" ] || [ -d "$2" ] || exit {_NO_FOLDER}
"""


class Setting:
    def __init__(
        self,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> None:
        self.cwd = None if cwd is None else check_text(os.fspath(cwd))
        self.env = dict(env or {})
        self.user = user
        if self.cwd == "":
            raise ValueError("the folder to start in has an empty name. Give its path")
        for name, value in self.env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", check_text(name)):
                raise ValueError(f"{name!r} cannot name a variable. Use letters, digits and _")
            check_text(value)
        if user is not None and not re.fullmatch(r"(?!-|\d+$)[^:\n]+", check_text(user)):
            raise ValueError(f"{user!r} is no user's name. Give one that the guest knows")

    def __bool__(self) -> bool:
        return bool(self.cwd or self.env or self.user)

    def apply(self, command: Sequence[str]) -> list[str]:
        """Words that run `command` so. For another user, root must run them."""
        if not self:
            return list(command)
        steps = [f"export {name}={shlex.quote(value)}" for name, value in self.env.items()]
        if self.cwd:
            # With "./", neither "-" nor CDPATH means anything to cd.
            path = self.cwd if self.cwd.startswith("/") else f"./{self.cwd}"
            steps.insert(0, f"cd {shlex.quote(path)} || exit 126")
        shell, *arguments = sh("; ".join([*steps, 'exec "$@"']), *command)
        # The user's own shell may be nologin.
        return [*(["su", "-s", shell, "--", self.user] if self.user else [shell]), *arguments]

    def check(self, guard: Guard, run: Run) -> None:
        """So that a slip of the caller's is not taken for a failure of the command."""
        status = run(sh(_CHECK, self.user or "", self.cwd or ""), None) if self else 0
        if status == _NO_USER:
            raise guard.error(f"the guest has no user '{self.user}'", "Name one that it has")
        if status == _NO_FOLDER:
            raise guard.error(f"the guest has no folder '{self.cwd}'", "Name one that it has")
        if status != 0:
            raise guard.error("the guest has no /bin/sh", "Give no folder, variable or user")
