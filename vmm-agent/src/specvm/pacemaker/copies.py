# SPDX-License-Identifier: GPL-2.0-or-later
"""What one host has of the VM, as its QEMU says, or else the file that QEMU has left."""

from dataclasses import dataclass
from enum import Enum, auto

from specvm.protection.peer import Peer
from specvm.status import Replication


class Kind(Enum):
    NONE = auto()
    # A QEMU that has the guest, with or without a standby.
    GUEST = auto()
    # A synced standby.
    STANDBY = auto()
    # Disks on which the guest last ran alone.
    FREE = auto()
    # Disks of a primary, whose standby may have taken over.
    WAS_PRIMARY = auto()
    # A standby that cannot take over yet, or any more.
    UNSYNCED = auto()
    # Disks of a standby whose QEMU has ended.
    WAS_STANDBY = auto()


STANDBY_KINDS = (Kind.STANDBY, Kind.UNSYNCED, Kind.WAS_STANDBY)


@dataclass(frozen=True)
class Copy:
    """`session` is None for a copy that is in none."""

    kind: Kind
    session: str | None = None
    live: Replication | None = None

    @property
    def state(self) -> str | None:
        return self.live.state if self.live else None

    @property
    def waits(self) -> bool:
        """Whether it is in a session whose primary does not go on unasked."""
        return bool(self.session and self.live and self.live.on_loss == "wait")

    @property
    def is_linked(self) -> bool:
        return bool(self.session and self.live and self.live.link == "up")


def read_copy(host: Peer) -> Copy:
    # `protect` defines a new standby only once that is one.
    if host.domain is None or not host.domain.isPersistent():
        return Copy(Kind.NONE)
    now = host.replication()
    if now is None:
        file = host.pair_file()
        return Copy(_former(file.role), file.session) if file else Copy(Kind.FREE)
    if now.state == "standby":
        return Copy(Kind.STANDBY if now.synced else Kind.UNSYNCED, now.session, now)
    if now.state in ("unconfirmed", "deposed"):
        return Copy(_former(now.role), now.session, now)
    return Copy(Kind.GUEST, None if now.state == "off" else now.session, now)


def _former(role: str | None) -> Kind:
    return Kind.WAS_STANDBY if role == "standby" else Kind.WAS_PRIMARY
