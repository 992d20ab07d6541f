# SPDX-License-Identifier: GPL-2.0-or-later
"""Two lines in the system's log for each attempt, so that one that is killed has its first.

A log is kept long and read by many, and no rule can tell a password from another argument.
So arguments are left out unless they are asked for, and variables, input and output always.
"""

import json
import os
import pwd
import re
import secrets
import shlex
import syslog
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click

from specvm.cli.attempt.plan import Plan
from specvm.cli.common import libvirt_uri

# Some daemons drop a longer line, or what follows in it.
_LONGEST_VALUE = 1000


@dataclass
class Entry:
    """Whoever decides the attempt says how. Otherwise an error has ended it."""

    outcome: str = "error"


@contextmanager
def logged(
    domain: str, plans: Sequence[Plan], ssh: str | None, *, arguments: bool
) -> Iterator[Entry]:
    fields = {
        "id": secrets.token_hex(4),
        "user": _name_of(os.getuid()),
        "login": _login(),
        "domain": domain,
        # Its parameters may name credentials.
        "host": (libvirt_uri() or "").partition("?")[0] or None,
        "ssh": ssh,
        "as": plans[0].setting.user,
    }
    command = " ::: ".join(_describe(plan.command, arguments) for plan in plans)
    entry, started, status = Entry(), time.monotonic(), 1
    _write("began", {**fields, "command": command})
    try:
        yield entry
        status = 0
    except click.exceptions.Exit as error:
        status = error.exit_code
        raise
    finally:
        seconds = round(time.monotonic() - started, 3)
        ending = {"outcome": entry.outcome, "status": status, "seconds": seconds}
        _write("ended", {**fields, **ending, "command": command})


def _describe(words: Sequence[str], arguments: bool) -> str:
    if not words:
        return "a login shell"
    if arguments:
        return shlex.join(words)
    # A first word may be a whole command line, or set a variable.
    program = re.split(r"[^\w./+-]", words[0], maxsplit=1)[0]
    rest = len(words) - (program == words[0])
    return f"{program} (+{rest})" if rest else program


def _name_of(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _login() -> str | None:
    """Who has logged in, before any su or sudo."""
    with suppress(OSError, ValueError):
        if (uid := int(Path("/proc/self/loginuid").read_text())) != 2**32 - 1:
            return _name_of(uid)
    return os.environ.get("SUDO_USER")


def _write(event: str, fields: Mapping[str, object]) -> None:
    """As JSON, no value can begin another field or line."""
    pairs = (
        f"{key}={json.dumps(value[:_LONGEST_VALUE] if isinstance(value, str) else value)}"
        for key, value in fields.items()
        if value is not None
    )
    syslog.openlog("specvm", syslog.LOG_PID, syslog.LOG_AUTHPRIV)
    syslog.syslog(syslog.LOG_NOTICE, f"try {event}: {' '.join(pairs)}")
