# SPDX-License-Identifier: GPL-2.0-or-later
"""Random nested speculations under load: no corruption, leak or lost connection."""

import os
import random
import re
from pathlib import Path

import pytest

from lab.guests.service import Service
from lab.host import wait_for
from lab.machines.devices import Disk, Nic, create_image
from lab.machines.machine import Machine
from tests.support.observe import assert_kernel_is_healthy, open_ids, share_ram

SEED = int(os.environ.get("SPECVM_SEED", "1"))
DEEPEST = 6


class Client:
    """Keeps adding. Whatever is rolled back, it must see 1, 2, 3 and so on."""

    WINDOW = 20

    def __init__(self, service):
        self.outside = service.outside
        self.sent = self.seen = 0

    def step(self):
        while (reply := self.outside.receive(0)) is not None:
            self.check(reply)
        if self.sent - self.seen < self.WINDOW:
            self.outside.send("add")
            self.sent += 1

    def finish(self):
        while self.seen < self.sent:
            self.check(self.outside.receive())
        assert self.outside.ask("get") == str(self.sent)

    def check(self, reply):
        self.seen += 1
        assert reply == str(self.seen)


class Controller:
    """Begins, commits and fails at random, and knows what memory each failure must restore."""

    def __init__(self, vm, clients):
        self.vm = vm
        self.clients = clients
        self.random = random.Random(SEED)
        self.open = []
        self.memory = vm.agent.call("digest")
        self.failures = 0

    def run(self, rounds):
        while rounds or self.open:
            for client in self.clients:
                client.step()
            if self.random.random() < 0.5:
                self.vm.agent.call("dirty", self.random.randint(1, 200))
                self.memory = self.vm.agent.call("digest")
            if rounds and self.random.random() >= (len(self.open) / DEEPEST) ** 0.4:
                self.open.append((self.vm.begin(), self.memory))
                rounds -= 1
            else:
                self.resolve(self.random.randrange(len(self.open)))

    def resolve(self, index):
        speculation, memory = self.open.pop(index)
        if self.random.random() < 0.5:
            speculation.commit()
            return
        speculation.fail()
        self.failures += 1
        del self.open[index:]
        self.memory = memory
        assert self.vm.agent.call("digest") == memory, f"after failing {speculation.id}"


def resources(vm):
    """Descriptors, mappings and bytes of heap, at rest.

    Guest RAM is a file's, and translated code is executable: neither counts as heap.
    """
    share_ram(vm)
    process = Path(f"/proc/{vm.process.pid}")
    mappings = re.findall(
        r"^\w+-\w+ (\S+) .*?^Anonymous: +(\d+) kB",
        (process / "smaps").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    heap = sum(int(size) << 10 for rights, size in mappings if "x" not in rights)
    return len(list((process / "fd").iterdir())), len(mappings), heap


@pytest.mark.parametrize("rounds", [500, 2000])
@pytest.mark.thorough_cases("2000")
def test_random_nested_rounds_under_disk_and_network_load(launch, tmp_path, rounds):
    devices = [
        Nic("tcp", forward=[7000]),
        Nic("net"),
        Disk("blk", create_image(tmp_path / "blk", 8, "qcow2"), "qcow2", iothread=True),
        Disk("scsi", create_image(tmp_path / "scsi", 8), bus="scsi"),
    ]
    vm = launch(Machine(cpus=2, devices=devices, speculation={"journal-size": 64 << 20}))
    assert vm.agent.run("nproc") == "2"
    vm.agent.call("hold", 4)
    for cpu, disk in enumerate(["/dev/vda", "/dev/sda"]):
        vm.agent.call("on-cpu", cpu, "disk-load", disk, 256, 2000)
    clients = [Client(Service(vm, 7000)), Client(Service(vm, "net"))]
    controller = Controller(vm, clients)

    warm_up = rounds // 5
    controller.run(warm_up)
    descriptors, mappings, heap = resources(vm)
    controller.run(rounds - warm_up)
    for client in clients:
        client.finish()
    written, faults = map(int, vm.agent.call("disk-load-stop").split())

    assert faults == 0
    assert written > rounds / 4
    assert all(client.seen > rounds / 20 for client in clients)
    assert controller.failures > rounds / 4
    assert_kernel_is_healthy(vm)

    descriptors_after, mappings_after, heap_after = resources(vm)
    status = vm.status()
    assert (open_ids(vm), status.pause.count) == ([], rounds)
    assert (status.held_bytes, status.input_bytes, status.memory.layer_bytes) == (0, 0, 0)
    # The first drop of cold pages opens a pidfd, which is kept.
    assert descriptors_after <= descriptors + 1
    # Thread pools come and go. One mapping, or a few pages, lost each round is far more.
    assert mappings_after < mappings + controller.failures / 2
    assert heap_after < heap + rounds * 8192


def test_checked_load_notices_a_disk_that_is_out_of_step(launch, tmp_path):
    image = create_image(tmp_path / "blk", 1)
    vm = launch(Machine(devices=[Disk("blk", image)], speculation=None))
    vm.agent.call("disk-load", "/dev/vda", 16)

    def status():
        return [int(number) for number in vm.agent.call("disk-load-status").split()]

    wait_for(lambda: status()[0] > 100, "the load")
    stale = image.read_bytes()
    written, faults = status()
    assert faults == 0
    wait_for(lambda: status()[0] > written + 100, "more load")
    with image.open("r+b") as file:
        file.write(stale)
    wait_for(lambda: status()[1], "a fault")
