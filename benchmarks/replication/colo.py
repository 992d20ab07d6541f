# SPDX-License-Identifier: GPL-2.0-or-later
"""COLO in Debian's own QEMU: two running VMs, and a checkpoint when their replies differ.

It gets its best case: Unix sockets, no disks, and the pc machine, because it fails on q35.
Under TCG it survives only a few checkpoints: the primary deadlocks, or the second VM's
kernel crashes. Replies are timed until then, and `failure` tells which it was.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import specvm
from benchmarks.replication.requests import DIFFERING, IDENTICAL, PORT, at_random, warm_up
from benchmarks.result import summarize_ms
from lab.host import LabError, run, wait_for
from lab.machines.machine import Machine
from lab.machines.memory import host_memory
from lab.machines.saved import incoming
from lab.machines.vm import LabVM, boot, start
from lab.network.lan import LanNic, network
from lab.network.lines import Lines

REQUESTS = {"identical": IDENTICAL, "differing": DIFFERING}

_PROGRAM = "qemu-system-x86_64"
# After 3 s COLO gives up on its second VM's reply, which is no longer the case to time.
_REPLY_LIMIT = 2.5


@dataclass(frozen=True)
class Colo:
    primary: LabVM
    secondary: LabVM
    client: Lines

    def protect(self) -> None:
        uri = f"unix:{self.secondary.folder / 'checkpoints.sock'}"
        for vm in (self.secondary, self.primary):
            capability = {"capability": "x-colo", "state": True}
            vm.qmp("migrate-set-capabilities", {"capabilities": [capability]})
        self.secondary.qmp("migrate-incoming", {"uri": uri})
        _add_filters(self.primary, self.secondary)
        self.primary.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        self.primary.qmp("migrate", {"uri": uri})
        wait_for(lambda: self.primary.qmp("query-migrate")["status"] == "colo", "COLO to start")
        wait_for(lambda: self.secondary.qmp("query-status")["running"], "COLO's second VM")

    def failure(self) -> str:
        """Why no reply came, as far as that shows from outside."""
        if "RIP:" in self.secondary.console():
            return "the kernel of the second VM crashed"
        for name, vm in (("primary", self.primary), ("secondary", self.secondary)):
            try:
                specvm.connect(vm.spare_qmp, timeout=2).close()
            except specvm.MonitorError:
                return f"the {name} QEMU hung or exited. {vm.qemu_output()}".strip()
        return "no reply came"


class Trial:
    """COLO's figures, over several boots."""

    def __init__(self) -> None:
        self.replies: dict[str, list[float]] = {name: [] for name in ("unprotected", *REQUESTS)}
        self._failures: list[str] = []
        self._secondary_mib: list[int] = []

    def run(self, machine: Machine, count: int) -> None:
        try:
            with colo(machine, PORT) as peer:
                warm_up(peer.client)
                self.replies["unprotected"] += at_random(peer.client, IDENTICAL, count)
                peer.protect()
                self._secondary_mib.append(host_memory(peer.secondary) >> 20)
                self._time_replies(peer, count)
        except (LabError, TimeoutError, specvm.Error) as error:
            self._failures.append(f"it did not start: {error}")

    def figures(self) -> dict[str, object]:
        return {
            "qemu": run(stock_qemu(), "--version").splitlines()[0],
            **{name: summarize_ms(each) for name, each in self.replies.items() if each},
            "secondary_mib": self._secondary_mib,
            "failures": self._failures,
        }

    def _time_replies(self, peer: Colo, count: int) -> None:
        try:
            warm_up(peer.client, 2 * _REPLY_LIMIT)
            for name, request in REQUESTS.items():
                for seconds in at_random(peer.client, request, count, _REPLY_LIMIT):
                    self.replies[name].append(seconds)
        except (TimeoutError, ConnectionError, EOFError):
            self._failures.append(peer.failure())


def stock_qemu() -> Path:
    if not (found := shutil.which(_PROGRAM)):
        raise LabError(f"{_PROGRAM} is not installed")
    return Path(found)


@contextmanager
def colo(machine: Machine, port: int) -> Iterator[Colo]:
    """Boot a machine with no devices of its own, serving at `port`. It is not yet protected."""
    with network() as hosts, ExitStack() as stack:
        primary, secondary = (
            replace(
                machine,
                type="pc",
                speculation=None,
                devices=[host, LanNic("lan", host=host, vnet_header=False)],
            )
            for host in hosts.servers
        )
        first = stack.enter_context(boot(primary, qemu=stock_qemu()))
        second = stack.enter_context(start(incoming(secondary), qemu=stock_qemu()))
        # What the second VM sends must go to the comparison alone.
        hosts.servers[1].ip("link set dev uplink down")
        first.agent.call("serve", port)
        yield Colo(first, second, stack.enter_context(closing(hosts.client.connect(port))))


def _add_filters(primary: LabVM, secondary: LabVM) -> None:
    def join(name: str, server: LabVM, client: LabVM) -> None:
        address = {"type": "unix", "data": {"path": str(primary.folder / f"{name}.sock")}}
        for vm, id, role in (
            (server, name, {"server": True, "wait": False}),
            (client, f"{name}-peer", {"server": False}),
        ):
            backend = {"type": "socket", "data": {"addr": address, **role}}
            vm.qmp("chardev-add", {"id": id, "backend": backend})

    def add(vm: LabVM, type: str, id: str, **properties: str) -> None:
        on_nic = {"netdev": "lan"} if type.startswith("filter") else {}
        vm.qmp("object-add", {"qom-type": type, "id": id, **on_nic, **properties})

    for name in ("input", "second"):
        join(name, primary, secondary)
    for name in ("first", "agreed"):
        join(name, primary, primary)
    add(secondary, "filter-redirector", "input", queue="tx", indev="input-peer")
    add(secondary, "filter-redirector", "output", queue="rx", outdev="second-peer")
    add(secondary, "filter-rewriter", "rewriter", queue="all")
    add(primary, "filter-mirror", "input", queue="tx", outdev="input")
    add(primary, "filter-redirector", "agreed", queue="rx", indev="agreed")
    add(primary, "filter-redirector", "output", queue="rx", outdev="first")
    add(primary, "iothread", "comparing")
    add(
        primary,
        "colo-compare",
        "compare",
        primary_in="first-peer",
        secondary_in="second",
        outdev="agreed-peer",
        iothread="comparing",
    )
