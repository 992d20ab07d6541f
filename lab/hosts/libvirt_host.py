# SPDX-License-Identifier: GPL-2.0-or-later
"""Servers that run the system's own libvirtd, each with a private /etc, /run and /var.

with network() as net, libvirt_host(net.servers[0]) as host:
    guest = define_guest(host, "web1")  # see libvirt_guest.py
    host.specvm("enable", "web1")
    guest.start()

QEMU runs as libvirt's unprivileged user, in its sandbox. Unless the lab uses KVM, that
device is hidden. Each host has a process namespace, so nothing outlives it.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from xml.etree import ElementTree

from lab.host import PATIENCE, REPOSITORY, LabError, wait_for
from lab.machines import sanitizers
from lab.machines.machine import uses_kvm
from lab.machines.vm import qemu_binary
from lab.network.lan import Host

# Paths as a host sees them.
IMAGES = "/var/lib/libvirt/images"
EMULATOR = "/run/specvm-qemu/specvm-qemu"
SOCKETS = "/run/lab"  # where QEMU may listen

QEMU_USER = 64055
DOMAIN_TYPE = "kvm" if uses_kvm() else "qemu"

_SET_UP = Path(__file__).with_name("libvirt-host.sh")
_UNIT = REPOSITORY / "packaging/systemd/specvm-supervisor.service.in"
_LOG_TAIL = 3000


def unit_command() -> list[str]:
    """What systemd runs for specvm-supervisor.service."""
    (line,) = (each for each in _UNIT.read_text().splitlines() if each.startswith("ExecStart="))
    words = shlex.split(line.removeprefix("ExecStart="))
    return [word.replace("@BINDIR@", str(Path(sys.executable).parent)) for word in words]


class LibvirtHost:
    """`uri` reaches it from this process, and `peer_uri` from the other server.

    `mounts` maps folders of the host to the folders of ours that it finds there.
    """

    def __init__(
        self, server: Host, folder: Path, mounts: Mapping[str, Path] | None = None
    ) -> None:
        if os.geteuid():
            raise LabError("a libvirt host needs root, to run QEMU as another user. Use sudo.")
        self.server = server
        self.name = server.name
        self.peer_uri = f"qemu+tcp://{server.link_address}/system"
        self._folder = folder
        self._mounts = mounts or {}
        self.log_folder = folder / "var/log/libvirt"
        self.boot()

    def boot(self) -> None:
        """Start the host with what its disk holds. Domains marked for autostart start too."""
        qemu = qemu_binary().resolve()
        namespaces = ["--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        script = map(str, (_SET_UP, self._folder, self.name, qemu.parent, QEMU_USER, DOMAIN_TYPE))
        self._init = subprocess.Popen(
            [*self.server.launcher, "unshare", *namespaces, "bash", *script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._init.stdout
        if not self._init.stdout.readline():
            self.close()
            raise LabError(f"cannot set up the host {self.name}; see the message above")
        self._pid = int(Path(f"/proc/{self._init.pid}/task/{self._init.pid}/children").read_text())
        # Put before a command, it runs that on the host, as a child.
        self.launcher = ["nsenter", f"--target={self._pid}", "--mount", "--uts", "--net", "--pid"]
        self.uri = f"qemu+unix:///system?socket={self._folder}/run/libvirt/libvirt-sock"
        for target, source in self._mounts.items():
            self.run("mount", "--mkdir", "--bind", source, target)
        self.start_libvirtd()

    @property
    def is_up(self) -> bool:
        return self._init.returncode is None

    def close(self) -> None:
        """End all of the host's processes at once, as a crash does. `boot` brings it back."""
        if self.is_up:
            self._init.communicate()

    def path(self, path: str) -> Path:
        """Where this process finds a path of the host."""
        return Path(f"/proc/{self._pid}/root{path}")

    def attempt(
        self, *command: str | Path, input: str = "", timeout: float = PATIENCE
    ) -> "subprocess.CompletedProcess[str]":
        """Run a program on the host, whatever comes of it."""
        return subprocess.run(
            [*self.launcher, *command],
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
            env=self.environment,
            check=False,
        )

    def run(self, *command: str | Path, input: str = "", timeout: float = PATIENCE) -> str:
        """What a program prints, stripped. LabError if it fails."""
        done = self.attempt(*command, input=input, timeout=timeout)
        if done.returncode:
            words = shlex.join(map(str, command))
            raise LabError(f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout.strip()

    def start(self, name: str, *command: str) -> int:
        """Run a program in the background, with a log of this name. Returns its process id."""
        detached = f"setsid {shlex.join(command)} </dev/null >>/var/log/libvirt/{name}.log 2>&1"
        return int(self.run("sh", "-c", f"{detached} & echo $!"))

    def is_running(self, pid: int) -> bool:
        return self.is_up and self.path(f"/proc/{pid}/exe").exists()

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": "/run/home",
            "LC_ALL": "C.UTF-8",
            "LIBVIRT_DEFAULT_URI": "qemu:///system",
            "SPECVM_QEMU": EMULATOR,
        }

    def virsh(self, *words: str, input: str = "") -> str:
        return self.run("virsh", "--quiet", *words, input=input)

    def specvm(self, *words: str) -> str:
        return self.run("specvm", *words)

    def start_libvirtd(self, *wrapper: str) -> None:
        self.run(*wrapper, "libvirtd", "--daemon", "--listen")
        wait_for(lambda: not self.attempt("virsh", "list").returncode, "libvirtd")

    def stop_libvirtd(self, signal: str = "TERM") -> None:
        """Its domains run on."""
        self._end(int(self.path("/run/libvirtd.pid").read_text()), signal)

    def start_supervisor(self) -> int:
        """What systemd would start."""
        return self.start("supervisor", *unit_command())

    def signal_qemu(self, domain: str, signal: str) -> None:
        self.run("sh", "-c", f"kill -{signal} {self._qemu_pid(domain)}")

    def kill_qemu(self, domain: str) -> None:
        self._end(self._qemu_pid(domain), "KILL")
        wait_for(lambda: domain not in self.virsh("list", "--name").splitlines(), "its end")

    def qemu_process(self, domain: str) -> Path:
        """The folder in /proc of a domain's QEMU."""
        return self.path(f"/proc/{self._qemu_pid(domain)}")

    def logs(self) -> str:
        logs = sorted(self.log_folder.rglob("*.log"))
        return "\n".join(
            f"--- {self.name}: {log.name} ---\n{log.read_text(errors='replace')[-_LOG_TAIL:]}"
            for log in logs
        )

    def _qemu_pid(self, domain: str) -> int:
        status = ElementTree.parse(self.path(f"/run/libvirt/qemu/{domain}.xml"))
        return int(status.getroot().attrib["pid"])

    def _end(self, pid: int, signal: str) -> None:
        self.run("sh", "-c", f"kill -{signal} {pid}")
        wait_for(lambda: not self.path(f"/proc/{pid}").exists(), f"the end of process {pid}")


@contextmanager
def libvirt_host(server: Host, mounts: Mapping[str, Path] | None = None) -> Iterator[LibvirtHost]:
    """An exception that leaves the block gains the logs as a note."""
    with (
        tempfile.TemporaryDirectory(prefix="specvm-host-") as folder,
        closing(LibvirtHost(server, Path(folder), mounts)) as host,
    ):
        try:
            yield host
        except Exception as error:
            error.add_note(host.logs())
            raise
        sanitizers.check_logs(host.log_folder.glob("qemu/*.log"))
