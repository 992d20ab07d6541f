# SPDX-License-Identifier: GPL-2.0-or-later
"""What the failover tests share: supervisors, an arbiter, and a record of who spoke."""

import re
from contextlib import ExitStack, closing

from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import wait_state
from lab.hosts.supervisor import Supervisor
from specvm.arbiter import open_arbiter
from tests.support.guests.replicated import wait_link
from tests.support.observe import run_state

SUPERSEDED = 3
# Where silence is the subject. A busy host must still not end the first sync.
SHORT_TIMEOUT_MS = 4000

_TICKER = "n=0; while usleep 100000; do n=$((n + 1)); echo tick $$ $n. >/dev/ttyS0; done"


def restart(pair, vm):
    """Another QEMU on the images and journal of one that has exited."""
    vm.process.wait(PATIENCE)
    return pair.start(pair.machine_of(vm), pair.host_of(vm))


def assert_superseded(supervisor, vm):
    assert supervisor.wait_exit() == SUPERSEDED, supervisor.log()
    assert "need a new sync" in supervisor.log()
    assert vm.process.wait(PATIENCE) == 0


class Drill(ExitStack):
    """The guest counts on its console, of which each QEMU has its own.

    So the consoles record all that each side has ever released.
    """

    def __init__(self, guest):
        super().__init__()
        self.guest, self.pair = guest, guest.pair
        self.arbiter = self.pair.arbiter
        self._supervisors = {}
        self._ticker = guest.vm.agent.run(f"sh -c '{_TICKER}' >/dev/null 2>&1 & echo $!")
        self.wait_ticks(guest.vm, 1)

    def protect(self, on_loss="wait", **options):
        self.pair.protect(on_loss=on_loss, **options)
        return self.pair.primary, self.pair.standby

    def supervise(self, *vms):
        for vm in vms:
            supervisor = self.enter_context(closing(Supervisor(self.pair, vm, self.arbiter)))
            self.callback(lambda supervisor=supervisor: print(supervisor.log()))
            self._supervisors[vm] = supervisor
        for vm in vms:
            self._supervisors[vm].wait_log()
        return [self._supervisors[vm] for vm in vms]

    def winner(self, vm):
        return open_arbiter(self.arbiter).winner(vm.status().replication.session)

    def follow_standby(self):
        wait_state(self.pair.standby, "off")
        self.pair.promote()
        self.guest.follow()

    def ticks(self, *vms):
        """On these consoles, joined: a line can begin on one and end on the next."""
        text = "".join(vm.console() for vm in vms)
        return [int(tick) for tick in re.findall(rf"tick {self._ticker} (\d+)\.", text)]

    def wait_ticks(self, vm, count=3):
        target = len(self.ticks(vm)) + count
        wait_for(lambda: len(self.ticks(vm)) >= target, "the guest to count on")

    def speakers(self):
        """The QEMUs that have released output, which they must have done one after another."""
        self.wait_ticks(self.guest.vm)
        spoken = {vm: ticks for vm in self.pair.vms if (ticks := self.ticks(vm))}
        history = [tick for ticks in spoken.values() for tick in ticks]
        assert history == sorted(set(history)), f"two sides have spoken: {list(spoken.values())}"
        return list(spoken)

    def assert_both_wait(self, primary, standby):
        """Leaves a request unanswered."""
        wait_state(primary, "lost")
        wait_link(standby, "lost")
        self.guest.request_held_reply()
        assert run_state(standby) == "inmigrate"

    def expect_one_survivor(self, primary, standby):
        """One side's supervisor ends it, and only the other has spoken since."""
        sides = (primary, standby)
        (loser,) = wait_for(
            lambda: [vm for vm in sides if vm.process.poll() is not None], "a side to lose"
        )
        assert_superseded(self._supervisors[loser], loser)
        if loser is primary:
            self.follow_standby()
        assert self.speakers() == ([primary, standby] if loser is primary else [primary])
        return self.guest.vm
