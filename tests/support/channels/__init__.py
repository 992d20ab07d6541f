# SPDX-License-Identifier: GPL-2.0-or-later
"""The ways in which one process can tell another something, as steps for two actors."""

from tests.support.channels import files, processes, streams, untracked
from tests.support.channels.stage import CHANNELS

__all__ = ["CHANNELS", "files", "processes", "streams", "untracked"]
