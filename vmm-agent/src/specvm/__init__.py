# SPDX-License-Identifier: GPL-2.0-or-later
"""Control speculative execution of a QEMU virtual machine.

The names listed here are the whole public interface; see docs/python.md.
"""

from specvm.errors import CommandError, Error, MonitorError
from specvm.monitor import Event
from specvm.status import Channel, Journal, Mark, Memory, OpenSpeculation, Status, Timing
from specvm.vm import VM, Speculation, connect

__all__ = [
    "VM",
    "Channel",
    "CommandError",
    "Error",
    "Event",
    "Journal",
    "Mark",
    "Memory",
    "MonitorError",
    "OpenSpeculation",
    "Speculation",
    "Status",
    "Timing",
    "connect",
]
