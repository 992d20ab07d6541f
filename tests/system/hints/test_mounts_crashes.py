# SPDX-License-Identifier: GPL-2.0-or-later
"""xsync mounts through power cuts, resets and failover. Nothing here ever calls fsync."""

import random
import sys
from contextlib import ExitStack

import pytest

from lab.guests.database_guest import cut_power
from lab.guests.kernel import NEWEST
from lab.guests.service import Service
from lab.host import PATIENCE, run, wait_for
from lab.network.lan import LanNic
from tests.support.guests.mounted import (
    MMAP_STORE,
    SHELL_PORT,
    TRACKED_PORT,
    VOLUMES,
    Mounted,
    create_disks,
    mounted_guest,
    mounted_machine,
    restarted,
)
from tests.support.observe import assert_held, assert_nothing_more
from tests.support.sentinels import run_flagged

pytestmark = pytest.mark.fresh(guest=mounted_guest)

AHEAD = 300
DEATHS = {
    "error": "echo test >/sys/fs/ext4/vdb/trigger_fs_error",
    # EXT4_IOC_SHUTDOWN, without a flush of the journal
    "shutdown": """chroot /mnt /usr/bin/perl -e 'open F, "/tmp/ext4"; """
    """ioctl F, 0x8004587d, $how = pack "L", 2 or die'""",
}
# Step n appends, overwrites in place, creates, renames, and unlinks what step n - 2 made.
STEP = (
    "step() { echo $1 >>log; printf %08d $1 1<>counter; echo $1 >new; mv new made-$1; "
    "rm -f made-$(($1 - 2)); echo $1; }"
)


def step_until_cut(guest, seed, port):
    """Each mount's client asks for many steps ahead. Returns the last that each heard of."""
    chance = random.Random(seed)
    guest.run(f"for name in {' '.join(VOLUMES)}; do mkdir /tmp/$name/{seed}; done")
    shells = {name: guest.shell(f"{name}/{seed}", port) for name in VOLUMES}
    for shell in shells.values():
        shell.send("\n".join([STEP, *(f"step {n}" for n in range(1, AHEAD))]))
    heard = {
        name: [int(shell.receive()) for _ in range(chance.randrange(5, 20))]
        for name, shell in shells.items()
    }
    late = cut_power(guest.debian, guest.storage, shells.values())
    return {name: max(heard[name] + more) for name, more in zip(heard, late, strict=True)}


def losses(guest, folder, last):
    """What a client that heard of step `last` finds missing."""

    def read(name):
        return guest.vm.agent.run(f"cat /mnt/tmp/{folder}/{name} 2>/dev/null | tr -d '\\0'")

    made = guest.vm.agent.run(f"ls /mnt/tmp/{folder} 2>/dev/null | sed -n s/made-//p").split()
    newest = max(map(int, made), default=0)
    kept = {
        "append": read("log").split()[:last] == [str(n) for n in range(1, last + 1)],
        "overwrite": int(read("counter") or 0) >= last,
        "create and rename": newest > last or read(f"made-{last}") == str(last),
        "unlink": all(int(each) > last - 2 for each in made),
    }
    return [what for what, is_kept in kept.items() if not is_kept]


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 14), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_every_write_that_a_client_heard_of_survives_a_power_cut(guest, seeds):
    """Odd rounds have the tracker. The plain mount beside the others is the control."""
    guest.storage.set_sync_latency(0.002)
    guest.mount(*VOLUMES)
    with ExitStack() as stack:
        for seed in seeds:
            if seed % 2:
                guest.start_tracker()
            heard = step_until_cut(guest, seed, TRACKED_PORT if seed % 2 else SHELL_PORT)
            stack.close()
            guest.storage.power_on(seed)

            guest = stack.enter_context(restarted(guest))
            for device in (VOLUMES["ext4"].device, VOLUMES["journalled"].device):
                guest.run(f"e2fsck -p -E journal_only {device}; e2fsck -fn {device}")
            guest.mount(*VOLUMES)
            for name, last in heard.items():
                lost = losses(guest, f"{name}/{seed}", last)
                assert bool(lost) == (name == "plain"), f"{name} at step {last}: {lost}"


def read_image(storage, name):
    image = storage.path / "ext4.img"
    run("e2fsck", "-p", "-E", "journal_only", image)
    return run("debugfs", "-R", f"cat {name}", image)


def read_after_cut(guest, name):
    cut_power(guest.debian, guest.storage, [])
    guest.storage.power_on(0, keep=0.0)
    (journal,) = guest.storage.path.glob("*.specvm-journal")
    run(sys.executable, "-m", "specvm", "journal", "recover", journal)
    return read_image(guest.storage, name)


@pytest.mark.thorough
def test_a_write_that_nobody_hears_of_is_committed_anyway(guest):
    guest.mount("ext4")
    # The request never ends, so the guest says nothing.
    run_flagged(guest.vm, "trap 'sleep 600' EXIT; echo unheard >/mnt/tmp/ext4/silent")
    written = guest.storage.counters("*journal").written_bytes
    # Sooner than Linux's own writeback, after 30 s. The first may have begun before the write.
    guest.wait_for_sync(2)
    assert guest.storage.counters("*journal").written_bytes > written
    wait_for(
        lambda: (disk := guest.vm.status().marks["disk"]).committed >= disk.current, "the disk"
    )
    assert read_after_cut(guest, "silent") == "unheard\n"


@pytest.mark.long
@pytest.mark.parametrize("port", [SHELL_PORT, TRACKED_PORT], ids=["untracked", "tracked"])
def test_a_store_to_a_shared_mapping_survives_like_a_write(guest, port):
    guest.mount("ext4")
    if port == TRACKED_PORT:
        guest.start_tracker()
    guest.run("printf blanks >/tmp/ext4/mapped")
    mapper = guest.shell("ext4", port)
    assert mapper.ask(f"{MMAP_STORE} /tmp/ext4/mapped") == "mapped"
    assert mapper.ask("1") == "stored"
    assert read_after_cut(guest, "mapped") == "stored"


@pytest.mark.thorough
def test_lost_writes_hold_output_and_a_reset_drops_it(guest):
    vm, port = guest.vm, guest.vm.channel("port")
    guest.run(
        "mkdir /tmp/small; mount -t tmpfs -o size=6M small /tmp/small;"
        "truncate -s 32M /tmp/small/a;"
        "mke2fs -q -t ext4 -J size=1 /tmp/small/a; mount -t xsync -o loop /tmp/small/a /tmp/ext4"
    )
    vm.agent.run("echo before >/dev/port2")
    assert port.receive() == "before"

    vm.agent.start(
        "sh",
        "dd if=/dev/zero of=/mnt/tmp/ext4/big bs=1M count=8; echo written >/dev/port2;"
        "umount /mnt/tmp/ext4",
    )
    assert vm.wait_event("SPECULATION_MOUNTS_STALLED").data == {"agent": "failed"}
    assert_held(vm, "port", port)

    vm.qmp("system_reset")
    vm.wait_booted()
    assert guest.mounts()["count"] == 0
    assert_nothing_more(Service(vm, "/dev/port2", "port"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("series", "death"),
    [("6.1", "error"), ("6.1", "shutdown"), ("6.12", "error"), (NEWEST, "error")],
)
def test_a_file_system_that_has_given_up_does_not_count_as_synced(start_guest, series, death):
    guest = start_guest(mounted_guest, kernel_series=series)
    vm = guest.vm
    guest.run("mount -o errors=remount-ro /tmp/ext4")
    vm.agent.start("sh", f"mkdir /mnt/tmp/ext4/new; {DEATHS[death]}; echo made >/dev/port2")
    assert vm.wait_event("SPECULATION_MOUNTS_STALLED").data == {"agent": "failed"}
    assert_held(vm, "port", vm.channel("port"))


@pytest.mark.thorough
def test_power_off_without_an_agent_syncs_and_ends(guest):
    guest.mount("ext4")
    guest.kill_agent()
    guest.vm.agent.start("sh", "echo last >/mnt/tmp/ext4/words; poweroff -n -f")
    assert guest.vm.process.wait(PATIENCE) == 0
    assert read_image(guest.storage, "words") == "last\n"


@pytest.mark.thorough
def test_a_mount_goes_on_after_a_failover(launch_cluster, tmp_path):
    pair = launch_cluster(mounted_machine(create_disks(tmp_path, ["ext4"]), LanNic("lan")))
    guest = Mounted.set_up(pair.primary)
    guest.mount("ext4")
    shell = guest.shell("ext4", connect=pair.connect)
    pair.protect()
    shell.send(STEP)
    assert [shell.ask(f"step {n}") for n in (1, 2)] == ["1", "2"]

    pair.fail_over()
    guest.vm = guest.debian.vm = pair.primary
    assert shell.ask("step 3") == "3"
    guest.kill_agent()
    run_flagged(guest.vm, "step 4", shell)
    assert_held(guest.vm, "lan", shell)
    guest.start_agent()
    assert shell.receive() == "4"
    assert not losses(guest, "ext4", 4)
