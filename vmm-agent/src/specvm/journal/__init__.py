# SPDX-License-Identifier: GPL-2.0-or-later
"""Inspect, recover or discard the journal of a VM that is not running.

specvm-qemu does the reading and writing, with the rights of the journal's owner.
"""

from specvm.journal.discarding import discard
from specvm.journal.inspection import JournalDisk, JournalFile, inspect
from specvm.journal.recovery import recover

__all__ = ["JournalDisk", "JournalFile", "discard", "inspect", "recover"]
