# SPDX-License-Identifier: GPL-2.0-or-later
"""Two libvirt hosts with storage that can fail, their arbiter, and what an operator does there."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import specvm
from lab.guests import debian
from lab.host import LabError, run
from lab.hosts.libvirt_guest import AGENT_CHANNEL, Guest
from lab.hosts.libvirt_host import IMAGES, LibvirtHost, libvirt_host
from lab.network.lan import Network, network
from lab.storage import powercut
from specvm.status import Status
from tests.soak import guest
from tests.soak.guest import NAME

log = logging.getLogger("soak")

# A busy machine stalls for seconds. If it stalls for longer, that is one more fault.
LINK_TIMEOUT = 8
_USUAL_SYNC_LATENCY = 0.005
_MONITOR_TIMEOUT = 20
_VERIFY = (
    f"--with=secrets:{guest.SECRETS_FILE}",
    f"--exempt={AGENT_CHANNEL}",
    "--evidence=/var/log/libvirt/findings",
    "--interval=250ms",
    "--workers=1",
)


class Side:
    """One host, and the domain there."""

    def __init__(self, host: LibvirtHost, storage: powercut.Storage) -> None:
        self.host = host
        self.storage = storage
        self.name = host.name
        self.guest = Guest(host, NAME)
        self.tick_log = host.log_folder / guest.TICKS_LOG
        self._supervisor: int | None = None
        self._verifier: int | None = None
        self._has_libvirtd = self._may_verify = True

    def connect(self) -> specvm.VM:
        return specvm.connect(NAME, uri=self.host.uri, timeout=_MONITOR_TIMEOUT)

    def status(self) -> Status | None:
        """None if the domain does not run, or does not answer."""
        with suppress(specvm.Error), self.connect() as vm:
            return vm.status()
        return None

    def signal_qemu(self, signal: str) -> None:
        """If there is one: a spurious failover may have ended it."""
        with suppress(LabError, FileNotFoundError):
            self.host.signal_qemu(NAME, signal)

    def kill_supervisor(self) -> None:
        self.host.run("sh", "-c", f"kill -KILL {self._supervisor}")
        self._supervisor = None

    def start_verifier(self) -> None:
        if self._may_verify and not (self._verifier and self.host.is_running(self._verifier)):
            self._verifier = self.host.start("verifier", "specvm", "verify", NAME, *_VERIFY)

    def kill_verifier(self) -> None:
        self._may_verify = False
        self.host.attempt("sh", "-c", f"kill -KILL {self._verifier}")

    def kill_libvirtd(self) -> None:
        self.host.stop_libvirtd("KILL")
        self._has_libvirtd = False

    def set_cables(self, state: str, names: Sequence[str] = ("replication", "uplink")) -> None:
        self.host.server.ip(*(f"link set dev {name} {state}" for name in names))

    def limit_link(self, rate: str) -> None:
        self.host.server.run(*f"tc qdisc add dev replication root tbf rate {rate}".split(),
                             *("burst", "64k", "latency", "500ms"))  # fmt: skip

    def cut_power(self) -> None:
        """The cables go first, so that nobody hears its connections close."""
        self.set_cables("down")
        self.storage.power_off()
        self.host.close()
        self._supervisor = self._verifier = None

    def mend(self) -> None:
        """End every hardship, but bring back neither the power nor QEMU."""
        self.storage.mend()
        self.storage.set_sync_latency(_USUAL_SYNC_LATENCY)
        with suppress(LabError):
            self.host.server.run("tc", "qdisc", "del", "dev", "replication", "root")
        if self.host.is_up:
            self.set_cables("up")
            if not self._has_libvirtd:
                self.host.start_libvirtd()
            self._supervisor = self._supervisor or self.host.start_supervisor()
        self._has_libvirtd = self._may_verify = True

    def revive(self, seed: int) -> None:
        """Start the domain whether or not that is wise, as autostart does."""
        if not self.host.is_up:
            self.storage.power_on(seed)
            self.set_cables("up")
            self.host.boot()
            self.mend()
        self.signal_qemu("CONT")
        self.host.attempt("virsh", "start", NAME)


class Site:
    def __init__(self, net: Network, sides: Sequence[Side], arbiter: Path) -> None:
        self.network = net
        self.sides = sides
        self.arbiter = arbiter
        self._hidden_arbiter = arbiter.with_suffix(".away")

    def other(self, side: Side) -> Side:
        return self.sides[side is self.sides[0]]

    def primary(self, *states: str) -> Side | None:
        """The side whose replication is in one of these states."""
        for side in self.sides:
            if (status := side.status()) and status.replication.state in states:
                return side
        return None

    def protect(self) -> None:
        """Once. From then on it is for the supervisors to keep the domain protected."""
        first, second = (side.host for side in self.sides)
        options = ("--arbiter", str(self.arbiter), "--link-timeout", f"{LINK_TIMEOUT}s", "--renew")
        first.run("specvm", "protect", NAME, "--to", second.peer_uri, *options, timeout=600)

    def hide_arbiter(self) -> None:
        self.arbiter.rename(self._hidden_arbiter)

    def mend(self) -> None:
        with suppress(FileNotFoundError):
            self._hidden_arbiter.rename(self.arbiter)
        for side in self.sides:
            side.mend()

    def save_logs(self, folder: Path) -> None:
        for side in self.sides:
            shutil.copytree(side.host.log_folder, folder / side.name, dirs_exist_ok=True)

    def save_state(self, folder: Path) -> None:
        """As much as can still be had."""
        for side in self.sides:
            with suppress(specvm.Error), side.connect() as vm:
                status = json.dumps(vm.qmp("query-speculation"), indent=2)
                (folder / f"{side.name}-status.json").write_text(status)
            with suppress(LabError):
                run("cp", "-r", "--sparse=always", side.storage.path, folder / f"{side.name}-disks")


@contextmanager
def site(enable: Sequence[str]) -> Iterator[Site]:
    """The domain is defined on the first host, with these further options of `specvm enable`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specvm-soak-")))
        net = stack.enter_context(network())
        # A host keeps alive all that was mounted before it booted, so it has to end first.
        disks = [stack.enter_context(powercut.mount(folder / each.name)) for each in net.servers]
        sides = []
        for server, storage in zip(net.servers, disks, strict=True):
            mounts = {IMAGES: storage.path, guest.DEBIAN_FOLDER: debian.image().parent}
            sides.append(Side(stack.enter_context(libvirt_host(server, mounts)), storage))
            initrd = guest.install(sides[-1].host, folder)
        guest.define(sides[0].guest, initrd)
        early = [f"--early-{source}={guest.BYSTANDER_PORT}" for source in ("replica", "explicit")]
        options = ("--xsync", "--journal-size=32M", f"--allow={AGENT_CHANNEL}", *early, *enable)
        sides[0].host.specvm("enable", NAME, *options)
        sides[0].storage.settle()
        (folder / "arbiter").mkdir()
        made = Site(net, sides, folder / "arbiter")
        made.mend()
        yield made
