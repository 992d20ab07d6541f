# SPDX-License-Identifier: GPL-2.0-or-later
"""The first sync copies a running VM with all its disks."""

import random

import pytest

from lab.host import run, wait_for
from lab.hosts.cluster import replication
from lab.machines.devices import Disk, create_image
from lab.machines.machine import Machine
from lab.network.frames import Frame, Place
from tests.support.guests.crowded import UEFI_VARIABLE
from tests.support.guests.replicated import (
    DISK_MIB,
    MIB,
    assert_takeover_is_refused,
    counters,
    replicated_guest,
    wait_link,
)
from tests.support.observe import refusal

pytestmark = pytest.mark.fresh(guest=replicated_guest)


def writable_disks(machine):
    return [each for each in machine.devices if isinstance(each, Disk)]


def test_first_sync_is_live_and_reports_its_progress(guest):
    pair = guest.pair
    standby = pair.start_standby()
    uri = pair.listen(relay=True)
    pair.link.to_standby.cut(MIB)
    pair.replicate(uri)
    remaining = []
    for step in range(3):
        pair.link.to_standby.wait_struck()
        guest.count(3)
        guest.write_note(f"step{step}")
        if remaining:
            wait_for(
                lambda: replication(guest.vm)["sync"]["remaining"] < remaining[0],
                "the standby to acknowledge what has passed",
            )
        info = replication(guest.vm)
        assert (info["state"], info["link"], info["role"]) == ("syncing", "up", "primary")
        assert info["sync"]["total"] >= (pair.machine.memory_mib + 2 * DISK_MIB) * MIB
        remaining.append(info["sync"]["remaining"])
        pair.link.to_standby.cut(Place(Frame.EPOCH_END, skip=1))
    assert info["sync"]["total"] >= remaining[0] > remaining[-1] > 0

    pair.link.mend()
    pair.wait_protected()
    assert "sync" not in replication(guest.vm)
    assert replication(standby)["session"] == replication(guest.vm)["session"]
    events = guest.vm.events()
    states = [each.data["state"] for each in events if each.name == "SPECULATION_REPLICATION"]
    assert list(dict.fromkeys(states))[-2:] == ["syncing", "protected"]
    assert "STOP" not in [each.name for each in events]
    guest.fail_over()
    guest.assert_note("step2")
    guest.count()


def test_synced_standby_accepts_another_primary_only_when_told(guest):
    pair = guest.pair
    standby = pair.protect()
    assert refusal(pair.listen)
    assert refusal(pair.replicate, replication(standby)["uri"])
    guest.vm.qmp("speculation-unprotect")
    wait_link(standby, "closed")
    guest.write_note("second")
    assert refusal(pair.replicate, replication(standby)["uri"])

    uri = pair.listen()
    assert_takeover_is_refused(standby)
    pair.replicate(uri)
    pair.wait_protected()
    guest.fail_over()
    guest.assert_note("second")
    guest.assert_healthy()


def test_sync_covers_disks_and_flash_skips_holes_and_overwrites_old_data(launch_cluster, tmp_path):
    def disk(name, size_mib, format, **options):
        return Disk(name, create_image(tmp_path / name, size_mib, format), format, **options)

    def scatter(disk, seed):
        chance = random.Random(seed)
        writes = [
            f"-cwrite -q -P {chance.randrange(1, 256)} {chance.randrange(16_000) * 512} 70k"
            for _ in range(30)
        ]
        run("qemu-io", "-f", disk.format, *writes, disk.source)

    disks = [
        disk("raw", 9, "raw"),
        disk("huge-raw", 8192, "raw", bus="scsi"),
        disk("huge-qcow2", 32768, "qcow2", iothread=True),
        disk("overlay", 9, "qcow2", bus="ahci"),
    ]
    backing = disk("backing", 9, "raw")
    run("qemu-img", "rebase", "-u", "-F", "raw", "-b", backing.source, disks[-1].source)
    for seed, each in enumerate([backing, *disks]):
        scatter(each, seed)
    pair = launch_cluster(Machine(firmware="uefi", memory_mib=256, devices=disks))
    (tmp_path / "standby").mkdir()
    used = pair.with_blank_images(pair.machine, tmp_path / "standby")
    for seed, each in enumerate(writable_disks(used), start=100):
        scatter(each, seed)

    variables = {text: UEFI_VARIABLE.replace("Specvm", text) for text in ("Before", "Protected")}

    def set_variable(text):
        pair.primary.agent.run(f"printf '\\7\\0\\0\\0{text}' >{variables[text]}")

    set_variable("Before")
    standby = pair.start_standby(used)
    pair.replicate(pair.listen())
    pair.wait_protected()
    assert counters(standby)["wire-bytes"] < 256 * MIB
    set_variable("Protected")
    pair.primary.agent.run(
        "for disk in /dev/[sv]d?; do "
        "dd if=/dev/urandom of=$disk bs=512 seek=77 count=99 conv=fsync || exit; done"
    )
    flash = [vm.folder / "uefi-variables.fd" for vm in (pair.primary, standby)]
    pair.primary.quit()
    wait_link(standby, "closed")
    standby.qmp("speculation-takeover")
    for text, variable in variables.items():
        assert standby.agent.run(f"tail -c +5 {variable}") == text
    standby.quit()

    assert b"Protected" in flash[1].read_bytes()
    assert flash[0].read_bytes() == flash[1].read_bytes()
    for ours, theirs in zip(disks, writable_disks(used), strict=True):
        run("qemu-img", "compare", "-f", ours.format, "-F", ours.format, ours.source, theirs.source)
        assert theirs.source.stat().st_blocks * 512 < 32 * MIB


@pytest.mark.long
def test_guest_that_outruns_the_link_waits_for_the_last_pass(guest):
    pair, vm = guest.pair, guest.vm
    churn = vm.agent.start("sh", "while [ ! -e /tmp/enough ]; do agent hold 32; done 2>&-")
    pair.start_standby()
    uri = pair.listen(relay=True)
    pair.link.to_standby.rate = 8 * MIB
    pair.replicate(uri)
    wait_for(lambda: vm.status().waiting == ("replica-behind",), "the last pass")
    assert replication(vm)["state"] == "syncing"
    pair.link.to_standby.rate = None
    pair.wait_protected()
    vm.agent.run("touch /tmp/enough")
    vm.agent.result(churn)
    guest.count()
