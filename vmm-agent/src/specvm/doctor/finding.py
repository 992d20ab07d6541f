# SPDX-License-Identifier: GPL-2.0-or-later
"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """An error stops specvm from working; a warning costs speed or one feature."""

    check: str
    level: Literal["ok", "warning", "error"]
    message: str
    fix: str | None = None
