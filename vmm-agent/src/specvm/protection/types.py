# SPDX-License-Identifier: GPL-2.0-or-later
"""What `protect` and `switchover` take and return."""

from dataclasses import dataclass

from specvm.replication.session import OnLoss


@dataclass(frozen=True)
class ProtectOptions:
    """`VM.protect` explains these."""

    to: str | None = None
    arbiter: str | None = None
    on_loss: OnLoss | None = None
    link_timeout: float | None = None
    address: str | None = None
    pool: str | None = None
    own_uri: str | None = None
    # `to` is only the caller's way to the peer that the domain knows already.
    same_peer: bool = False
    renew: bool | None = None
    asynchronous: bool | None = None
    max_bandwidth: int | None = None
    # The peer's QEMU had its images until a moment ago.
    peer_just_ran: bool = False


@dataclass(frozen=True)
class Protection:
    """A domain's standby at the libvirt URI `peer`, for which the files `created` were made."""

    peer: str
    session: str
    link: str
    on_loss: str
    arbiter: str | None
    created: tuple[str, ...]
    notes: tuple[str, ...]
    renew: bool = False
    asynchronous: bool = False


@dataclass(frozen=True)
class Switchover:
    """Where the guest now runs, how long it stood still, and its new standby."""

    primary: str
    pause: float
    protection: Protection | None
