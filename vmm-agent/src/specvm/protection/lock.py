# SPDX-License-Identifier: GPL-2.0-or-later
"""One `protect` at a time for a domain, though supervisors and people on any host may start one.

The lock's holder keeps changing a mark in the running domain's <metadata>, as a heartbeat. A mark
that has stopped changing was left by a process that died. So the hosts' clocks need not agree.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import libvirt

from specvm.errors import ReplicationError
from specvm.virt.document import Element, parse, remove

_NAMESPACE = "urn:specvm:protecting:1"
_BEAT = 1.0
# A beat may have to wait for a monitor command, which takes up to 10 s to connect.
_SILENCE = 15.0
# libvirt cannot compare and set. Of two who write at once, the later one has the lock.
_SETTLING_TIME = 0.5


class LockedError(ReplicationError):
    """Somebody else holds the lock."""


@contextmanager
def hold_lock(domain: libvirt.virDomain, name: str) -> Iterator[None]:
    holder, done = secrets.token_hex(8), threading.Event()

    def beat() -> None:
        for count in itertools.count(1):
            if done.wait(_BEAT):
                return
            with suppress(libvirt.libvirtError):
                _write(domain, f"{holder} {count}")

    is_free = _is_free(domain)
    if is_free:
        _write(domain, holder)
        time.sleep(_SETTLING_TIME)
    if not is_free or _read(domain) != holder:
        raise LockedError(
            f"{name}: its supervisor or another command is protecting it now. See its status."
        )
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(libvirt.libvirtError):
            _write(domain, None)


def drop_lock(root: Element) -> None:
    """From a copy of the running domain's XML."""
    for mark in root.findall(f"metadata/{{{_NAMESPACE}}}*"):
        remove(mark)


def _is_free(domain: libvirt.virDomain) -> bool:
    first = now = _read(domain)
    deadline = time.monotonic() + _SILENCE
    while now is not None and now == first and time.monotonic() < deadline:
        time.sleep(_BEAT / 4)
        now = _read(domain)
    return now in (None, first)


def _read(domain: libvirt.virDomain) -> str | None:
    try:
        return parse(domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, _NAMESPACE)).get("mark")
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN_METADATA:
            return None
        raise


def _write(domain: libvirt.virDomain, mark: str | None) -> None:
    text = mark and f"<turn mark='{mark}'/>"
    live = libvirt.VIR_DOMAIN_AFFECT_LIVE
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, text, "protecting", _NAMESPACE, live)
