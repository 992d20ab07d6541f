# SPDX-License-Identifier: GPL-2.0-or-later
"""vhost-net runs only while nothing can be held. test_kvm.py finds a host that has it."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from lab.guests.driver import HintDevice
from lab.host import wait_for
from lab.hosts.cluster import cluster
from lab.machines.devices import Args, Disk, Nic, create_image, escape
from lab.machines.machine import Machine
from lab.machines.vm import uses_vhost
from lab.network.lan import LanNic
from lab.qtest.guest import bare_guest
from tests.support.guests.bare import assert_heard_only, assert_held, assert_nothing_more
from tests.support.observe import assert_kernel_is_healthy

NIC = Nic("net", tap_queues=1, netdev="vhost=on")
HINT_REGISTERS = 0xF000_0000
MOUNT_COUNT = HINT_REGISTERS + 0x50
VARIABLES = (4 << 30) - (2 << 20)
FLASH_PROGRAM = 0x40


def stays_without_vhost(guest):
    guest.step(20)
    return not uses_vhost(guest.vm)


def assert_back_on_vhost(guest):
    wait_for(lambda: not stays_without_vhost(guest), "vhost to start again")
    assert_nothing_more(guest.ports["net"])


def test_speculation_takes_the_packets_from_vhost_and_gives_them_back(start_guest):
    guest = start_guest(bare_guest, NIC)
    vm, net = guest.vm, guest.ports["net"]
    assert uses_vhost(vm)
    assert_nothing_more(net)
    net.deliver("before")

    with vm.speculate() as attempt:
        assert stays_without_vhost(guest)
        net.deliver("inside")
        net.say("failed")
        assert_held(guest, "net")
        attempt.fail()
    with vm.speculate():
        net.say("committed")
        assert_held(guest, "net")
    assert net.outside.receive() == "committed"

    assert_back_on_vhost(guest)
    assert_heard_only(net, "before", "inside")


def test_flush_that_a_drain_completes_early_stops_vhost(start_guest, storage):
    guest = start_guest(bare_guest, NIC, storage, Disk("disk", create_image(storage.path / "d", 1)))
    vm, net, disk = guest.vm, guest.ports["net"], guest.disks["disk"]

    def limit_requests(iops):
        limits = dict.fromkeys(["bps", "bps_rd", "bps_wr", "iops_rd", "iops_wr"], 0)
        vm.qmp("block_set_io_throttle", {"id": "disk-device/virtio-backend", "iops": iops} | limits)

    limit_requests(100_000)
    disk.write(0, b"data")
    with storage.stalled_syncs():
        flush = disk.start_flush()
        storage.wait_stalled()
        assert uses_vhost(vm)
        # To lift a limit, QEMU drains the disk.
        limit_requests(0)
        flush.wait()
        net.say("flushed")
        assert_held(guest, "net")
        assert stays_without_vhost(guest)
    assert net.outside.receive() == "flushed"
    assert_back_on_vhost(guest)


def test_write_to_a_uefi_variable_stops_vhost(start_guest, storage):
    drives = []
    for name, options in (("code", ",readonly=on"), ("variables", "")):
        image = escape(create_image(storage.path / name, 1))
        drives += ["-drive", f"if=pflash,format=raw,file={image}{options}"]
    guest = start_guest(bare_guest, NIC, storage, Args(drives))
    assert uses_vhost(guest.vm)
    with storage.stalled_syncs():
        for byte in (FLASH_PROGRAM, 1):
            guest.bus.store(VARIABLES, byte, 1)
        guest.ports["net"].say("set")
        assert_held(guest, "net")
    assert guest.ports["net"].outside.receive() == "set"


def test_xsync_mount_stops_vhost(start_guest):
    guest = start_guest(bare_guest, NIC, HintDevice(driver=False))
    guest.bus.enable("hints", HINT_REGISTERS)
    assert uses_vhost(guest.vm)
    guest.bus.store(MOUNT_COUNT, 1, 8)
    guest.ports["net"].say("written")
    assert_held(guest, "net")
    assert stays_without_vhost(guest)
    guest.bus.store(MOUNT_COUNT, 0, 8)
    assert guest.ports["net"].outside.receive() == "written"
    assert_back_on_vhost(guest)


def test_xsync_never_uses_vhost(start_guest):
    guest = start_guest(bare_guest, NIC, xsync=True)
    assert stays_without_vhost(guest)
    assert_nothing_more(guest.ports["net"])


@pytest.mark.thorough
def test_busy_connection_outlasts_rollback_protection_and_takeover():
    def wait_for_vhost(vm):
        wait_for(lambda: uses_vhost(vm), "vhost to start")

    def count_on():
        while not done:
            assert client.ask("add") == str(next(expected))

    nic = LanNic("net", tap_queues=2, netdev="vhost=on")
    done, expected = False, itertools.count(1)
    with cluster(Machine(cpus=2, devices=[nic])) as pair, ThreadPoolExecutor(1) as pool:
        vm = pair.primary
        vm.agent.call("serve", 7000)
        with closing(pair.network.client.connect(7000)) as client:
            counting = pool.submit(count_on)
            try:
                for _ in range(2):
                    wait_for_vhost(vm)
                    with vm.speculate() as attempt:
                        assert not uses_vhost(vm)
                        attempt.fail()
                wait_for_vhost(vm)
                standby = pair.protect()
                assert not uses_vhost(vm)
                pair.fail_over()
                wait_for_vhost(standby)
            finally:
                done = True
            counting.result()
            assert client.ask("add") == str(next(expected))
        assert_kernel_is_healthy(standby)
