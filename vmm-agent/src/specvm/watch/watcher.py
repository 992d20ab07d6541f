# SPDX-License-Identifier: GPL-2.0-or-later
"""The status of many VMs, again and again. One that fails does not hide the others."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from specvm.errors import Error
from specvm.status import Status, parse_status
from specvm.vm import VM, connect

_TIMEOUT = 5
_AT_ONCE = 16


@dataclass(frozen=True)
class Sample:
    """Either the reply to query-speculation and what it says, or an error."""

    name: str
    reply: Any = None
    status: Status | None = None
    error: str | None = None


class Watcher:
    """Watches `domains`; or if there are none, the speculative domains that run at `uri`."""

    def __init__(self, domains: Sequence[str], uri: str | None) -> None:
        self._domains = list(dict.fromkeys(domains))
        self._uri = uri
        self._kept: dict[str, VM] = {}

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    def sample(self) -> list[Sample]:
        """Raises MonitorError only if libvirt cannot list its domains."""
        names = self._domains or self._running()
        for name in self._kept.keys() - names:
            self._kept.pop(name).close()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(self._sample, names))

    def _running(self) -> list[str]:
        from specvm.virt.listing import running_speculative_domains

        return running_speculative_domains(self._uri, _TIMEOUT)

    def _sample(self, name: str) -> Sample:
        vm = self._kept.pop(name, None)
        try:
            vm = vm or connect(name, uri=self._uri, timeout=_TIMEOUT)
            reply = vm.qmp("query-speculation")
        except Error as error:
            if vm:
                vm.close()
            return Sample(name, error=str(error))
        if "/" in name:
            vm.close()  # a QMP socket serves one client at a time
        else:
            self._kept[name] = vm
        return Sample(name, reply, parse_status(reply))
