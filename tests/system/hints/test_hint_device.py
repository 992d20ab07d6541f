# SPDX-License-Identifier: GPL-2.0-or-later
"""The hint device against a guest that writes anything, and its driver's code."""

import random

import pytest

from lab.guests.driver import SOURCES, HintDevice, driver_module
from lab.guests.kbuild import checkpatch_warnings, sparse_warnings
from lab.guests.kernel import NEWEST, available_series, kernel
from lab.guests.service import Service
from lab.host import wait_for
from lab.machines.devices import Args, Nic
from lab.machines.machine import Machine
from lab.machines.vm import StartError
from tests.support.observe import assert_held

VERSION, PAGE, BUCKETS, TABLE = 0x00, 0x10, 0x18, 0x20
# The guest's kernel is told to leave this alone.
SPARE_RAM = 144 << 20
PORT = 7000


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (Machine(speculation=None, devices=[HintDevice(driver=False)]), "Add -object speculation"),
        (Machine(devices=[HintDevice("a", False), HintDevice("b", False)]), "only one such device"),
        (Machine(speculation={"early-replica": [80]}), "Add -device specvm-pci"),
        (
            Machine(speculation={"early-explicit": [80, 0]}, devices=[HintDevice(driver=False)]),
            "early-explicit=0 is no port",
        ),
        (Machine(speculation={"early-replica": [65536]}), "expects uint16"),
    ],
)
def test_refusals(launch, machine, reason):
    with pytest.raises(StartError, match=reason):
        launch(machine, booted=False)


def test_ports_on_the_command_line(launch):
    ports = "early-replica=80,early-replica=8000-8002,early-explicit=443"
    devices = [Args(["-S", "-object", f"speculation,id=spec,{ports}"]), HintDevice(driver=False)]
    vm = launch(Machine(speculation=None, devices=devices), booted=False)

    def get(name):
        return vm.qmp("qom-get", {"path": "/objects/spec", "property": name})

    assert (get("early-replica"), get("early-explicit")) == ([80, 8000, 8001, 8002], [443])
    assert vm.status().hints.state == "no-driver"


def test_a_lying_guest_gets_nothing_past_a_speculation(launch):
    vm = launch(
        Machine(
            devices=[HintDevice(driver=False), Nic("net", forward=[PORT])],
            kernel_args=f"mem={SPARE_RAM} iomem=relaxed",
        )
    )
    device = vm.agent.run("dirname $(grep -l 0x10f5 /sys/bus/pci/devices/*/device)")
    bar = int(vm.agent.run(f"cat {device}/resource").split()[0], 16)

    def write(*pairs):
        vm.agent.run("\n".join(f"devmem {bar + at} 64 {value}" for at, value in pairs))

    def read(register):
        return int(vm.agent.run(f"devmem {bar + register} 64"), 16)

    assert read(VERSION) == 1
    end_of_ram, rom = 192 << 20, (1 << 32) - 4096
    for address in (SPARE_RAM + 8, end_of_ram, rom, bar, (1 << 64) - 128):
        write((PAGE, address), (BUCKETS, 1), (TABLE, address))
        assert (read(PAGE), read(TABLE)) == (0, 0)
    for buckets in (0, 3, 1 << 17, 1 << 63, 1 << 12):
        write((BUCKETS, buckets), (TABLE, end_of_ram - 4096))
        assert read(TABLE) == 0
    for buckets, table in (1 << 16, SPARE_RAM), (1 << 17, 0):  # RAM has room for either
        write((BUCKETS, buckets), (TABLE, SPARE_RAM))
        assert read(TABLE) == table

    # The mounts' registers would rightly hold the agent's answers.
    chance = random.Random(6)
    registers = [at for at in range(0, 0x100, 8) if not 0x40 <= at < 0x80]
    values = [0, 1, 64, SPARE_RAM, end_of_ram - 128, (1 << 64) - 1, chance.getrandbits(64)]
    write(*((chance.choice(registers), chance.choice(values)) for _ in range(60)))

    # A hint without marks, for the one connection of a port that is not opted in.
    service = Service(vm, PORT)
    assert service.outside.ask("add") == "1"
    connection = wait_for(lambda: vm.agent.run("awk '$4 == 1 {print $3}' /proc/net/tcp"), "TCP")
    peer, port = (int(each, 16) for each in connection.split(":"))
    ports = int.from_bytes(PORT.to_bytes(2) + port.to_bytes(2), "little")
    words = [0, 0x0F02000A, 0, peer, 0, ports | 4 << 32, 0, 0, 0, 0]
    write(*((SPARE_RAM - bar + 8 * index, word) for index, word in enumerate(words)))
    write((PAGE, SPARE_RAM + 4096), (BUCKETS, 1), (TABLE, SPARE_RAM))
    assert vm.status().hints.state == "active"
    with vm.speculate():
        service.deliver("add")
        assert_held(vm, "net", service.outside)
    assert service.outside.receive() == "2"


@pytest.mark.parametrize(
    "series", [*available_series(), pytest.param(NEWEST, marks=pytest.mark.long)]
)
@pytest.mark.thorough_cases("6.1")
def test_the_driver_builds_without_warnings(series):
    assert driver_module(kernel(series)).stat().st_size


def test_the_driver_is_clean_under_sparse():
    assert sparse_warnings(kernel(), *SOURCES) == []


@pytest.mark.thorough
def test_the_checkers_can_object(tmp_path):
    (tmp_path / "Kbuild").write_text("obj-m := faulty.o\n")
    (tmp_path / "faulty.c").write_text(
        '#include <linux/module.h>\n#include <linux/tcp.h>\nMODULE_LICENSE("GPL");\n'
        "int port(struct tcphdr __user *tcp){ return tcp->source; }\n"
    )
    assert "noderef" in " ".join(sparse_warnings(kernel(), tmp_path))
    assert "ERROR" in " ".join(checkpatch_warnings(tmp_path))


def test_the_driver_is_clean_under_checkpatch():
    assert checkpatch_warnings(*SOURCES) == []
