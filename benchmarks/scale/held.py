# SPDX-License-Identifier: GPL-2.0-or-later
"""Speculations that hold more: connections, bytes of output, and writes in the journal.

A round does the same work twice, to fail it and to commit it. A commit is timed until
an outsider has all that it released.
"""

import resource
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.checkpoint import Samples
from benchmarks.replication.requests import PORT
from benchmarks.scale.costs import Costs, costs_of
from lab.guests.driver import HintDevice
from lab.guests.tracker import BPF_LSM, Tracker
from lab.host import LabError, wait_for
from lab.hosts.cluster import cluster
from lab.machines.devices import Disk, Serial, create_image
from lab.machines.machine import Machine
from lab.machines.memory import host_memory
from lab.machines.vm import LabVM, boot
from lab.network.lan import LanNic

_TIMES = ("fill", "fail", "commit", "commit_cpu")
_Step = Callable[[], object]


def _main_thread_seconds(vm: LabVM) -> float:
    return int(Path(f"/proc/{vm.process.pid}/schedstat").read_text().split()[0]) / 1e9


def _rounds(
    vm: LabVM, rounds: int, before: int, fill: _Step, receive: _Step, *, replayed: bool = False
) -> Costs:
    """With `replayed`, the guest does the work once more after a failure."""
    samples = Samples()
    for _ in range(rounds):
        attempt = vm.begin()
        fill()
        with samples.timing("fail"):
            attempt.fail()
        if replayed:
            receive()
        attempt = vm.begin()
        with samples.timing("fill"):
            fill()
        samples.memory.append(host_memory(vm))
        cpu_before = _main_thread_seconds(vm)
        with samples.timing("commit"):
            attempt.commit()
            receive()
        samples.seconds["commit_cpu"].append(_main_thread_seconds(vm) - cpu_before)
    return costs_of(samples, before, *_TIMES)


def flows(counts: Sequence[int], rounds: int) -> list[Costs]:
    """With the guest tools, the gate has a queue for each connection. Each gets one reply."""
    machine = Machine(
        memory_mib=512,
        devices=[LanNic("lan"), HintDevice(), Tracker()],
        kernel_args=BPF_LSM,
    )
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with cluster(machine) as pair:
        vm = pair.primary
        vm.agent.call("serve", PORT)
        everyone = []
        for _ in range(max(counts)):
            everyone.append(pair.connect(PORT))
            everyone[-1].ask("hello")
        before = host_memory(vm)

        def answered() -> int:
            return int(vm.agent.call("served", PORT).split()[1])

        def measure(count: int) -> Costs:
            clients = everyone[:count]

            def ask() -> None:
                expected = answered() + count
                for client in clients:
                    client.send("hello")
                wait_for(lambda: answered() >= expected, "the guest's replies", longest_pause=0.002)

            def receive() -> None:
                if any(client.receive() != "hello" for client in clients):
                    raise LabError("a held reply was lost")

            return _rounds(vm, rounds, before, ask, receive, replayed=True)

        return [measure(count) for count in counts]


def output(sizes_mib: Sequence[int], rounds: int) -> list[Costs]:
    """On a virtio port, which unlike TCP does not stop sending when nothing is acknowledged."""
    limit = {"held-limit": 2 * max(sizes_mib) << 20}
    with boot(Machine(devices=[Serial("port", "virtio")], speculation=limit)) as vm:
        port, buffer = vm.channel("port").socket, bytearray(1 << 20)
        before = host_memory(vm)

        def measure(mib: int) -> Costs:
            def receive() -> None:
                left = mib << 20
                while left:
                    if not (size := port.recv_into(buffer, min(left, len(buffer)))):
                        raise LabError("held output was lost")
                    left -= size

            script = f"dd if=/dev/zero of=/dev/port2 bs=32k count={mib * 32}"
            return _rounds(vm, rounds, before, lambda: vm.agent.run(script), receive)

        return [measure(mib) for mib in sizes_mib]


def journal(sizes_mib: Sequence[int], rounds: int) -> list[Costs]:
    """Writes of 64 KiB and a flush, so that the next reply waits until the commit is durable."""
    with tempfile.TemporaryDirectory(prefix="specvm-bench-", dir="/var/tmp") as folder:
        flags = "oflag=direct conv=fsync"
        disk = Disk("disk", create_image(Path(folder, "disk.raw"), max(sizes_mib)))
        with boot(Machine(devices=[disk])) as vm:
            before = host_memory(vm)

            def measure(mib: int) -> Costs:
                script = f"dd if=/dev/zero of=/dev/vda bs=64k count={mib * 16} {flags}"
                return _rounds(
                    vm, rounds, before, lambda: vm.agent.run(script), lambda: vm.agent.call("echo")
                )

            return [measure(mib) for mib in sizes_mib]
