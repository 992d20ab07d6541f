# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm supervise`, on the hosts of a cluster.

with supervised(pair):
    pair.primary.kill()
    wait_state(pair.standby, "off")  # it has taken over
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lab.host import PATIENCE, LabError, wait_for
from lab.hosts.cluster import Cluster
from lab.machines.vm import LabVM

SPECVM = Path(sys.executable).parent / "specvm"


class Supervisor:
    """Takes the VM's `spare_qmp`."""

    def __init__(self, pair: Cluster, vm: LabVM, arbiter: str) -> None:
        command = [*pair.host_of(vm).launcher, SPECVM, "supervise", vm.spare_qmp]
        descriptor, name = tempfile.mkstemp(prefix="supervisor-", dir=pair.folder)
        self._log = Path(name)
        with os.fdopen(descriptor, "w") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *map(str, command), "--arbiter", arbiter],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def log(self) -> str:
        return self._log.read_text()

    def wait_log(self, text: str = "specvm: ") -> None:
        """By default, until it has seen the VM's state."""

        def has_said_it() -> bool:
            exited = self.process.poll() is not None
            if text not in (log := self.log()) and exited:
                raise LabError(f"the supervisor exited without saying {text!r}:\n{log}")
            return text in log

        wait_for(has_said_it, f"the supervisor to say {text!r}")

    def wait_exit(self) -> int:
        return self.process.wait(PATIENCE)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def supervised(
    pair: Cluster, arbiter: str | None = None
) -> Iterator[tuple[Supervisor, Supervisor]]:
    """Those of the primary and the standby. Protect the pair with on_loss="wait"."""
    arbiter = arbiter or pair.arbiter
    with (
        closing(Supervisor(pair, pair.primary, arbiter)) as first,
        closing(Supervisor(pair, pair.standby, arbiter)) as second,
    ):
        first.wait_log()
        second.wait_log()
        yield first, second
