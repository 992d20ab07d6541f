# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest with the tracker, actors, and a disk whose flushes can be kept from committing."""

import json
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

from lab.guests.driver import HintDevice
from lab.guests.kernel import DEFAULT_SERIES
from lab.guests.tracker import BPF_LSM, Tracker
from lab.machines.devices import Disk, Nic
from lab.machines.machine import Machine
from lab.machines.prepared import copy_images, prepared_state
from lab.machines.saved import resume
from lab.programs.actor import PORT, START_ROOT, Actor, actor_binary, call
from lab.programs.crowd import crowd_binary
from lab.storage import powercut
from tests.support.channels.stage import CREATE, set_handler
from tests.support.sentinels import settle

_FORMAT = "truncate -s 32M data.img; mke2fs -q -t ext4 -b 4096 -E lazy_itable_init=0 data.img"
# Changing the preemption takes seconds under TCG. Linux 7 has "lazy" in place of "voluntary".
_SET_UP = f"""
mkdir /dev/pts /data
mount -t devpts devpts /dev/pts
mount -t debugfs debugfs /sys/kernel/debug
mount -t tmpfs tmpfs /tmp
mount -t ext4 -o noatime,commit=3600 /dev/vda /data
mkdir /data/flushed
ip link set lo up
file=/sys/kernel/debug/sched/preempt
grep -q $preempt $file || preempt=lazy
echo $preempt >$file
{START_ROOT}
"""


class Tracked:
    """Every other actor descends from `root`, which takes part in nothing."""

    def __init__(self, vm, storage):
        self.vm = vm
        self._storage = storage
        self.root = Actor.root(vm)
        # Overwriting it changes no directory, which others would look into.
        self._flushed = self.root.do(call("open", "/data/flushed/file", CREATE, 0o600))[0]
        self.root.do(*self.flush(), set_handler(signal.SIGCHLD, signal.SIG_IGN))
        self._names = 0

    def flush(self):
        return [call("pwrite64", self._flushed, "data", 4, 0), call("fsync", self._flushed)]

    def new_folder(self, parent="/data"):
        self._names += 1
        self.root.do(call("mkdir", f"{parent}/{self._names}", 0o777))
        return f"{parent}/{self._names}"

    def wait_committed(self):
        # The agent's reply waits for all that the VM depends on.
        self.vm.agent.call("echo")

    @contextmanager
    def slow_disk(self):
        """Within the block, nothing that is flushed commits."""
        self.wait_committed()
        with self._storage.stalled_syncs():
            yield
        self.wait_committed()

    def start_afresh(self):
        self.root.dismiss_others()

    def fork(self):
        """A child of the root that can wait for its own children."""
        actor = self.root.fork()
        actor.do(set_handler(signal.SIGCHLD, signal.SIG_DFL))
        return actor

    def command(self, arguments):
        return json.loads(self.vm.agent.run(f"specvm-guest {arguments} --json"))


@contextmanager
def tracked_guest(series=DEFAULT_SERIES, memory_mib=256, preempt="voluntary"):
    with (
        tempfile.TemporaryDirectory() as scratch,
        powercut.mount(Path(scratch, "storage")) as storage,
    ):
        image = storage.path / "data.img"
        network = Nic("net", forward=[PORT])
        machine = Machine(
            cpus=2,
            memory_mib=memory_mib,
            devices=[Disk("data", image), storage, network, HintDevice(), Tracker()],
            speculation={"xsync": True, "rollback": False, "journal-size": 64 << 20},
            modules=["crc32c_generic", "ext4", "overlay", "veth", "nft_chain_nat", "nft_redir"],
            files={"/bin/actor": actor_binary(), "/bin/crowd": crowd_binary()},
            kernel_args=f"{BPF_LSM} ipv6.disable=0",
            kernel_series=series,
        )
        state = prepared_state(machine, _FORMAT, f"preempt={preempt}; {_SET_UP}")
        copy_images(state, machine)
        with resume(machine, state) as vm:
            yield Tracked(vm, storage)


def restart(guest, options=""):
    guest.vm.agent.run(f"specvm-guest stop && specvm-guest start {options}", timeout=300)
    guest.root.do()


def assert_answers(actor):
    actor.start()
    assert actor.reply() is not None, f"the reply of {actor.pid} is held"


def assert_is_held(actor):
    """For a reply that is known to have been sent."""
    assert actor.unanswered
    settle(actor.vm)
    assert actor.reply(0) is None, f"the reply of {actor.pid} got out"
