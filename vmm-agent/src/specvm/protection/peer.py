# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain on the other host of its pair, whether it runs there or not."""

import configparser
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

import libvirt

from specvm.errors import Error, MonitorError, ReplicationError, SupersededError
from specvm.locations import REPLICA_SUFFIX
from specvm.replication.session import query
from specvm.status import Replication
from specvm.virt.connection import (
    CONNECT_TIMEOUT,
    disconnect,
    explained,
    find_domain,
    open_connection,
)
from specvm.virt.document import Element, definition
from specvm.virt.files import read_file
from specvm.virt.monitor import LibvirtMonitor
from specvm.virt.settings import read_settings

# The states in which QEMU does not let the guest be heard.
FENCED = ("standby", "unconfirmed", "deposed", "lost")

_COMMAND_TIMEOUT = 60
_LONGEST_PAIR_FILE = 4096
# How long libvirt may take to notice that QEMU has exited.
_EXIT_TIME = 5.0
_POLL_INTERVAL = 0.1


@dataclass(frozen=True)
class PairFile:
    """The file beside the journal that keeps a restart from running."""

    role: str
    session: str


def pair_file_path(root: Element) -> str | None:
    settings = read_settings(root)
    return f"{settings.journal}{REPLICA_SUFFIX}" if settings and settings.journal else None


class Side(LibvirtMonitor):
    """Both sides have one name, so errors need a label that tells them apart."""

    def __init__(self, uuid: str, uri: str | None, label: str) -> None:
        try:
            super().__init__(uuid, uri, _COMMAND_TIMEOUT)
        except MonitorError as error:
            raise MonitorError(str(error).replace(uuid, label, 1)) from error
        self._name = label


class Named(Protocol):
    """Our own side, which need not be running."""

    @property
    def name(self) -> str: ...

    @property
    def domain(self) -> libvirt.virDomain: ...


class Peer:
    """`domain` is None if that host does not have it."""

    def __init__(self, connection: libvirt.virConnect, uri: str, ours: Named) -> None:
        self.connection = connection
        self.uri = uri
        self.name = f"{ours.name} at {uri}"
        self._uuid = str(ours.domain.UUIDString())
        self.domain = find_domain(connection, self._uuid)

    def is_running(self) -> bool:
        return self.domain is not None and bool(self.domain.isActive())

    def monitor(self) -> closing[LibvirtMonitor]:
        return closing(Side(self._uuid, self.uri, self.name))

    def replication(self) -> Replication | None:
        """None if it is not running. Its supervisor may end it at any moment."""
        deadline = time.monotonic() + _EXIT_TIME
        while self.is_running():
            try:
                with self.monitor() as monitor:
                    return query(monitor)
            except MonitorError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL_INTERVAL)
        return None

    def pair_file(self) -> PairFile | None:
        path = None if self.domain is None else pair_file_path(definition(self.domain))
        content = read_file(self.connection, path, _LONGEST_PAIR_FILE) if path else None
        if content is None:
            return None
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_string(content.decode(errors="replace"))
            return PairFile(parser.get("specvm", "role"), parser.get("specvm", "session"))
        except configparser.Error:
            raise ReplicationError(
                f"{self.name}: '{path}' is damaged. See which side has the newer disks."
            ) from None

    def is_free(self) -> bool:
        """Whether the guest runs there, or would at the next start."""
        if theirs := self.replication():
            return theirs.state not in FENCED
        return self.domain is not None and self.pair_file() is None

    def destroy(self) -> None:
        try:
            if self.domain is not None:
                self.domain.destroy()
        except libvirt.libvirtError:
            # Its supervisor may have been quicker.
            self.domain = find_domain(self.connection, self._uuid)
            if self.is_running():
                raise

    def check_was_standby(self, ours: LibvirtMonitor, now: Replication) -> None:
        """Fail unless it is certain that this side has not gone on since session `now`."""
        if theirs := self.replication():
            went_on = theirs.state not in FENCED or theirs.role != "standby"
            session = theirs.session
        else:
            pair_file = self.pair_file()
            went_on = self.domain is not None and (not pair_file or pair_file.role != "standby")
            session = pair_file.session if pair_file else None
        if went_on:
            raise SupersededError(
                f"{ours.name}: the VM has gone on at {self.uri}, so this side's images need a "
                "new sync. Protect the VM from there."
            )
        if session != now.session:
            raise ReplicationError(
                f"{ours.name}: {self.uri} does not have the standby of session {now.session}, so "
                "the VM may have gone on elsewhere. If it has not, unprotect with --force."
            )


@contextmanager
def open_peer(ours: Named, uri: str | None, timeout: float = CONNECT_TIMEOUT) -> Iterator[Peer]:
    if not uri:
        raise ReplicationError(f"{ours.name}: its other host is not known. Name it with --peer.")
    try:
        connection = open_connection(uri, timeout)
    except Error as error:
        raise MonitorError(f"{ours.name}: {error}") from error
    try:
        with explained(f"{ours.name} at {uri}"):
            yield Peer(connection, uri, ours)
    finally:
        disconnect(connection)
