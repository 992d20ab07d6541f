# SPDX-License-Identifier: GPL-2.0-or-later
"""Control speculative execution of a QEMU virtual machine.

The names listed here are the whole public interface; see docs/python.md.
"""

from specvm.domains import Change, Finding, check, disable, enable
from specvm.errors import (
    ArbiterError,
    CommandError,
    DomainError,
    Error,
    GuestError,
    MonitorError,
    ReplicationError,
    SupersededError,
)
from specvm.guest.command import Completed
from specvm.monitor import Event
from specvm.pairs import Protection, Switchover
from specvm.status import (
    Channel,
    Hints,
    Journal,
    Mark,
    Memory,
    Mounts,
    OpenSpeculation,
    Replication,
    ReplicationCounters,
    Status,
    Supervision,
    SyncProgress,
    Timing,
)
from specvm.vm import VM, Speculation, connect

__all__ = [
    "VM",
    "ArbiterError",
    "Change",
    "Channel",
    "CommandError",
    "Completed",
    "DomainError",
    "Error",
    "Event",
    "Finding",
    "GuestError",
    "Hints",
    "Journal",
    "Mark",
    "Memory",
    "MonitorError",
    "Mounts",
    "OpenSpeculation",
    "Protection",
    "Replication",
    "ReplicationCounters",
    "ReplicationError",
    "Speculation",
    "Status",
    "SupersededError",
    "Supervision",
    "Switchover",
    "SyncProgress",
    "Timing",
    "check",
    "connect",
    "disable",
    "enable",
]
