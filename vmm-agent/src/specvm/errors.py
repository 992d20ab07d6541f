# SPDX-License-Identifier: GPL-2.0-or-later
"""What the library raises. Every message is one line that names the VM."""


class Error(Exception):
    """Base of all errors of this package."""


class MonitorError(Error):
    """QEMU cannot be reached or did not answer. A command may still have run."""


class CommandError(Error):
    """QEMU refused a command."""
