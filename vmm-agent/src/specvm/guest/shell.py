# SPDX-License-Identifier: GPL-2.0-or-later
"""What the scripts that we run in the guest have in common."""

import secrets
from collections.abc import Callable, Sequence

# Runs words with an input in the guest, and returns their exit status; None if they cannot start.
Run = Callable[[Sequence[str], bytes | None], int | None]

BOOT_ID = "/proc/sys/kernel/random/boot_id"

# To restart the agent, systemd kills all that is in its control group.
LEAVE_AGENT = """
for group in /sys/fs/cgroup /sys/fs/cgroup/systemd /sys/fs/cgroup/unified; do
    [ ! -e $group/cgroup.procs ] || echo $$ >$group/cgroup.procs
done 2>/dev/null
"""

_LONGEST_COMPLAINT = 300


def sh(script: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", script, "specvm", *arguments]


def new_name() -> str:
    """For a file in the guest, and hard to guess."""
    return f"specvm-{secrets.token_hex(8)}"


def check_text(text: object) -> str:
    if not isinstance(text, str) or any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise ValueError(f"the guest's agent takes only UTF-8 text without NUL, not {text!r}")
    return text


def complaint(errors: bytes) -> str:
    """The first line of a script's error output, for a message of ours."""
    line = errors.strip().partition(b"\n")[0][:_LONGEST_COMPLAINT].decode(errors="replace")
    return line.removeprefix("specvm: ").rstrip(". \r") or "it gave no reason"
