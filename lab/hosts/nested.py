# SPDX-License-Identifier: GPL-2.0-or-later
"""A host with real KVM and specvm-cow on any machine: an emulated AMD guest.

It sees this machine's files read-only, under a layer that takes its writes. So it has
the same QEMU, Python and checkout, and can run any test; see kvm_suite.py.

It shows what is correct under KVM. Its times say little about hardware.
"""

import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from lab.cache import cache_root
from lab.guests.kernel import kernel
from lab.host import PATIENCE, REPOSITORY, LabError
from lab.hosts.host_module import IN_GUEST, host_module
from lab.machines.devices import Args, Device, escape
from lab.machines.machine import Machine, uses_kvm
from lab.machines.vm import LabVM, boot, qemu_binary

CPU = "qemu64,+svm,+npt,+rdrand"
DIRTY_BITMAP = "kvm"
DIRTY_RING = "kvm,dirty-ring-size=1024"

_CHECK_EVERY = 30

_MOUNT = f"""
    set -e
    test -c /dev/kvm
    insmod {IN_GUEST}
    mkdir /host /changes /dev/pts /dev/shm
    share=trans=virtio,version=9p2000.L,msize=512000
    mount -t 9p -o ro,cache=loose,$share host /host
    mount -t tmpfs changes /changes
    mkdir /changes/upper /changes/work
    mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /mnt
    for folder in dev proc sys; do mount -o bind /$folder /mnt/$folder; done
    mount -t securityfs security /mnt/sys/kernel/security
    mount -t cgroup2 cgroup /mnt/sys/fs/cgroup
    mount -t devpts pts /mnt/dev/pts
    mount -t tmpfs scratch /mnt/var/tmp
    mount -t tmpfs -o mode=755 run /mnt/run
    ln -s /proc/self/fd /dev/fd
    for fd in 0:in 1:out 2:err; do ln -s fd/${{fd%:*}} /dev/std${{fd#*:}}; done
    chmod 666 /dev/null /dev/zero /dev/random /dev/urandom /dev/ptmx /dev/net/tun
    ip link set dev lo up
    for folder in "$@"; do
        mkdir -p "/mnt$folder"
        mount -t 9p -o $share "writable$((number += 1))" "/mnt$folder"
    done
    # AppArmor and setns() go by the top of the mount tree, whatever a process's root.
    cd /mnt
    mount -o move . /
"""

# What was built in the host lies in the upper layer of its root.
_HAND_OVER = """
    cd "/changes/upper$1" || exit 0
    for entry in *; do
        case $entry in
        *.lock | *.partial) ;;
        *) test -e "/host$1/$entry" || cp -a "$entry" "/..$2/" ;;
        esac
    done
"""


@dataclass(frozen=True)
class Setting:
    """How the lab's machines run under KVM."""

    accelerator: str = DIRTY_BITMAP
    backend: str = "portable"
    needs_vhost: bool = False

    @property
    def environment(self) -> dict[str, str]:
        return {"SPECVM_ACCELERATOR": self.accelerator, "SPECVM_RAM_BACKEND": self.backend}


def runs_here(setting: Setting) -> bool:
    """Whether this machine can do without the nested host."""
    has_backend = setting.backend == "portable" or os.access("/dev/specvm-cow", os.W_OK)
    has_vhost = not setting.needs_vhost or os.access("/dev/vhost-net", os.W_OK)
    return uses_kvm() and has_backend and has_vhost


class NestedHost:
    """`log` has the output of the last command, as far as that has come."""

    def __init__(self, vm: LabVM, folder: Path) -> None:
        self.vm = vm
        self.log = folder / "output.log"

    def run(self, *command: str, setting: Setting = Setting(), timeout: float = 600) -> str:
        """Run a command in the checkout. Returns its output, or raises LabError with it."""
        environment = setting.environment | {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": "/root",
            "TMPDIR": "/var/tmp",
            "SPECVM_CACHE": str(cache_root()),
            "SPECVM_QEMU": str(qemu_binary().absolute()),
            "SPECVM_PATIENCE": os.environ.get("SPECVM_PATIENCE", "400"),
            "PYTHONUNBUFFERED": "1",
        }
        settings = [f"{name}={value}" for name, value in environment.items()]
        # ".." leads into what has been mounted on top of "/".
        inside = ["chroot", "/..", "/usr/bin/env", f"--chdir={REPOSITORY}"]
        # The agent is a background job of its shell, and so ignores SIGINT.
        inside += ["--default-signal", *settings, *command]
        log = shlex.quote(f"/..{self.log}")
        try:
            self._await(self.vm.agent.start("sh", f"{shlex.join(inside)} >{log} 2>&1"), timeout)
        except LabError as error:
            raise LabError(f"{error}\n{self._output()}") from None
        return self._output()

    def pytest(self, *arguments: str, setting: Setting = Setting(), timeout: float = 600) -> str:
        command = [sys.executable, "-m", "pytest", "-p", "no:xdist", "--timeout=0", *arguments]
        return self.run(*command, setting=setting, timeout=timeout)

    def _await(self, request: int, timeout: float) -> None:
        """A command may take hours, but a host that hangs is noticed within minutes."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            with suppress(TimeoutError):
                self.vm.agent.result(request, min(left, _CHECK_EVERY))
                return
            if not self.vm.agent.answers(PATIENCE):
                raise LabError(f"the nested host hangs.\n{self.vm.hmp('info registers -a')}")
        raise LabError(f"the command did not end in {timeout:g} s.")

    def _output(self) -> str:
        return self.log.read_text(errors="replace").strip()


@contextmanager
def nested_host(
    memory_mib: int = 2048,
    *,
    cpu: str = CPU,
    cpus: int | None = None,
    apparmor: bool = False,
    selinux: bool = False,
    huge_pages: bool = True,
    devices: Sequence[Device] = (),
    folder: Path | None = None,
) -> Iterator[NestedHost]:
    """The host can write to `folder`. What it adds to the lab's cache is kept as well."""
    cache = cache_root() / "lab"
    module = host_module(kernel())
    with ExitStack() as stack:
        folder = folder or Path(stack.enter_context(TemporaryDirectory(prefix="specvm-")))
        built = Path(stack.enter_context(TemporaryDirectory(prefix="nested-", dir=cache)))
        shares = [
            _share("/", "host", "readonly=on,multidevs=remap"),
            _share(folder, "writable1"),
            _share(built, "writable2"),
        ]
        lsm = "apparmor" if apparmor else "selinux" if selinux else None
        security = f"lsm=capability,{lsm} audit=1 audit_backlog_limit=8192" if lsm else ""
        machine = Machine(
            accelerator="tcg",
            cpu=cpu,
            cpus=cpus or min(2, len(os.sched_getaffinity(0))),
            memory_mib=memory_mib,
            devices=[*shares, *devices],
            modules=["kvm_amd", "tun", "veth", "bridge", "fuse", "sch_tbf", "vhost_net"],
            files={IN_GUEST: module},
            speculation=None,
            kernel_args=f"ipv6.disable=0 {security}",
        )
        vm = stack.enter_context(boot(machine))
        vm.agent.run(_with_arguments(_MOUNT, folder, built))
        if huge_pages:
            # Every exit from a guest is dear here, and a fresh page of its RAM takes one.
            vm.agent.run("echo always >/sys/kernel/mm/transparent_hugepage/shmem_enabled")
        try:
            yield NestedHost(vm, folder)
        finally:
            with suppress(LabError, OSError, EOFError):
                vm.agent.run(_with_arguments(_HAND_OVER, cache, built))
                _adopt(built, cache)


def _share(folder: Path | str, tag: str, options: str = "multidevs=forbid") -> Args:
    share = f"local,path={escape(Path(folder))},mount_tag={tag},security_model=none,{options}"
    return Args(["-virtfs", share], modules=["9pnet_virtio", "9p", "overlay"])


def _with_arguments(script: str, *arguments: Path) -> str:
    return f"set -- {shlex.join(map(str, arguments))}\n{script}"


def _adopt(built: Path, cache: Path) -> None:
    for entry in built.iterdir():
        with suppress(OSError):  # another process has built it meanwhile
            entry.rename(cache / entry.name)
