# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest of the tests of xsync mounts: one disk for each kind of mount, and remote shells."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lab.guests.database_guest import database_machine
from lab.guests.guest_tools import START_AGENT, enter_tools, with_tools
from lab.host import run, wait_for
from lab.machines.booted import restore
from lab.machines.devices import Disk, Nic, Serial, create_image
from lab.storage import powercut
from tests.support.disk_checks import MIB, XSYNC

SHELL_PORT = 7000
TRACKED_PORT = 7001
HELD_LIMIT = 128 << 10
_MAP = (
    """chroot /mnt /usr/bin/perl -e 'open F, "+<", $ARGV[0] or die; $| = 1; """
    """$at = syscall 9, 0, 4096, 3, 1, fileno F, 0; """
)
# read() into a shared mapping: a store that no write() stands behind.
_STORE = (
    """pipe R, W; syswrite W, "stored"; syscall 0, fileno R, $at, 6; print "stored\\n"; <STDIN>'"""
)
MMAP_STORE = _MAP + _STORE
MMAP_STORE_WHEN_TOLD = _MAP + 'print "mapped\\n"; <STDIN>; ' + _STORE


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


def create_disks(folder, names=tuple(VOLUMES)):
    def create(name):
        # The smallest XFS that mkfs.xfs makes.
        path = create_image(folder / f"{name}.img", 300 if name == "xfs" else 32)
        if name == "xfs":
            run("mkfs.xfs", "-q", "-K", path)
        else:
            run("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-E", "nodiscard", "-L", name, path)
        return Disk(name, path)

    return [create(name) for name in names]


def mounted_machine(disks, *more, **properties):
    speculation = {**XSYNC, "journal-size": 32 * MIB, **properties}
    machine = database_machine(disks[0], speculation, *disks[1:], *more)
    return with_tools(replace(machine, memory_mib=256, modules=[*machine.modules, "xfs", "loop"]))


class Mounted:
    def __init__(self, vm, storage=None):
        self.vm = vm
        self.storage = storage
        self._shells = []
        self.debian = enter_tools(vm)
        self.run(f"printf '{FSTAB}' >/tmp/fstab; cd /tmp; mkdir {' '.join(VOLUMES)}")
        self._listen(SHELL_PORT)

    def _listen(self, port):
        self.vm.agent.run(
            f"nc -ll -p {port} -e sh </dev/null >/dev/null 2>&1 & echo $! >/tmp/listener-{port}\n"
            f"until netstat -ltn | grep -q :{port}; do sleep 0.05; done"
        )

    def start_tracker(self):
        """The shells at TRACKED_PORT are younger than the tracker."""
        self.run("specvm-guest start")
        self._listen(TRACKED_PORT)

    def stop_tracker(self):
        self.vm.agent.run(f"kill $(cat /tmp/listener-{TRACKED_PORT})")
        self.run("specvm-guest stop")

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


def shared_machine(storage):
    devices = [
        Nic("net", forward=[SHELL_PORT, TRACKED_PORT]),
        Serial("uart"),
        Serial("port", "virtio"),
    ]
    disks = create_disks(storage.path)
    storage.settle()
    return mounted_machine(disks, *devices, storage, **{"held-limit": HELD_LIMIT})


@contextmanager
def mounted_guest():
    with (
        tempfile.TemporaryDirectory(prefix="specvm-mounts-") as folder,
        powercut.mount(Path(folder)) as storage,
        restore(shared_machine(storage)) as vm,
    ):
        yield Mounted(vm, storage)
