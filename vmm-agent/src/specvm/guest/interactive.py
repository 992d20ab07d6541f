# SPDX-License-Identifier: GPL-2.0-or-later
"""Commands that would do nothing without input, and still succeed."""

import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import PurePosixPath

_INTERPRETER = re.compile(r"(a|ba|da|c|tc|k|mk|z|fi)?sh|(python|perl|ruby|node|php|lua)[\d.]*")
# With no others and no script, an interpreter reads its program from the input.
_IDLE_OPTION = re.compile(r"-[eilsuqx]*|--|--(login|noprofile|norc|interactive)")
_SETTING = re.compile(r"\w+=.*|-[EHi]*|--", re.DOTALL)


def awaits_commands(command: Sequence[str]) -> bool:
    """Whether it is a shell or an interpreter that has been given nothing to run."""
    program, *arguments = command
    name = PurePosixPath(program).name
    if name in ("busybox", "env", "sudo"):
        if rest := list(dropwhile(_SETTING.fullmatch, arguments)):
            return rest == ["-s"] or awaits_commands(rest)
        return name == "sudo" and "-i" in arguments
    others = [word for word in arguments if not _IDLE_OPTION.fullmatch(word)]
    if name == "su":
        return len(others) <= 1 and not any(word.startswith("-") for word in others)
    return bool(_INTERPRETER.fullmatch(name)) and not others
