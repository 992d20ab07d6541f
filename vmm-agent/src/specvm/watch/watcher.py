# SPDX-License-Identifier: GPL-2.0-or-later
"""The status of many VMs, again and again. One that fails does not hide the others."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from specvm.errors import CommandError, Error, ShutOffError
from specvm.status import Coverage, Status
from specvm.vm import VM, connect, query_status

if TYPE_CHECKING:
    from specvm.history.types import History

_TIMEOUT = 5
_AT_ONCE = 16
# In the others, the disks are another side's to change.
_STATES_WITH_POINTS = ("off", "syncing", "protected", "trailing", "lost")


@dataclass(frozen=True)
class Sample:
    """Either the reply to query-speculation and what it says, or an error.

    A domain that is shut off, and should be protected, has only `coverage` and its reply.
    """

    name: str
    reply: Any = None
    status: Status | None = None
    error: str | None = None
    coverage: Coverage | None = None
    history: "History | CommandError | None" = None


def find_exposure(name: str, uri: str | None) -> Coverage | None:
    """Of a domain that is shut off."""
    from specvm.protection.survey import exposure_while_shut_off
    from specvm.virt.connection import open_domain

    with open_domain(name, uri) as domain:
        return exposure_while_shut_off(domain)


def _exposed(name: str, coverage: Coverage) -> Sample:
    return Sample(name, coverage.as_json(), coverage=coverage)


class Watcher:
    """Watches `domains`; or if there are none, all at `uri` that speculate or are exposed."""

    def __init__(self, domains: Sequence[str], uri: str | None, *, points: bool = False) -> None:
        self._domains = list(dict.fromkeys(domains))
        self._uri = uri
        self._points = points
        self._kept: dict[str, VM] = {}

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    def sample(self) -> list[Sample]:
        """Raises MonitorError only if libvirt cannot list its domains."""
        found = dict.fromkeys(self._domains, True) or self._list()
        for name in [name for name in self._kept if found.get(name) is not True]:
            self._kept.pop(name).close()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(self._sample, found, found.values()))

    def _list(self) -> dict[str, Coverage | bool]:
        from specvm.protection.survey import exposure_while_shut_off
        from specvm.virt.listing import look_at_domains
        from specvm.virt.settings import runs_speculatively

        # By their XML: a QMP command would mark every other domain as tainted.
        return look_at_domains(
            self._uri,
            _TIMEOUT,
            lambda domain: runs_speculatively(domain) or exposure_while_shut_off(domain),
        )

    def _sample(self, name: str, known: Coverage | bool) -> Sample:
        if isinstance(known, Coverage):
            return _exposed(name, known)
        vm = self._kept.pop(name, None)
        try:
            vm = vm or connect(name, uri=self._uri, timeout=_TIMEOUT)
            sample = self._ask(name, vm)
        except Error as error:
            if vm:
                vm.close()
            if isinstance(error, ShutOffError):
                with suppress(Error):
                    if exposure := find_exposure(name, self._uri):
                        return _exposed(name, exposure)
            return Sample(name, error=str(error))
        if "/" in name:
            vm.close()  # a QMP socket serves one client at a time
        else:
            self._kept[name] = vm
        return sample

    def _ask(self, name: str, vm: VM) -> Sample:
        reply, status = query_status(vm)
        sample = Sample(name, reply, status, coverage=status.protection)
        if not self._points or status.replication.state not in _STATES_WITH_POINTS:
            return sample
        try:
            return replace(sample, history=vm.history())
        except CommandError as error:
            # The QEMU of an earlier release runs on after an upgrade.
            return sample if "has not been found" in str(error) else replace(sample, history=error)
