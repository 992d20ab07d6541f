# SPDX-License-Identifier: GPL-2.0-or-later
"""Connections to libvirt, and its errors as ours."""

import functools
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar
from urllib.parse import urlsplit

import libvirt

from specvm.errors import DomainError, Error, MonitorError

T = TypeVar("T")

CONNECT_TIMEOUT = 30

# A daemon that misses this many probes, this many seconds apart, is gone.
_KEEPALIVE_INTERVAL = 5
_KEEPALIVE_COUNT = 5


@functools.cache
def _start_event_loop() -> None:
    """Events and keepalives need it, from before the first connection."""

    def run() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    # By default, libvirt also prints each error that it raises.
    libvirt.registerErrorHandler(lambda *_: None, None)
    libvirt.virEventRegisterDefaultImpl()
    threading.Thread(target=run, name="libvirt-events", daemon=True).start()


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raise TimeoutError if `call` takes longer. libvirt's own calls cannot be interrupted."""
    outcome: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put((call(),))
        except BaseException as error:  # noqa: BLE001 - raised again in the caller's thread
            outcome.put(error)

    threading.Thread(target=run, name="libvirt-call", daemon=True).start()
    try:
        result = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(result, BaseException):
        raise result
    return result[0]


def reason(error: libvirt.libvirtError) -> str:
    """libvirt's message on one line, without a full stop."""
    return " ".join(str(error).split()).removeprefix("internal error: ").rstrip(".")


@contextmanager
def explained(what: str, fix: str = "", kind: type[Error] = DomainError) -> Iterator[None]:
    """Turn libvirt's errors into "what: reason. fix"."""
    try:
        yield
    except libvirt.libvirtError as error:
        raise kind(f"{what}: {reason(error)}. {fix}".rstrip()) from error


def open_connection(uri: str | None, timeout: float = CONNECT_TIMEOUT) -> libvirt.virConnect:
    """Connect to `uri`, or to libvirt's default. The caller closes the connection."""
    _start_event_loop()
    what = f"cannot connect to {uri or 'libvirt'}"
    fix = "Check the URI, and that libvirtd runs there."
    if "ssh://" in (uri or ""):
        fix = "Check the URI, that ssh logs in there without a prompt, and that libvirtd runs."
    timeout = min(timeout, CONNECT_TIMEOUT)
    try:
        with explained(what, fix, MonitorError):
            connection = within(timeout, lambda: libvirt.open(uri))
    except TimeoutError:
        raise MonitorError(f"{what}: no answer within {timeout:g} s. {fix}") from None
    with suppress(libvirt.libvirtError):  # a driver without a daemon has no keepalive
        connection.setKeepAlive(_KEEPALIVE_INTERVAL, _KEEPALIVE_COUNT)
    return connection


def open_connection_for(
    name: str, uri: str | None, timeout: float = CONNECT_TIMEOUT
) -> libvirt.virConnect:
    """The same, with an error that names the domain."""
    try:
        return open_connection(uri, timeout)
    except MonitorError as error:
        hint = "" if uri else f" Name a QMP socket by its path, such as './{name}'."
        raise MonitorError(f"{name}: {error}{hint}") from error


def is_session(connection: libvirt.virConnect) -> bool:
    """Whether it is a user's own libvirt, and not the system's."""
    return urlsplit(str(connection.getURI())).path == "/session"


def disconnect(connection: libvirt.virConnect) -> None:
    with suppress(libvirt.libvirtError):
        connection.close()


def find_domain(connection: libvirt.virConnect, name: str) -> libvirt.virDomain | None:
    """By name, or else by UUID or by id, as virsh does."""
    lookups: list[Callable[[], libvirt.virDomain]] = []
    if name and name.isprintable():
        lookups.append(lambda: connection.lookupByName(name))
    with suppress(ValueError):
        canonical = str(uuid.UUID(name))
        lookups.append(lambda: connection.lookupByUUIDString(canonical))
    if name.isascii() and name.isdecimal() and len(name) < 10:
        lookups.append(lambda: connection.lookupByID(int(name)))
    with explained(name, kind=MonitorError):
        for lookup in lookups:
            try:
                return lookup()
            except libvirt.libvirtError as error:
                if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                    raise
    return None


def require_domain(connection: libvirt.virConnect, name: str) -> libvirt.virDomain:
    if (domain := find_domain(connection, name)) is not None:
        return domain
    raise MonitorError(
        f"{name}: no such domain at {connection.getURI()}. See 'virsh list --all', choose "
        f"another host with -c URI, or name a QMP socket by its path, such as './{name}'."
    )


@contextmanager
def open_host_of(name: str, uri: str | None) -> Iterator[libvirt.virConnect]:
    """The domain's host, for the length of the block. libvirt's errors leave as DomainError."""
    connection = open_connection_for(name, uri)
    try:
        with explained(name):
            yield connection
    finally:
        disconnect(connection)


@contextmanager
def open_domain(name: str, uri: str | None) -> Iterator[libvirt.virDomain]:
    """The same for the domain, which must exist."""
    with open_host_of(name, uri) as connection:
        yield require_domain(connection, name)
