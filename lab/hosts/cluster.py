# SPDX-License-Identifier: GPL-2.0-or-later
"""One machine as a primary and its standby, on two servers with a client beside them.

with cluster(Machine(devices=[LanNic("lan")])) as pair:
    pair.primary.agent.call("serve", 7000)
    client = pair.connect(7000)
    pair.protect()
    pair.fail_over()  # the standby is now pair.primary, and can be protected in turn
    client.ask("add")
"""

import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import specvm
from lab.host import PATIENCE, LabError, run, wait_for
from lab.hosts.arbiter import folder_arbiter
from lab.machines.booted import booted_state
from lab.machines.devices import Device, Disk, virtual_size
from lab.machines.machine import Machine
from lab.machines.saved import incoming, load
from lab.machines.vm import LabVM, logs, start
from lab.network.lan import Host, Network, network
from lab.network.lines import Lines
from lab.network.link import Link

DEFAULT_TIMEOUT_MS = 1000
# For a link on which silence is not the subject: a busy host can stall for seconds.
PATIENT_TIMEOUT_MS = int(PATIENCE * 1000)


@dataclass(frozen=True)
class _Place:
    host: Host
    machine: Machine  # with this VM's own images
    stack: ExitStack


def replication(vm: LabVM) -> Mapping[str, Any]:
    """The member "replication" of query-speculation."""
    info: Mapping[str, Any] = vm.qmp("query-speculation")["replication"]
    return info


def wait_state(vm: LabVM, state: str) -> None:
    wait_for(lambda: replication(vm)["state"] == state, f"the replication state {state}")


@contextmanager
def frozen(vm: LabVM) -> Iterator[None]:
    """QEMU's process stands still for the length of the block."""
    vm.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, vm.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
    finally:
        vm.process.send_signal(signal.SIGCONT)


class Cluster:
    """`primary` runs the guest. `standby` and `link` are the latest of their kind.

    The first primary has the machine's own images, and each standby blank ones.
    Read-only disks are shared.
    """

    standby: LabVM
    link: Link

    def __init__(
        self, machine: Machine, network: Network, folder: Path, stack: ExitStack, state: Path | None
    ) -> None:
        self.machine = machine
        self.network = network
        self.folder = folder
        self._stack = stack
        self._places: dict[LabVM, _Place] = {}
        self._sizes: dict[Path, int] = {}
        self.primary = self.start(machine, network.servers[0], as_standby=bool(state))
        if state:
            load(self.primary, state)

    @cached_property
    def arbiter(self) -> str:
        return self._stack.enter_context(folder_arbiter())

    @property
    def vms(self) -> list[LabVM]:
        """All that have been started and not discarded."""
        return list(self._places)

    def host_of(self, vm: LabVM) -> Host:
        return self._places[vm].host

    def machine_of(self, vm: LabVM) -> Machine:
        """With that VM's images. To run them again: start(machine_of(vm), host_of(vm))."""
        return self._places[vm].machine

    def connect(self, port: int) -> Lines:
        """A TCP connection from the client to the guest's LanNic."""
        return self._stack.enter_context(closing(self.network.client.connect(port)))

    def start(self, machine: Machine, host: Host, *, as_standby: bool = False) -> LabVM:
        """Run QEMU on a host, with the machine's images as they are."""
        placed = host.place(machine)
        stack = self._stack.enter_context(ExitStack())
        vm = stack.enter_context(start(incoming(placed) if as_standby else placed))
        self._places[vm] = _Place(host, machine, stack)
        return vm

    def discard(self, vm: LabVM) -> None:
        """Kill a VM, and delete its logs and the images that were made for it."""
        self._places.pop(vm).stack.close()

    def with_blank_images(self, machine: Machine, folder: Path) -> Machine:
        def blank(device: Device) -> Device:
            if not isinstance(device, Disk) or device.node.get("read-only"):
                return device
            if not isinstance(device.source, Path):
                raise LabError(f"the disk {device.id} of a cluster must be an image file")
            if device.source not in self._sizes:
                self._sizes[device.source] = virtual_size(device.source, device.format)
            path, size = folder / device.source.name, self._sizes[device.source]
            run("qemu-img", "create", "-q", "-f", device.format, path, str(size))
            return replace(device, source=path)

        return replace(machine, devices=[blank(each) for each in machine.devices])

    def start_standby(self, machine: Machine | None = None) -> LabVM:
        """Start QEMU on the other server, with blank images or as `machine` has them."""
        folder = Path(tempfile.mkdtemp(prefix="standby-", dir=self.folder))
        machine = machine or self.with_blank_images(self.machine, folder)
        (host,) = (each for each in self.network.servers if each is not self.host_of(self.primary))
        self.standby = self.start(machine, host, as_standby=True)
        self._places[self.standby].stack.callback(shutil.rmtree, folder)
        # Before that, or it could still make files there.
        self._places[self.standby].stack.callback(self.standby.kill)
        return self.standby

    def listen(self, *, relay: bool = False, **options: object) -> str:
        """Make `standby` listen. Returns the URI for the primary; with `relay`, of `link`."""
        address = self.host_of(self.standby).link_address
        self.standby.qmp("speculation-standby", _arguments(f"tcp:{address}:0", options))
        uri = str(replication(self.standby)["uri"])
        if not relay:
            return uri
        link = Link(self.host_of(self.primary), (address, int(uri.rsplit(":", 1)[1])))
        self.link = self._places[self.standby].stack.enter_context(closing(link))
        return link.uri

    def replicate(self, uri: str, **options: object) -> None:
        """Start the first sync. Options are QMP's, as in on_loss="wait"."""
        arguments = _arguments(uri, {"timeout-ms": PATIENT_TIMEOUT_MS, **options})
        self.primary.qmp("speculation-replicate", arguments)

    def start_replicate(self, uri: str) -> Future[None]:
        """The same from another thread, on the spare monitor: the handshake may be held up."""
        monitor = self.primary.spare_qmp

        def replicate() -> None:
            with specvm.connect(monitor, timeout=PATIENCE) as vm:
                vm.qmp("speculation-replicate", _arguments(uri, {"timeout-ms": PATIENT_TIMEOUT_MS}))

        executor = ThreadPoolExecutor(1)
        pending = executor.submit(replicate)
        executor.shutdown(wait=False)
        return pending

    def wait_protected(self, timeout: float = PATIENCE) -> None:
        def synced() -> bool:
            info = replication(self.primary)
            if info["state"] not in ("syncing", "protected"):
                raise LabError(f"the first sync failed: {info}")
            return bool(info["state"] == "protected")

        wait_for(synced, "the first sync", timeout)

    def protect(self, *, relay: bool = False, **options: object) -> LabVM:
        """Start a new standby, and wait until it protects the primary."""
        self.start_standby()
        self.replicate(self.listen(relay=relay), **options)
        self.wait_protected()
        return self.standby

    def promote(self) -> LabVM:
        """The standby has taken over: call it `primary`. Returns the old one."""
        old, self.primary = self.primary, self.standby
        del self.standby
        return old

    def fail_over(self) -> None:
        """Kill the primary, and have the standby take over."""
        self.primary.kill()
        self.standby.qmp("speculation-takeover")
        self.discard(self.promote())

    def logs(self) -> str:
        return "\n".join(
            f"=== on {place.host.name}, exit status {vm.process.poll()} ===\n{logs(vm.folder)}"
            for vm, place in self._places.items()
        )


@contextmanager
def cluster(
    machine: Machine, *, booted: bool = True, state: Path | None = None
) -> Iterator[Cluster]:
    """Start the primary on a new network, or resume it from a saved `state`.

    All is ended with the block.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specvm-cluster-")))
        pair = Cluster(machine, stack.enter_context(network()), folder, stack, state)
        if booted and not state:
            pair.primary.wait_booted()
        yield pair


def restored_cluster(machine: Machine) -> AbstractContextManager[Cluster]:
    """As `cluster`, with a fresh guest from a saved state; see machines/booted.py."""
    return cluster(machine, state=booted_state(machine))


def _arguments(uri: str, options: Mapping[str, object]) -> dict[str, object]:
    """The link's network has only the two servers, and a relay must be able to read frames."""
    dashed = {name.replace("_", "-"): value for name, value in options.items()}
    plain = {} if dashed.keys() & {"tls-key", "tls-creds"} else {"plain-text": True}
    return {"uri": uri, **plain, **dashed}
