# SPDX-License-Identifier: GPL-2.0-or-later
"""What the library raises. Every message is one line that names the VM or the arbiter."""


class Error(Exception):
    """Base of all errors of this package."""


class MonitorError(Error):
    """QEMU cannot be reached or did not answer. A command may still have run."""


class CommandError(Error):
    """QEMU refused a command."""


class DisconnectedError(MonitorError):
    """QEMU closed the connection, as it does when it exits."""


class ShutOffError(MonitorError):
    """The libvirt domain exists, and has no QEMU."""


class ReplicationError(Error):
    """A sync failed, or it is not known to be safe for this side to go on alone."""


class ArbiterError(Error):
    """The arbiter is misnamed or gave no verdict. A claim may still have reached it."""


class SupersededError(Error):
    """The other side has won the session. This one must never run on its present disks."""


class DomainError(Error):
    """A libvirt domain cannot be changed as asked, or libvirt refused."""


class GuestError(Error):
    """The guest cannot be reached, or a command's fate is unknown. Nothing was repeated.

    From `run`, it has the command's output so far.
    """

    stdout = b""
    stderr = b""


class GuestTimeoutError(GuestError):
    """The call's `timeout` has passed. Only a rollback ends the command."""


class CopyError(GuestError):
    """A file could not be read or written, on either side. None is left half written."""


class VerifierError(Error):
    """A verifier has crashed, raised or hung. Nothing that it had yet to check has left."""
