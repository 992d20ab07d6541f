# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks whose flushes mean less than they say, or that have none."""

import errno

import pytest

from lab.host import wait_for
from lab.machines.devices import Args, Disk, Serial, create_image, escape
from lab.machines.machine import Machine
from lab.storage.disk_history import Step
from lab.storage.disk_rig import IMAGES, Drive
from lab.storage.disk_script import Flush
from tests.support.disk_checks import MIB, XSYNC, assert_same
from tests.support.guests.crowded import UEFI_VARIABLE
from tests.support.observe import wait_until_waiting
from tests.support.specvm_command import output


@pytest.fixture
def remote(make_rig, tmp_path):
    """Disks whose servers can lose power while QEMU and its journal do not."""
    rig = make_rig(*[Drive("nbd", reconnect_delay=30)] * 2)
    rig.journal = tmp_path / "journal"
    rig.journal.touch()
    return rig


def cut_servers(rig):
    for server in rig.servers:
        server.process.kill()
    rig.storage.power_off()
    for server in rig.servers:
        server.kill()
    rig.storage.power_on(seed=0, keep=0.0)


def start_servers(rig):
    for server in rig.servers:
        server.start()


def test_a_server_that_loses_power_during_write_back_loses_nothing(remote, storage):
    history = remote.history()
    with remote.run({**XSYNC, "journal-size": MIB}) as guest:
        with storage.stalled_syncs(IMAGES):
            guest.client.run(history.flushed_writes(5, sectors=128))
            storage.wait_stalled()
            cut_servers(remote)
        assert_same(remote.images(), history.start)
        start_servers(remote)
        wait_for(lambda: not guest.journal()["used"], "write-back to end")
        assert_same(guest.disks(), history.state())
        guest.vm.quit()
    assert_same(remote.images(), history.state())


@pytest.mark.parametrize(
    ("properties", "kept"), [({}, True), (None, False)], ids=["specvm", "control-stock"]
)
def test_a_flush_covers_the_writes_from_before_a_reconnect(remote, properties, kept):
    history = remote.history()
    with remote.run(properties) as guest:
        writes = [history.write(0, 0, 64), history.write(0, 8, 8)]
        guest.client.run(history.add(Step(writes, flush=False)))
        cut_servers(remote)
        start_servers(remote)
        guest.client.run([Flush(0)])
        assert (guest.disks() == history.state()) == kept
        remote.cut(guest)
    assert (remote.images() == history.state()) == kept


def test_a_server_that_refuses_the_repeated_writes_is_a_storage_error(remote, storage):
    history = remote.history()
    with remote.run({**XSYNC, "journal-size": MIB}) as guest:
        with storage.stalled_syncs(IMAGES):
            guest.client.run(history.flushed_writes(5, sectors=128))
            storage.wait_stalled()
            cut_servers(remote)
        storage.fail_writes(errno.ENOSPC, IMAGES)
        start_servers(remote)
        wait_until_waiting(guest.vm, "storage-error")
        storage.mend()
        wait_for(lambda: not guest.journal()["used"], "write-back to end")
        guest.vm.quit()
    assert_same(remote.images(), history.state())


def test_copies_for_a_reconnect_are_bounded(remote, storage):
    history = remote.history()
    with remote.run({}) as guest:
        before = storage.counters(IMAGES).syncs
        for _ in range(17):
            guest.client.run(history.fill(0)[:-1])
        assert storage.counters(IMAGES).syncs == before + 1


def test_a_uefi_variable_is_durable_before_the_reply_that_follows_it(launch, tmp_path):
    disk = Disk("disk", create_image(tmp_path / "disk", 1))
    properties = {**XSYNC, "journal": str(tmp_path / "journal")}
    devices = [disk, Serial("client", "virtio")]
    vm = launch(Machine(firmware="uefi", memory_mib=256, devices=devices, speculation=properties))
    vm.agent.run(
        "dd if=/dev/zero of=/dev/vda count=1 conv=fsync 2>&-; echo flushed >/dev/port2;"
        f"printf '\\7\\0\\0\\0acknowledged' >{UEFI_VARIABLE}; echo set >/dev/port2"
    )
    assert [vm.channel("client").receive() for _ in range(2)] == ["flushed", "set"]
    vm.kill()
    output("journal", "recover", tmp_path / "journal")
    assert b"acknowledged" in (vm.folder / "uefi-variables.fd").read_bytes()


def test_a_write_to_a_floppy_counts_as_flushed(launch, storage):
    image = create_image(storage.path / "floppy", 1)
    storage.settle()
    drive = Args(["-drive", f"id=floppy,if=floppy,format=raw,file={escape(image)}", "-S"])
    vm = launch(Machine("pc", devices=[drive, storage]), booted=False)
    vm.hmp('qemu-io floppy "write -P 7 0 512"')
    assert vm.qmp("query-speculation")["journal"]["early-flushes"] == 1
    wait_for(lambda: vm.qmp("query-speculation")["journal"]["durable"] > 1, "the sync")
    storage.power_off()
    vm.kill()
    storage.power_on(seed=0, keep=0.0)
    assert image.read_bytes()[:512] == b"\7" * 512
