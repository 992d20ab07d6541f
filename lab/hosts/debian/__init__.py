# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian servers as users have them: systemd, libvirt's own units, sshd, and no trace of us.

with network() as net, debian_hosts(net) as (a, b):
    a.install(package)
    a.specvm("protect", "web1", "--to", b.peer_uri)

Each boots in namespaces of its own, on this machine's kernel, and has no KVM. Root can log in
from one to the other by its name. Pacemaker is installed, and off; see pacemaker.py.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from lab.cache import cached
from lab.guests.debian import BOOTSTRAP, host_suite
from lab.host import PATIENCE, LabError, run, wait_for
from lab.hosts.libvirt_host import SOCKETS, LibvirtHost
from lab.network.lan import Host, Network
from lab.packages import mirror

# A folder that both hosts have.
SHARED = "/mnt/shared"

_HERE = Path(__file__).parent
_PACKAGES = (
    "systemd-sysv,dbus,openssh-server,iproute2,procps,libvirt-daemon-system,libvirt-clients,"
    "qemu-system-x86,qemu-utils,pacemaker,pacemaker-cli-utils,corosync,pcs,resource-agents,"
    "libxml2-utils"
)
# These would reach beyond the namespaces.
_DENIED = "sys_module sys_time sys_boot sys_rawio sys_pacct syslog mac_admin audit_control"
_CONFINED = ["setpriv", f"--bounding-set={','.join(f'-{each}' for each in _DENIED.split())}"]
_MASKED = """
    corosync.service pacemaker.service pcsd.service pcsd-ruby.service logd.service
    getty-static.service console-getty.service systemd-pstore.service
    dev-hugepages.mount sys-fs-fuse-connections.mount sys-kernel-config.mount
"""
_NICS = ("uplink", "replication")
_JOURNAL_LINES = "150"


def _tree() -> Path:
    script, suite = _HERE / "build-tree.sh", host_suite()

    def build(folder: Path) -> None:
        run(script, folder / "root", suite, mirror(), _PACKAGES)

    return cached("debian-host", [script, BOOTSTRAP, suite, _PACKAGES], build) / "root"


def _own_cgroup() -> Path:
    mount = run("findmnt", "--noheadings", "--first-only", "--types=cgroup2", "--output=TARGET")
    return Path(mount.strip() + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


class DebianHost(LibvirtHost):
    """Reach its libvirt through `run`: that does not let this process in."""

    def __init__(self, server: Host, folder: Path, shared: Path) -> None:
        self.shared = shared
        self._cgroup = _own_cgroup() / folder.name
        super().__init__(server, folder)
        self.peer_uri = f"qemu+ssh://{self.name}/system"
        self.log_folder = folder / "upper/var/log/libvirt"

    def boot(self) -> None:
        is_first = not (self._folder / "upper").exists()
        if is_first:
            self._prepare()
        self._remove_cgroup()
        self._cgroup.mkdir()
        self.plug(*_NICS)
        enter = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(self._cgroup)]
        namespaces = ["--mount", "--uts", "--ipc", "--cgroup", "--pid", "--kill-child"]
        script = map(str, ("bash", _HERE / "boot.sh", self._folder, _tree(), self.shared))
        init = [*_CONFINED, "env", "--ignore-environment", "container=lab", "/sbin/init"]
        self._init = subprocess.Popen(
            [*enter, *self.server.launcher, "unshare", *namespaces, *script, *init],
            stdin=subprocess.DEVNULL,
            env=self.environment,
        )
        self._pid = wait_for(self._find_systemd, f"systemd on {self.name}")
        self.launcher = ["nsenter", f"--target={self._pid}", "--all", *_CONFINED]
        if self.attempt("systemctl", "is-system-running", "--wait").returncode:
            failed = self.run("systemctl", "--failed")
            self.close()
            raise LabError(f"{self.name} did not boot well:\n{failed}\n{self.logs()}")

    def _prepare(self) -> None:
        """What an installer would write, and the lab's own needs."""
        etc = self._folder / "upper/etc"
        files = {
            "hostname": self.name,
            "machine-id": os.urandom(16).hex(),
            "tmpfiles.d/lab.conf": f"d {SOCKETS} 1777",
        }
        for name, text in files.items():
            (etc / name).parent.mkdir(parents=True, exist_ok=True)
            (etc / name).write_text(f"{text}\n")
        units = etc / "systemd/system"
        units.mkdir(parents=True)
        for name in _MASKED.split():
            (units / name).symlink_to("/dev/null")

    def _find_systemd(self) -> int | None:
        if not self.is_up:
            raise LabError(f"cannot boot {self.name}; see the message above")
        child = Path(f"/proc/{self._init.pid}/task/{self._init.pid}/children").read_text().strip()
        with suppress(OSError):
            if child and Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                Path(f"/proc/{child}/root/run/systemd/private").stat()
                return int(child)
        return None

    @property
    def is_up(self) -> bool:
        return self._init.poll() is None

    def close(self) -> None:
        """As a power cut, which closes no connection. `boot` brings the host back."""
        if self.is_up:
            self.unplug(*_NICS)
            self._init.kill()
            self._init.wait()
        self._remove_cgroup()

    def _remove_cgroup(self) -> None:
        if (events := self._cgroup / "cgroup.events").exists():
            wait_for(lambda: "populated 0" in events.read_text(), f"the end of {self.name}")
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            Path(folder).rmdir()

    def shut_down(self) -> None:
        self.attempt("systemctl", "poweroff")
        self._init.wait(3 * PATIENCE)
        self.unplug(*_NICS)

    def unplug(self, *nics: str) -> None:
        self.server.ip(*(f"link set dev {nic} down" for nic in nics))

    def plug(self, *nics: str) -> None:
        self.server.ip(*(f"link set dev {nic} up" for nic in nics))

    @property
    def environment(self) -> dict[str, str]:
        return {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LC_ALL": "C.UTF-8"}

    def install(self, package: Path) -> str:
        """With apt. Only the download of its dependencies has this machine's network."""
        file = f"/var/tmp/{package.name}"
        shutil.copyfile(package, self.path(file))
        apt = ["apt-get", "install", "--yes", "--no-install-recommends", file]
        outside = ["nsenter", f"--target={self._pid}", "--mount", "--pid", *_CONFINED]
        run(*outside, *apt, "--download-only")
        return self.run("env", "DEBIAN_FRONTEND=noninteractive", *apt, timeout=3 * PATIENCE)

    def journal(self, *matches: str) -> str:
        """Of all boots. It works while the host is down too."""
        folder = self._folder / "upper/var/log/journal"
        return run("journalctl", "--quiet", "--no-pager", f"--directory={folder}", *matches)

    def logs(self) -> str:
        return (
            f"{super().logs()}\n--- {self.name}: journal ---\n{self.journal('-n', _JOURNAL_LINES)}"
        )


def _introduce(hosts: Sequence[DebianHost]) -> None:
    """As ssh-keygen and ssh-copy-id NAME leave it: a host's key is known by its name alone."""
    names = "".join(f"{host.server.address} {host.name}\n" for host in hosts)
    for host in hosts:
        host.path("/etc/hosts").write_text(f"127.0.0.1 localhost\n{names}")
        host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/root/.ssh/id_ed25519")
    for host, other in (hosts, hosts[::-1]):
        key = other.run("cat", "/etc/ssh/ssh_host_ed25519_key.pub")
        host.path("/root/.ssh/known_hosts").write_text(f"{other.name} {key}\n")
        shutil.copy(
            other.path("/root/.ssh/id_ed25519.pub"), host.path("/root/.ssh/authorized_keys")
        )


@contextmanager
def debian_hosts(net: Network) -> Iterator[tuple[DebianHost, DebianHost]]:
    with ExitStack() as stack:

        def folder() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specvm-host-")))

        shared = folder()
        a, b = (
            stack.enter_context(closing(DebianHost(server, folder(), shared)))
            for server in net.servers
        )
        _introduce((a, b))
        yield a, b
