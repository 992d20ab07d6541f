# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest of the replication tests, which moves from QEMU to QEMU."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from lab.guests.service import Service
from lab.host import wait_for
from lab.hosts.cluster import replication, restored_cluster
from lab.machines.devices import Disk, Nic, Serial, create_image
from lab.machines.machine import Machine
from lab.network.frames import Frame, Place
from lab.network.lan import LanNic
from tests.support.observe import assert_kernel_is_healthy, assert_waits_for, refusal, run_state

PORT = 7000
LAN_MAC = "52:54:00:00:00:01"
DISKS = ("/dev/vda", "/dev/vdb")
DISK_MIB = 16
HELD_PAGES = 2048
MIB = 1 << 20

_LOADED_BLOCKS = 256
# Past what the load writes.
_NOTE = "bs=4k count=1 conv=sync"
_NOTE_BLOCK = 1024


def replicated_machine(folder, *more, **properties):
    disks = [
        Disk(format, create_image(folder / f"disk.{format}", DISK_MIB, format), format)
        for format in ("raw", "qcow2")
    ]
    return Machine(
        memory_mib=192,
        devices=[LanNic("lan"), Nic("net"), Serial("port", "virtio"), *disks, *more],
        speculation={"journal-size": 32 * MIB, **properties},
    )


def counters(vm):
    return replication(vm)["counters"]


def wait_link(vm, state):
    wait_for(lambda: replication(vm).get("link") == state, f"the link to be {state}")


def wait_epochs(vm, count):
    target = counters(vm)["epochs"] + count
    wait_for(lambda: counters(vm)["epochs"] >= target, f"{count} more epochs")


def assert_takeover_is_refused(standby):
    assert "no whole epoch" in refusal(standby.qmp, "speculation-takeover")
    info = replication(standby)
    assert (info["state"], info["synced"], run_state(standby)) == ("standby", False, "inmigrate")


class Replicated:
    """`client` holds one TCP connection to a counter for the guest's whole life.

    `frames` and `port` are counters on channels where nothing is sent again.
    """

    def __init__(self, pair):
        self.pair = pair
        self.vm.agent.call("hold", HELD_PAGES * 4096 // MIB)
        self.vm.agent.call("serve", PORT)
        self.client = pair.connect(PORT)
        self.frames = Service(self.vm, "net")
        self.port = Service(self.vm, "/dev/port2", "port")
        self._counted = 0
        self.count()

    @property
    def vm(self):
        return self.pair.primary

    def request(self):
        self.client.send("add")

    def expect_reply(self):
        """The next number, with no gap, repeat or reset."""
        self._counted += 1
        assert self.client.receive() == str(self._counted)

    def count(self, times=1):
        for _ in range(times):
            self.request()
            self.expect_reply()

    def request_held_reply(self, source="replica"):
        self.request()
        assert_waits_for(self.vm, source, "lan", self.client)

    def fail_over(self):
        self.pair.fail_over()
        self.follow()

    def take_over(self):
        """Leaves the old primary as it is, and returns it."""
        self.pair.standby.qmp("speculation-takeover")
        old = self.pair.promote()
        self.follow()
        return old

    def follow(self):
        self.frames.follow(self.vm, "net")
        self.port.follow(self.vm, "port")

    def start_large_epoch(self):
        """Leaves the relay cut before the first frame of an epoch that has several."""
        self.pair.link.to_standby.cut(Place(Frame.EPOCH_PART))
        self.vm.agent.start("hold", HELD_PAGES * 4096 // MIB)
        self.pair.link.to_standby.wait_struck()

    def write_note(self, text):
        """Put a word in RAM and, flushed, on both disks."""
        self.vm.agent.run(self.note_script(text))

    def note_script(self, text):
        write = f"dd if=/tmp/note of=$disk seek={_NOTE_BLOCK} {_NOTE},fsync oflag=direct 2>&-"
        return f"set -e; echo {text} >/tmp/note; for disk in {' '.join(DISKS)}; do {write}; done"

    def notes(self):
        """The words in RAM and on the disks, which should be one."""
        read = f"dd if=$disk skip={_NOTE_BLOCK} {_NOTE} iflag=direct 2>&- | tr -d '\\0'"
        script = f"cat /tmp/note; for disk in {' '.join(DISKS)}; do {read}; done"
        return self.vm.agent.run(script).split()

    def assert_note(self, text):
        assert self.notes() == [text] * (1 + len(DISKS))

    @contextmanager
    def loaded(self):
        """The guest rewrites memory and disks meanwhile, and checks each against the other."""
        for disk in DISKS:
            self.vm.agent.call("disk-load", disk, _LOADED_BLOCKS, 5000)
        churn = "while usleep 20000; do dd if=/dev/urandom of=/tmp/churn bs=16k count=4; done"
        process = self.vm.agent.run(f"({churn}) >/dev/null 2>&1 & echo $!")
        yield
        self.vm.agent.run(f"kill {process}")
        steps, faults = map(int, self.vm.agent.call("disk-load-stop").split())
        assert steps > 0
        assert faults == 0

    def assert_healthy(self):
        self.count()
        for service in (self.frames, self.port):
            assert service.outside.ask("healthy") == "healthy"
        assert_kernel_is_healthy(self.vm)


@contextmanager
def replicated_guest():
    with (
        tempfile.TemporaryDirectory() as folder,
        restored_cluster(replicated_machine(Path(folder))) as pair,
    ):
        yield Replicated(pair)
