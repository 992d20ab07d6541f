# SPDX-License-Identifier: GPL-2.0-or-later
"""The link of a pair: a free port, an address that leads there, and a key for this session."""

import ipaddress
import re
from dataclasses import dataclass

from specvm.arbiter import Arbiter
from specvm.errors import CommandError, ReplicationError
from specvm.protection.hosts import bracketed
from specvm.protection.record import Record
from specvm.qemu.monitor import Monitor
from specvm.replication import session
from specvm.replication.key_file import new_key

PORTS = range(7400, 7500)
# One that leads nowhere costs 5 s.
_MOST_ADDRESSES = 8


@dataclass(frozen=True)
class Address:
    """Either part may be left open."""

    host: str | None = None
    port: int | None = None


def parse_address(text: str | None) -> Address:
    """HOST, HOST:PORT or :PORT. An IPv6 address needs brackets before a port."""
    plain = (text or "").strip().removeprefix("tcp:")
    if _is_literal(plain):
        return Address(plain)
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*))(?::([0-9]{1,5}))?", plain)
    if not found or not 0 < int(found[3] or 1) < 1 << 16:
        raise ReplicationError(f"{text!r} is not an address. Write HOST, HOST:PORT or :PORT.")
    return Address(found[1] or found[2] or None, int(found[3]) if found[3] else None)


def _is_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


class Link:
    def __init__(self, standby: Monitor, address: Address, *, untouched: bool = False) -> None:
        """Make it a standby, which listens for whoever has the key.

        `untouched` vouches that nothing has written to its images since its last QEMU ended.
        """
        self._untouched = untouched
        self._key = new_key()
        self._address = address
        self._port = self._listen(standby)
        self._reported = session.query(standby).addresses

    def connect(
        self, primary: Monitor, host: str | None, record: Record, arbiter: Arbiter | None
    ) -> None:
        """Start the first sync. `host` is the standby's host, as libvirt reaches it."""
        first_failure = None
        for each in self._candidates(host):
            try:
                session.start(
                    primary,
                    f"tcp:{bracketed(each)}:{self._port}",
                    record.on_loss,
                    record.link_timeout,
                    arbiter,
                    tls_key=self._key,
                    confirm_restart=True,
                    asynchronous=record.asynchronous,
                    max_bandwidth=record.max_bandwidth,
                )
            except CommandError as error:
                if "Cannot replicate to" not in str(error) or "VMs differ" in str(error):
                    raise
                first_failure = first_failure or error
            else:
                return
        raise ReplicationError(
            f"{first_failure}. Let the primary's host reach port {self._port}, or give --address."
        )

    def _candidates(self, host: str | None) -> list[str]:
        if self._address.host:
            return [self._address.host]
        # A URI without a host leads to this machine, or to a container on it.
        hosts = [host, *self._reported] if host else [*self._reported, "127.0.0.1"]
        return list(dict.fromkeys(hosts))[:_MOST_ADDRESSES]

    def _listen(self, standby: Monitor) -> int:
        named = self._address.host
        # A name, or an address before NAT, may mean something else on that host.
        hosts = [*([named] if named and _is_literal(named) else []), "::", "0.0.0.0"]
        failure = None
        options = {"tls_key": self._key, "from_paused": True}
        # A release that does not know the option does not report this either.
        known = standby.execute("query-speculation", None)["replication"]
        if self._untouched and "async" in known:
            options["untouched"] = True
        for port in [self._address.port] if self._address.port else PORTS:
            for host in hosts:
                try:
                    uri = f"tcp:{bracketed(host)}:{port}"
                    session.listen(standby, uri, **options)
                except CommandError as error:
                    failure = error
                    if "in use" in str(error):
                        break
                else:
                    return port
            else:
                break
        raise ReplicationError(f"{failure}. Choose another port with --address.")
