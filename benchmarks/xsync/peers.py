# SPDX-License-Identifier: GPL-2.0-or-later
"""The VMs that are compared: one binary and one machine, with four ways to treat a flush."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from benchmarks.result import Figures, alternating
from lab.guests.agent import tcp_service
from lab.guests.database_guest import (
    SPARE_PORT,
    DatabaseGuest,
    boot_databases,
    create_data_image,
    data_disk,
)
from lab.machines.devices import Device, Disk, create_image
from lab.storage import powercut
from lab.storage.disk_script import Change, Flush, Script

T = TypeVar("T")

RAW_DISK_MIB = 256

# "honest" and "unsafe" have no speculation object, so they are stock QEMU.
SPECULATION: Mapping[str, Mapping[str, object] | None] = {
    "honest": None,
    "unsafe": None,
    "xsync": {"xsync": True},
    "eager": {"xsync": True, "x-eager-commit": True},
}


Boot = Callable[[Disk, Sequence[Device]], AbstractContextManager[DatabaseGuest]]


class Peer:
    """A guest with ext4 on /srv and a raw disk 0, both on storage of its own with the journal.

    It is stopped except while it is measured. `boot` takes the data disk and further
    devices, and by default goes by `name`.
    """

    def __init__(
        self,
        stack: ExitStack,
        name: str,
        folder: Path,
        pgbench_scale: int,
        boot: Boot | None = None,
    ) -> None:
        self.name = name
        self.storage = stack.enter_context(powercut.mount(folder / name))
        data = create_data_image(self.storage.path / "data.img", pgbench_scale)
        raw = create_image(self.storage.path / "raw.img", RAW_DISK_MIB)
        self.storage.settle()
        disks = [data_disk(image, unsafe=name == "unsafe", id=image.stem) for image in (data, raw)]
        boot = boot or (lambda disk, more: boot_databases(disk, SPECULATION[name], *more))
        self.guest = stack.enter_context(boot(disks[0], [disks[1], self.storage]))
        self.vm = self.guest.vm
        self.guest.mount()
        self.vm.agent.run("ln -s vdc /dev/disk0\n" + tcp_service(SPARE_PORT, "agent disk-script"))
        self.client = Script(self.vm.connect(SPARE_PORT))
        self.client.run([])
        self.vm.qmp("stop")

    @contextmanager
    def running(self, latency: float = 0) -> Iterator[None]:
        """Let the guest run, on storage whose syncs take `latency` seconds."""
        self.vm.qmp("cont")
        # Timers that came due meanwhile fire now. And the images of a stopped VM are whole:
        # the first commits after that cost two more syncs, once and not for each turn.
        for _ in range(3):
            self.client.run([Change("write", 0, 0, 8, 1), Flush(0)])
        self.storage.set_sync_latency(latency)
        yield
        self.storage.set_sync_latency(0)
        self.vm.qmp("stop")

    def syncs(self) -> int:
        return self.storage.counters().syncs


class PeerFigures(Figures):
    """Figures that compare peers, which go by their names."""

    def __init__(self, peers: Mapping[str, Peer]) -> None:
        super().__init__()
        self._peers = peers

    def _choose(self, *names: str) -> list[Peer]:
        return [self._peers[name] for name in names]


def in_turns(
    peers: Sequence[Peer], rounds: int, latency: float, measure: Callable[[Peer], T]
) -> dict[str, list[T]]:
    """Measure each peer once a round, while it alone runs."""
    results: dict[str, list[T]] = {peer.name: [] for peer in peers}
    for peer in alternating(peers, rounds):
        with peer.running(latency):
            results[peer.name].append(measure(peer))
    return results
