# SPDX-License-Identifier: GPL-2.0-or-later
"""Rollbacks of a disk that is in the middle of something, or that the guest has wrecked."""

import socket

import pytest

from lab.host import wait_for
from lab.machines.devices import Args, Disk
from lab.machines.machine import Machine
from tests.support.observe import run_state

BLANK = {"driver": "null-co", "size": 1 << 28, "read-zeroes": True}
READ_ONLY = {"read-only": True, "discard": "ignore"}


def queue(vm):
    path = "/machine/peripheral/d-device/virtio-backend"
    return vm.qmp("x-query-virtio-queue-status", {"path": path, "queue": 0})


@pytest.mark.parametrize(("bus", "name"), [("virtio", "vda"), ("scsi", "sda")])
@pytest.mark.thorough_cases("scsi-sda")
def test_lone_request_that_the_checkpoint_drained_still_interrupts(launch, bus, name):
    slow = BLANK | {"latency-ns": 20_000_000}
    vm = launch(Machine(devices=[Disk("d", slow, bus=bus, iothread=True, node=READ_ONLY)]))
    vm.agent.run(f"dd if=/dev/{name} of=/dev/null bs=4096 iflag=direct >/dev/null 2>&1 &")

    def reads():
        return int(vm.agent.run(f"cat /sys/block/{name}/stat").split()[0])

    for _ in range(5):
        vm.begin().fail()
        before = reads()
        wait_for(lambda before=before: reads() > before + 2, "the reader to go on")


@pytest.mark.thorough
def test_request_that_fails_in_the_rollbacks_drain_is_forgotten(launch):
    bad_sector = 100_000
    fault = {"event": "read_aio", "errno": 5, "sector": bad_sector, "once": True}
    failing = {"driver": "blkdebug", "inject-error": [fault], "image": BLANK}
    source = {
        "driver": "throttle",
        "throttle-group": "g",
        "file": {"driver": "raw", "file": failing},
    }
    disk = Disk("d", source, node=READ_ONLY, properties={"rerror": "stop"})
    vm = launch(Machine(devices=[Args(["-object", "throttle-group,id=g"]), disk]))

    def throttle(bytes_per_second):
        limits = {"bps-total": bytes_per_second}
        vm.qmp("qom-set", {"path": "/objects/g", "property": "limits", "value": limits})

    # The first read uses up 8 s of the allowance, so the rollback has to wait for the second.
    throttle(1024)
    attempt = vm.begin()
    read = "dd if=/dev/vda of=/dev/null count=1 iflag=direct"
    vm.agent.run(f"{read} bs=8k; {read} skip={bad_sector} >/dev/null 2>&1 &")
    wait_for(lambda: queue(vm)["inuse"] == 1, "the doomed request")
    attempt.fail()
    vm.wait_event("BLOCK_IO_ERROR")

    throttle(0)
    vm.agent.run(read)
    assert run_state(vm) == "running"
    assert queue(vm)["inuse"] == 0


@pytest.mark.thorough
def test_ring_that_the_guest_has_scribbled_on_breaks_only_its_device(launch, tmp_path):
    poker = tmp_path / "qtest.sock"
    qtest = Args(["-qtest", f"unix:{poker},server=on,wait=off", "-qtest-log", "none"])
    vm = launch(Machine(devices=[Disk("d", BLANK, node=READ_ONLY), qtest]))
    with socket.socket(socket.AF_UNIX) as memory:
        memory.connect(str(poker))
        used_index = queue(vm)["vring-used"] + 2
        memory.sendall(f"writew {used_index} 0x8000\n".encode())
        assert memory.recv(16) == b"OK\n"
    vm.begin().fail()
    assert vm.agent.call("echo", "alive") == "alive"
    assert "inconsistent used index" in vm.qemu_output()
