# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM with the speculation object and nothing open, beside the same in unpatched QEMU.

The two take short turns. Two processes of one binary differ by a few percent for as
long as they live, so the turns are spread over several boots.
"""

import functools
import random
import socket
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.result import alternating, progress, seconds_for
from lab.guests.agent import tcp_service
from lab.host import PATIENCE, REPOSITORY, LabError, run
from lab.machines.devices import Disk, Nic
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot

_MEMORY_MIB = 128
_DISK_MIB = 128
_STREAM_MIB = 6
_SEND_PORT, _RECEIVE_PORT = 7000, 7001
_SET_UP = f"""
set -e
dd if=/dev/zero of=/tmp/memory bs=1M count={_MEMORY_MIB}
printf '#!/bin/sh\\nexec dd if=/dev/zero bs=64k count={_STREAM_MIB * 16} 2>/dev/null\\n' >/tmp/send
printf '#!/bin/sh\\ndd of=/dev/null bs=64k 2>/dev/null && echo done\\n' >/tmp/receive
chmod +x /tmp/send /tmp/receive
{tcp_service(_SEND_PORT, "/tmp/send")}
{tcp_service(_RECEIVE_PORT, "/tmp/receive")}
"""


@dataclass(frozen=True)
class Plan:
    boots: int
    rounds: int  # in each boot


FULL = Plan(boots=5, rounds=10)
QUICK = Plan(boots=1, rounds=1)


@functools.cache
def stock_qemu() -> Path:
    run(REPOSITORY / "scripts/build-qemu.sh", "--stock")
    return REPOSITORY / "build/bin/specvm-qemu-stock"


def _in_shell(script: str) -> Callable[[LabVM], float]:
    return lambda vm: seconds_for(lambda: vm.agent.run(script))


def _transfer(vm: LabVM, port: int, payload: bytes, expected_bytes: int) -> float:
    address, buffer = ("127.0.0.1", vm.host_port(port)), bytearray(1 << 20)

    def converse() -> None:
        with socket.create_connection(address, PATIENCE) as connection:
            if payload:
                connection.sendall(payload)
                connection.shutdown(socket.SHUT_WR)
            received = sum(iter(lambda: connection.recv_into(buffer), 0))
        if received != expected_bytes:
            raise LabError(f"port {port} sent {received} bytes instead of {expected_bytes}")

    return seconds_for(converse)


def _scattered_writes(vm: LabVM) -> float:
    """A word in each page, so that every write misses the host's TLB."""
    return sum(seconds_for(lambda: vm.agent.call("dirty", _MEMORY_MIB * 256)) for _ in range(4))


# Each does a fixed amount of work, and returns its seconds.
THROUGHPUTS: Mapping[str, Callable[[LabVM], float]] = {
    "cpu": _in_shell("dd if=/dev/zero bs=1M count=4 | sha256sum"),
    "memory": _in_shell(f"dd if=/dev/zero of=/tmp/memory bs=1M count={_MEMORY_MIB} conv=notrunc"),
    "network_send": lambda vm: _transfer(vm, _SEND_PORT, b"", _STREAM_MIB << 20),
    "network_receive": lambda vm: _transfer(
        vm, _RECEIVE_PORT, bytes(_STREAM_MIB << 20), len("done\n")
    ),
    "disk_read": _in_shell("dd if=/dev/vda of=/dev/null bs=128k iflag=direct"),
}
_JOBS = {**THROUGHPUTS, "scattered_writes": _scattered_writes}


@contextmanager
def _guest(peer: str, folder: Path) -> Iterator[LabVM]:
    image = folder / f"{peer}.raw"
    image.write_bytes(random.Random(0).randbytes(1 << 20) * _DISK_MIB)
    machine = Machine(
        memory_mib=768,
        devices=[Disk("disk", image), Nic("net", forward=[_SEND_PORT, _RECEIVE_PORT])],
        speculation={} if peer == "ours" else None,
    )
    with boot(machine, qemu=None if peer == "ours" else stock_qemu()) as vm:
        vm.agent.run(_SET_UP)
        yield vm


def measure(plan: Plan) -> dict[str, dict[str, list[float]]]:
    """The seconds of each turn, by job and then by peer: "ours" and "stock"."""
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(plan.boots):
        progress(f"nothing open, beside unpatched QEMU: boot {number + 1} of {plan.boots}")
        peers = ["stock", "ours"] if number % 2 else ["ours", "stock"]
        with tempfile.TemporaryDirectory(prefix="specvm-bench-") as folder, ExitStack() as stack:
            vms = {peer: stack.enter_context(_guest(peer, Path(folder))) for peer in peers}
            for peer, vm in vms.items():
                fill = functools.partial(vm.agent.call, "hold", _MEMORY_MIB)
                seconds["first_touch"][peer].append(seconds_for(fill))
            for name, job in _JOBS.items():
                # The emulator translates the job's code in this run.
                for vm in vms.values():
                    job(vm)
                for peer in alternating(peers, plan.rounds):
                    seconds[name][peer].append(job(vms[peer]))
    return seconds
