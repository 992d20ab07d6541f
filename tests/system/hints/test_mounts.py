# SPDX-License-Identifier: GPL-2.0-or-later
"""xsync mounts in a running guest: what is held, the agent, and mounting itself."""

import pytest

from lab.guests.driver import MODULE_IN_GUEST
from lab.host import PATIENCE, LabError, run, wait_for
from lab.machines.devices import Disk, Nic, Serial
from lab.machines.vm import boot, held_items
from tests.support.disk_checks import MIB
from tests.support.guests.mounted import (
    HELD_LIMIT,
    MMAP_STORE,
    SHELL_PORT,
    TRACKED_PORT,
    Mounted,
    create_disks,
    mounted_guest,
    mounted_machine,
)
from tests.support.observe import assert_held, assert_kernel_is_healthy
from tests.support.sampling import sampled
from tests.support.sentinels import assert_silent, flag, run_flagged

pytestmark = pytest.mark.fresh(guest=mounted_guest)

WRITE = "echo data >>file; echo written"
HINT_DEVICE = "$(dirname $(grep -l 'v00001AF4d000010F5' /sys/bus/pci/devices/*/modalias))"


def refusal(guest, script):
    with pytest.raises(LabError) as refused:
        guest.run(script)
    assert guest.vm.agent.run("grep -c /mnt/tmp/ /proc/mounts || true") == "0"
    return str(refused.value).split("in the guest: ")[1]


def assert_write_waits_for_the_disk(guest, shell):
    with guest.storage.stalled_syncs("*journal"):
        run_flagged(guest.vm, WRITE, shell)
        guest.storage.wait_stalled()
        assert_held(guest.vm, "net", shell)
    assert shell.receive() == "written"


@pytest.mark.parametrize("name", [pytest.param("ext4", marks=pytest.mark.quick), "xfs"])
def test_reply_to_a_write_without_fsync_waits_for_the_disk(guest, name):
    guest.mount(name)
    assert_write_waits_for_the_disk(guest, guest.shell(name))


def test_on_a_plain_mount_it_does_not(guest):
    guest.mount("plain")
    shell = guest.shell("plain")
    assert shell.ask(f"{WRITE}; sync") == "written"
    assert shell.ask("echo synced") == "synced"
    with guest.storage.stalled_syncs("*journal"):
        assert shell.ask(WRITE) == "written"


def test_with_the_tracker_only_those_wait_who_know_of_a_change(guest):
    guest.mount("ext4", "xfs", "plain")
    guest.start_tracker()
    for name in ("ext4", "xfs"):
        guest.run(f"cd /tmp/{name}; : >file; printf blanks >mapped")
        writer, reader, mapper, bystander = (
            guest.shell(each, TRACKED_PORT) for each in (name, name, name, "plain")
        )
        assert mapper.ask(f"{MMAP_STORE} /tmp/{name}/mapped") == "mapped"
        with guest.storage.stalled_syncs("*journal"):
            run_flagged(guest.vm, WRITE, writer)
            guest.storage.wait_stalled()
            run_flagged(guest.vm, "read line <file; echo $line", reader)
            with flag(guest.vm) as number:
                mapper.send(str(number))
            assert bystander.ask(WRITE) == "written"
            assert_silent(guest.vm, writer, reader, mapper)
        assert [each.receive() for each in (writer, reader, mapper)] == [
            "written",
            "data",
            "stored",
        ]


@pytest.mark.thorough
def test_a_mapping_that_is_older_than_the_xsync_mount_waits_too(guest):
    guest.mount("plain")
    guest.run("mount -t ext4 /dev/vdb /tmp/ext4; printf blanks >/tmp/ext4/mapped")
    guest.start_tracker()
    mapper, bystander = (guest.shell(each, TRACKED_PORT) for each in ("ext4", "plain"))
    assert mapper.ask(f"{MMAP_STORE} /tmp/ext4/mapped") == "mapped"
    guest.run("mount -o remount /tmp/ext4")
    with guest.storage.stalled_syncs("*journal"):
        with flag(guest.vm) as number:
            mapper.send(str(number))
        guest.storage.wait_stalled()
        assert bystander.ask(WRITE) == "written"
        assert_silent(guest.vm, mapper)
    assert mapper.receive() == "stored"


@pytest.mark.long
def test_unsynced_writes_that_a_snapshot_brings_back_are_synced_again(tmp_path):
    (disk,) = create_disks(tmp_path, ["ext4"])
    run("qemu-img", "convert", "-O", "qcow2", tmp_path / "ext4.img", tmp_path / "ext4.qcow2")
    disk = Disk(disk.id, tmp_path / "ext4.qcow2", format="qcow2")
    with boot(mounted_machine([disk], Nic("net", forward=[SHELL_PORT, TRACKED_PORT]))) as vm:
        guest = Mounted.set_up(vm)
        guest.mount("ext4")
        guest.start_tracker()

        def monitor(line):
            assert vm.qmp("human-monitor-command", {"command-line": line}) == ""

        def read_file():
            reader = vm.connect(TRACKED_PORT)
            reader.send("read line </mnt/tmp/ext4/file; echo $line")
            return reader

        # Only the stopped agent keeps this write from being synced before the snapshot.
        vm.agent.start("sh", "killall -STOP specvm-agent; echo data >/mnt/tmp/ext4/file")
        wait_for(lambda: held_items(vm, "agent"), "the write")
        monitor("savevm unsynced")
        vm.agent.run("killall -CONT specvm-agent")
        assert read_file().receive() == "data"

        monitor("loadvm unsynced")
        reader = read_file()
        assert_held(vm, "net", reader)
        assert "mount" in next(c for c in vm.status().channels if c.name == "net").waits_for
        vm.agent.start("sh", "killall -CONT specvm-agent")
        assert reader.receive() == "data"


def test_a_dead_agent_holds_output_and_says_so(guest):
    guest.mount("ext4")
    shell = guest.shell("ext4")
    guest.kill_agent()
    run_flagged(guest.vm, WRITE, shell)
    assert guest.vm.wait_event("SPECULATION_MOUNTS_STALLED").data == {"agent": "absent"}
    assert "Start specvm-agent in the guest" in guest.vm.qemu_output()
    assert_held(guest.vm, "net", shell)
    assert "mount" in next(each for each in guest.vm.status().channels if each.held_items).waits_for
    guest.start_agent()
    assert shell.receive() == "written"


@pytest.mark.long
def test_an_agent_that_hangs_is_called_late(guest):
    guest.mount("ext4")
    guest.vm.agent.start("sh", "killall -STOP specvm-agent")
    assert guest.vm.wait_event("SPECULATION_MOUNTS_STALLED").data == {"agent": "late"}
    guest.vm.agent.run("killall -CONT specvm-agent")
    assert guest.mounts()["agent"] == "running"


def test_a_sync_in_a_speculation_that_fails_releases_nothing(guest):
    guest.mount("ext4")
    port = guest.vm.channel("port")
    guest.kill_agent()
    guest.vm.agent.start("sh", "echo data >/mnt/tmp/ext4/file; echo written >/dev/port2")
    assert_held(guest.vm, "port", port)

    def sync_in(attempt):
        syncs = guest.mounts()["syncs"]
        guest.start_agent(wait=False)
        wait_for(lambda: guest.mounts()["syncs"] > syncs, f"a sync in speculation {attempt.id}")
        assert_silent(guest.vm, port)

    with guest.vm.speculate() as attempt:
        sync_in(attempt)
        attempt.fail()
    assert guest.mounts()["agent"] == "absent"
    assert_silent(guest.vm, port)
    with guest.vm.speculate() as attempt:
        sync_in(attempt)
    assert port.receive() == "written"


def test_output_that_waits_for_a_sync_does_not_block_an_allowed_channel(guest):
    guest.mount("ext4")
    guest.kill_agent()
    request = guest.vm.agent.start("sh", "echo held >/dev/port2; echo before")
    assert_held(guest.vm, "port", guest.vm.channel("port"))
    assert_held(guest.vm, "agent", guest.vm.channel("agent"))
    with guest.vm.speculate():
        assert guest.vm.agent.result(request) == "before"
        guest.start_agent()
        assert_silent(guest.vm, guest.vm.channel("port"))
    assert guest.vm.channel("port").receive() == "held"


def test_a_rollback_takes_back_a_mount_and_an_unmount(guest):
    with guest.vm.speculate() as attempt:
        guest.mount("ext4")
        assert guest.mounts()["count"] == 1
        attempt.fail()
    assert guest.mounts()["count"] == 0
    guest.mount("ext4")
    with guest.vm.speculate() as attempt:
        guest.run("umount /tmp/ext4")
        attempt.fail()
    assert_write_waits_for_the_disk(guest, guest.shell("ext4"))


@pytest.mark.parametrize("channel", ["net", "uart", "port"])
@pytest.mark.thorough
def test_a_full_gate_pushes_back_and_lets_the_guest_run(guest, channel):
    guest.mount("ext4")
    lines = 3 * HELD_LIMIT // 100
    flood = f"seq -f %099g {lines}"
    outside = guest.shell() if channel == "net" else guest.vm.channel(channel)
    guest.kill_agent()
    if channel == "net":
        # TCP sends little that is not acknowledged, so a port fills the gate.
        guest.vm.agent.start("sh", f"chroot /mnt /usr/bin/{flood} >/dev/port2 2>&1 &")
        wait_until_full(guest)
        outside.send(f"chroot /mnt /usr/bin/{flood}")
    else:
        device = "/dev/ttyS1" if channel == "uart" else "/dev/port2"
        guest.vm.agent.start("sh", f"chroot /mnt /usr/bin/{flood} >{device} 2>&1 &")
        wait_until_full(guest)
    # The guest still runs, and has had time to fill the gate further.
    run_flagged(guest.vm, "true")
    assert_silent(guest.vm, outside)
    assert guest.vm.status().held_bytes < 2 * HELD_LIMIT
    assert not guest.vm.status().waiting

    guest.start_agent(wait=False)
    for stream in [guest.vm.channel("port"), outside] if channel == "net" else [outside]:
        assert [int(stream.receive()) for _ in range(lines)] == list(range(1, lines + 1))


@pytest.mark.thorough
def test_a_device_that_cannot_push_back_stops_the_guest_in_the_end(launch, tmp_path):
    disks = create_disks(tmp_path, ["ext4"])
    console = Serial("hvc", "console")
    guest = Mounted.set_up(launch(mounted_machine(disks, console, **{"held-limit": HELD_LIMIT})))
    guest.mount("ext4")
    guest.kill_agent()
    guest.vm.agent.start("sh", "{ stty raw; cat /dev/zero; } </dev/hvc0 >/dev/hvc0 &")
    wait_for(lambda: guest.vm.status().waiting, "the vCPUs to wait", 5 * PATIENCE)
    assert guest.vm.qmp("query-speculation")["waiting"] == ["held-limit"]
    held = guest.vm.status().held_bytes
    assert 60 * MIB < held < 65 * MIB
    assert_silent(guest.vm, guest.vm.channel("hvc"))
    assert guest.vm.status().held_bytes == held


def wait_until_full(guest):
    wait_for(lambda: guest.vm.status().held_bytes > HELD_LIMIT // 2, "the gate to fill")


def test_fstab_lines_are_checked_and_mounted(guest):
    assert "ext4: clean" in guest.run("fsck -p -T /tmp/ext4")
    guest.run("mount -a; mount -a")
    assert guest.run("specvm-guest mounts").split() == ["/dev/vdb", "/dev/vdc", "/dev/vdd"]
    assert "data=journal" in guest.run("findmnt -no OPTIONS /tmp/journalled")
    assert guest.mounts()["count"] == 3
    guest.unmount_all()
    assert guest.mounts()["count"] == 0


def test_it_lasts_until_the_last_unmount_and_no_longer(guest):
    guest.run("mount -t xsync -o noatime LABEL=ext4 /tmp/ext4; mount --bind /tmp/ext4 /tmp/plain")
    shell = guest.shell("plain")
    guest.run("umount /tmp/ext4; umount --lazy /tmp/plain")
    assert_write_waits_for_the_disk(guest, shell)
    assert shell.ask("cd /; echo left") == "left"
    guest.run("mount -t ext4 /dev/vdb /tmp/ext4")
    assert guest.mounts()["count"] == 0


def test_a_remount_makes_an_xsync_mount_as_for_the_root(guest):
    guest.run("mount -t ext4 -o ro /dev/vdb /tmp/ext4; mount -o remount /tmp/ext4")
    assert_write_waits_for_the_disk(guest, guest.shell("ext4"))
    guest.run("mount -o remount,ro /tmp/ext4")
    assert guest.run("findmnt -no OPTIONS /tmp/ext4").startswith("ro,")


def test_a_frozen_mount_does_not_hold_output(guest):
    guest.mount("ext4", "xfs")
    for verb in ("freeze", "unfreeze"):
        guest.run(f"fsfreeze --{verb} /tmp/ext4; fsfreeze --{verb} /tmp/xfs")
    assert not held_items(guest.vm, "agent")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    sampled(
        [
            ("-t xsync /dev/null", "needs ext4 or XFS, not an unknown file system"),
            ("-t xsync.vfat /dev/vdb", "needs ext4 or XFS, not vfat"),
            ("-t xsync.xfs /dev/vdb", "wrong fs type"),
            ("-t xsync /dev/missing", "/dev/missing: No such file"),
            ("-t xsync -o noatime,nobarrier /dev/vdb", "with 'nobarrier'"),
            ("-t xsync -o _netdev /dev/vdb", "with '_netdev'"),
        ],
        every=2,
    ),
)
def test_what_cannot_keep_the_promise_is_not_mounted(guest, arguments, reason):
    assert reason in refusal(guest, f"mount {arguments} /tmp/ext4")


@pytest.mark.long
def test_one_mount_too_many_is_refused(guest):
    guest.run("cd /tmp; truncate -s 256K small; mke2fs -q -t ext4 -O ^has_journal small")
    mount = "cp /tmp/small /tmp/$n.img; mkdir /tmp/m$n; mount -t xsync -o loop /tmp/$n.img /tmp/m$n"
    for first in range(0, 64, 8):
        guest.run(f"set -e; for n in $(seq {first} {first + 7}); do {mount}; done")
    with pytest.raises(LabError, match="64"):
        guest.run(f"n=64; {mount}")
    assert guest.mounts()["count"] == 64


def test_mounting_fails_without_agent_driver_or_device(guest):
    assert "another agent is running" in refusal(guest, "specvm-agent")
    guest.kill_agent()
    assert "specvm-agent is not running" in refusal(guest, "mount /tmp/ext4")
    guest.vm.agent.run("rmmod specvm")
    assert "driver does not load" in refusal(guest, "mount /tmp/ext4")
    guest.vm.agent.run(f"echo 1 >{HINT_DEVICE}/remove")
    assert "has no specvm-pci device" in refusal(guest, "mount /tmp/ext4")

    guest.vm.agent.run(f"echo 1 >/sys/bus/pci/rescan; insmod {MODULE_IN_GUEST}")
    guest.start_agent()
    guest.mount("ext4")
    assert_write_waits_for_the_disk(guest, guest.shell("ext4"))
    assert_kernel_is_healthy(guest.vm)


def test_output_stays_held_while_the_driver_is_unbound(guest):
    guest.mount("ext4")
    shell = guest.shell("ext4")
    driver, address = "/sys/bus/pci/drivers/specvm", f"$(basename {HINT_DEVICE})"
    run_flagged(guest.vm, f"echo {address} >{driver}/unbind; {WRITE}", shell)
    guest.vm.wait_event("SPECULATION_MOUNTS_STALLED")
    assert_silent(guest.vm, shell)
    guest.vm.agent.run(f"echo {address} >{driver}/bind")
    assert shell.receive() == "written"
