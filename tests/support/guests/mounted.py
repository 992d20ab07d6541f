# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest of the tests of xsync mounts: one disk for each kind of mount, and remote shells."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lab.guests.agent import tcp_service
from lab.guests.database_guest import DatabaseGuest, database_machine
from lab.guests.guest_tools import ENTER_TOOLS, START_AGENT, with_tools
from lab.host import run, wait_for
from lab.machines.devices import Disk, Nic, Serial
from lab.machines.prepared import copy_images, prepared_state
from lab.machines.saved import resume
from lab.storage import powercut
from tests.support.disk_checks import MIB, XSYNC
from tests.support.sentinels import FLAG_PORT

SHELL_PORT = 7000
TRACKED_PORT = 7001
HELD_LIMIT = 128 << 10
_MAP = (
    """chroot /mnt /usr/bin/perl -e 'open F, "+<", $ARGV[0] or die; $| = 1; """
    """$at = syscall 9, 0, 4096, 3, 1, fileno F, 0; """
)
# read() into a shared mapping: a store that no write() stands behind.
_STORE = """pipe R, W; syswrite W, "stored"; syscall 0, fileno R, $at, 6; print "stored\\n"; """
_FLAG = f"""open P, ">/dev/port"; sysseek P, {FLAG_PORT}, 0; syswrite P, chr $flag; """
# It says "mapped", and stores when it is told a flag. The mapping outlives the answer.
MMAP_STORE = _MAP + 'print "mapped\\n"; $flag = <STDIN>; ' + _STORE + _FLAG + "<STDIN>'"


@dataclass(frozen=True)
class Volume:
    device: str
    type: str
    options: str = "defaults"


VOLUMES = {
    "ext4": Volume("/dev/vdb", "xsync"),
    "xfs": Volume("/dev/vdc", "xsync"),
    "journalled": Volume("/dev/vdd", "xsync.ext4", "data=journal"),
    # Or ext4's own commit would save the control now and then.
    "plain": Volume("/dev/vde", "ext4", "commit=600"),
}
# The shells are outside Debian's chroot, where /tmp/NAME is /mnt/tmp/NAME.
FSTAB = "".join(
    f"{each.device} /tmp/{name} {each.type} {each.options} 0 2\n" for name, each in VOLUMES.items()
)


_SET_UP = f"""{ENTER_TOOLS}
(cd /mnt/tmp; printf '{FSTAB}' >fstab; mkdir {" ".join(VOLUMES)})
{tcp_service(SHELL_PORT, "sh")}
"""


def _format(names):
    # The smallest XFS that mkfs.xfs makes.
    xfs = "truncate -s 300M {0}.img; mkfs.xfs -q -K {0}.img"
    # Or the kernel would zero the inode table and flush, at a random time after the mount.
    options = "-b 4096 -E nodiscard,lazy_itable_init=0"
    ext4 = "truncate -s 32M {0}.img; mke2fs -q -t ext4 " + options + " -L {0} {0}.img"
    return "\n".join((xfs if name == "xfs" else ext4).format(name) for name in names)


def _disks(folder, names):
    return [Disk(name, folder / f"{name}.img") for name in names]


def create_disks(folder, names):
    run("sh", "-ec", _format(names), cwd=folder)
    return _disks(folder, names)


def mounted_machine(disks, *more, **properties):
    speculation = {**XSYNC, "journal-size": 32 * MIB, **properties}
    machine = database_machine(disks[0], speculation, *disks[1:], *more)
    return with_tools(replace(machine, memory_mib=256, modules=[*machine.modules, "xfs", "loop"]))


class Mounted:
    def __init__(self, vm, storage=None):
        self.vm = vm
        self.storage = storage
        self._shells = []
        self.debian = DatabaseGuest(vm)

    @classmethod
    def set_up(cls, vm):
        """For a `mounted_machine` that has just booted."""
        vm.agent.run(f"set -e; {_SET_UP}")
        return cls(vm)

    def start_tracker(self):
        """The shells at TRACKED_PORT are younger than the tracker."""
        self.run("specvm-guest start")
        self.vm.agent.run(tcp_service(TRACKED_PORT, "sh"))

    def run(self, script):
        return self.debian.run(f"export FSTAB_FILE=/tmp/fstab LIBMOUNT_FSTAB=/tmp/fstab; {script}")

    def mount(self, *names):
        self.run(";".join(f"mount /tmp/{name}" for name in names))

    def shell(self, name="", port=SHELL_PORT, connect=None):
        """An outsider's shell, in that mount."""
        client = (connect or self.vm.connect)(port)
        assert client.ask(f"cd /mnt/tmp/{name} && echo ready") == "ready"
        self._shells.append(client)
        return client

    def unmount_all(self):
        while self._shells:
            self._shells.pop().close()
        self.vm.agent.run(
            "for folder in $(grep -o '/mnt/tmp/[a-z0-9]*' /proc/mounts); do\n"
            "    until umount $folder; do sleep 0.05; done\n"
            "done"
        )

    def mounts(self):
        return self.vm.qmp("query-speculation")["mounts"]

    def kill_agent(self):
        """From here on, the guest's answers to the lab may be held too."""
        self.vm.agent.start("sh", "killall -KILL specvm-agent")
        wait_for(lambda: self.mounts()["agent"] == "absent", "the agent to die")

    def start_agent(self, *, wait=True):
        request = self.vm.agent.start("sh", START_AGENT)
        if wait:
            self.vm.agent.result(request)

    def wait_for_sync(self, count=1):
        target = self.mounts()["syncs"] + count
        wait_for(lambda: self.mounts()["syncs"] >= target, "the agent to sync")


def _machine_and_state(storage, **changes):
    devices = [
        Nic("net", forward=[SHELL_PORT, TRACKED_PORT]),
        Serial("uart"),
        Serial("port", "virtio"),
    ]
    disks = _disks(storage.path, VOLUMES)
    machine = mounted_machine(disks, *devices, storage, **{"held-limit": HELD_LIMIT})
    machine = replace(machine, **changes)
    return machine, prepared_state(machine, _format(VOLUMES), _SET_UP)


@contextmanager
def mounted_guest(**changes):
    """Nothing is mounted yet."""
    with (
        tempfile.TemporaryDirectory(prefix="specvm-mounts-") as folder,
        powercut.mount(Path(folder)) as storage,
    ):
        machine, state = _machine_and_state(storage, **changes)
        copy_images(state, machine)
        storage.settle()
        with resume(machine, state) as vm:
            yield Mounted(vm, storage)


@contextmanager
def restarted(guest):
    """A new guest on the disks of one that has ended. It has nothing of them in its RAM."""
    with resume(*_machine_and_state(guest.storage)) as vm:
        yield Mounted(vm, guest.storage)
