# SPDX-License-Identifier: GPL-2.0-or-later
"""Control speculative execution of a QEMU virtual machine.

The names listed here are the whole public interface; see docs/python.md.
"""

import importlib
from typing import TYPE_CHECKING

from specvm.errors import (
    ArbiterError,
    CommandError,
    CopyError,
    DomainError,
    Error,
    GuestError,
    GuestTimeoutError,
    MonitorError,
    ReplicationError,
    SupersededError,
    VerifierError,
)
from specvm.qemu.monitor import Event
from specvm.rules import Rule, allow, block, defer
from specvm.status import (
    Channel,
    Coverage,
    Hints,
    Journal,
    Mark,
    Memory,
    Mounts,
    OpenSpeculation,
    Policy,
    Predictions,
    Replication,
    ReplicationCounters,
    Status,
    Supervision,
    SyncProgress,
    Timing,
    Verification,
)
from specvm.vm import VM, Race, Speculation, connect

if TYPE_CHECKING:
    from specvm.cloud.boot import BootError
    from specvm.cloud.start import CloudVM, run
    from specvm.cloud.stop import stop
    from specvm.domains.types import Change, Finding
    from specvm.domains.verbs import check, disable, enable
    from specvm.guest.command import Completed
    from specvm.guest.files import Files
    from specvm.guest.ssh import Ssh
    from specvm.guest.tally import Copied
    from specvm.history.types import History, Point, Raced, Rewound, Schedule
    from specvm.predict.controller import Controller
    from specvm.predict.http_cache import HttpCache
    from specvm.predict.quorum import Quorum
    from specvm.predict.record import Score
    from specvm.predict.resolver import RefusedError, ResolveError, Resolver
    from specvm.protection.evacuation import Evacuation, bring_back, evacuate
    from specvm.protection.survey import coverage
    from specvm.protection.types import Protection, Switchover

# Imported at their first use, since most programs need few of them.
_LATER = {
    "cloud.boot": ("BootError",),
    "cloud.start": ("CloudVM", "run"),
    "cloud.stop": ("stop",),
    "domains.types": ("Change", "Finding"),
    "domains.verbs": ("check", "disable", "enable"),
    "guest.command": ("Completed",),
    "guest.files": ("Files",),
    "guest.ssh": ("Ssh",),
    "guest.tally": ("Copied",),
    "history.types": ("History", "Point", "Raced", "Rewound", "Schedule"),
    "predict.controller": ("Controller",),
    "predict.http_cache": ("HttpCache",),
    "predict.quorum": ("Quorum",),
    "predict.record": ("Score",),
    "predict.resolver": ("RefusedError", "ResolveError", "Resolver"),
    "protection.evacuation": ("Evacuation", "bring_back", "evacuate"),
    "protection.survey": ("coverage",),
    "protection.types": ("Protection", "Switchover"),
}

__all__ = [
    "VM",
    "ArbiterError",
    "BootError",
    "Change",
    "Channel",
    "CloudVM",
    "CommandError",
    "Completed",
    "Controller",
    "Copied",
    "CopyError",
    "Coverage",
    "DomainError",
    "Error",
    "Evacuation",
    "Event",
    "Files",
    "Finding",
    "GuestError",
    "GuestTimeoutError",
    "Hints",
    "History",
    "HttpCache",
    "Journal",
    "Mark",
    "Memory",
    "MonitorError",
    "Mounts",
    "OpenSpeculation",
    "Point",
    "Policy",
    "Predictions",
    "Protection",
    "Quorum",
    "Race",
    "Raced",
    "RefusedError",
    "Replication",
    "ReplicationCounters",
    "ReplicationError",
    "ResolveError",
    "Resolver",
    "Rewound",
    "Rule",
    "Schedule",
    "Score",
    "Speculation",
    "Ssh",
    "Status",
    "SupersededError",
    "Supervision",
    "Switchover",
    "SyncProgress",
    "Timing",
    "Verification",
    "VerifierError",
    "allow",
    "block",
    "bring_back",
    "check",
    "connect",
    "coverage",
    "defer",
    "disable",
    "enable",
    "evacuate",
    "run",
    "stop",
]


if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> object:
        for module, names in _LATER.items():
            if name in names:
                return getattr(importlib.import_module(f"specvm.{module}"), name)
        raise AttributeError(f"module 'specvm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
