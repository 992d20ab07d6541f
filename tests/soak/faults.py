# SPDX-License-Identifier: GPL-2.0-or-later
"""The faults. A step of the soak begins a hardship, and strikes a blow while that lasts."""

import errno
from collections.abc import Callable
from dataclasses import dataclass, field

from specvm.arbiter import open_arbiter
from tests.soak.checker import Checker
from tests.soak.clients import EVERYONE
from tests.soak.crew import Crew
from tests.soak.guest import NAME
from tests.soak.site import Side, Site

# After a failed sync of an image, the VM may need a restart.
_JOURNAL = "journal"


@dataclass
class Scene:
    """The sides have the roles that they had when the step began."""

    site: Site
    crew: Crew
    checker: Checker
    primary: Side
    standby: Side
    session: str
    # What has to happen after the hardship, and before the dead come back.
    due: list[Callable[[], None]] = field(default_factory=list)

    def await_verdict(self) -> None:
        """With the primary dead, the standby has to win, unless the primary already had."""
        arbiter = open_arbiter(str(self.site.arbiter))
        self.crew.expect(lambda: arbiter.winner(self.session), "a side to claim")
        if arbiter.winner(self.session) == "primary":
            self.checker.allow_boot()

    def await_service(self) -> None:
        """Twice, since one reply may have been on its way."""
        for _ in range(2):
            before = self.checker.progress()
            for client in EVERYONE:
                self.crew.expect(
                    lambda: self.checker.progress()[client] > before[client],  # noqa: B023
                    f"progress of {client}",
                )


Fault = Callable[[Scene], object]


def _kill_primary(scene: Scene) -> None:
    scene.primary.signal_qemu("KILL")
    scene.due.append(scene.await_verdict)


def _cut_primary(scene: Scene) -> None:
    scene.primary.cut_power()
    scene.due.append(scene.await_verdict)


def _cut_both(scene: Scene) -> None:
    scene.checker.allow_boot()
    scene.standby.cut_power()
    scene.primary.cut_power()


def _cut_one_then_other(scene: Scene) -> None:
    """The disks that the guest boots from are the standby's."""

    def cut_survivor() -> None:
        scene.await_service()
        scene.checker.allow_boot()
        scene.standby.cut_power()

    _cut_primary(scene)
    scene.due.append(cut_survivor)


def _break_sync(scene: Scene) -> None:
    def cut_new_standby() -> None:
        def is_renewing() -> bool:
            now = status.replication if (status := scene.primary.status()) else None
            return bool(now and now.session != scene.session)

        scene.crew.expect(is_renewing, "a new first sync")
        scene.standby.cut_power()

    scene.standby.signal_qemu("KILL")
    scene.due.append(cut_new_standby)


def _switch_over(scene: Scene) -> None:
    """A hardship may make it fail, which must do no harm."""
    host = scene.primary.host
    pid = host.start("switchover", "specvm", "switchover", NAME)
    scene.due.append(lambda: scene.crew.expect(lambda: not host.is_running(pid), "switchover"))


HARDSHIPS: dict[str, Fault] = {
    "calm": lambda scene: None,
    "slow-link": lambda scene: scene.primary.limit_link("1mbit"),
    "slow-primary-disk": lambda scene: scene.primary.storage.set_sync_latency(0.5),
    "slow-standby-disk": lambda scene: scene.standby.storage.set_sync_latency(0.5),
    "full-primary-disk": lambda scene: scene.primary.storage.fail_writes(errno.ENOSPC),
    "full-standby-disk": lambda scene: scene.standby.storage.fail_writes(errno.ENOSPC),
    "failing-primary-syncs": lambda scene: scene.primary.storage.fail_syncs(errno.EIO, _JOURNAL),
    "failing-standby-syncs": lambda scene: scene.standby.storage.fail_syncs(errno.EIO, _JOURNAL),
    "no-arbiter": lambda scene: scene.site.hide_arbiter(),
    "no-primary-supervisor": lambda scene: scene.primary.kill_supervisor(),
    "no-standby-supervisor": lambda scene: scene.standby.kill_supervisor(),
    "no-verifier": lambda scene: scene.primary.kill_verifier(),
    "no-primary-libvirtd": lambda scene: scene.primary.kill_libvirtd(),
    "no-standby-libvirtd": lambda scene: scene.standby.kill_libvirtd(),
}

BLOWS: dict[str, Fault] = {
    "none": lambda scene: None,
    "kill-primary": _kill_primary,
    "kill-standby": lambda scene: scene.standby.signal_qemu("KILL"),
    "freeze-primary": lambda scene: scene.primary.signal_qemu("STOP"),
    "freeze-standby": lambda scene: scene.standby.signal_qemu("STOP"),
    "cut-primary": _cut_primary,
    "cut-standby": lambda scene: scene.standby.cut_power(),
    "cut-both": _cut_both,
    "cut-one-then-other": _cut_one_then_other,
    "partition": lambda scene: scene.primary.set_cables("down", ["replication"]),
    "isolate-primary": lambda scene: scene.primary.set_cables("down"),
    "break-sync": _break_sync,
    "switchover": _switch_over,
}
