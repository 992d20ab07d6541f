# SPDX-License-Identifier: GPL-2.0-or-later
"""A host with real KVM and specvm-cow on any machine: an emulated AMD guest.

It sees this machine's files read-only, under a layer that takes its writes. So it has
the same QEMU, Python and checkout, and can run any test:

    build/venv/bin/python -m lab.nested tests/test_gate.py -k commit

It shows what is correct under KVM. Its times say little about hardware.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lab.cache import cache_root
from lab.devices import Args, Device
from lab.host import REPOSITORY, LabError
from lab.host_module import IN_GUEST, host_module
from lab.kernel import kernel
from lab.machine import Machine
from lab.vm import LabVM, boot, qemu_binary

DIRTY_BITMAP = "kvm"
DIRTY_RING = "kvm,dirty-ring-size=1024"

_SHARE = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
_MOUNT = f"""
    set -e
    test -c /dev/kvm
    insmod {IN_GUEST}
    mkdir /host /changes
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
    mount -t tmpfs changes /changes
    mkdir /changes/upper /changes/work
    mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /mnt
    for folder in dev proc sys; do mount -o bind /$folder /mnt/$folder; done
    mount -t tmpfs scratch /mnt/var/tmp
    ip link set dev lo up
"""


# AppArmor names files from the top of the mount tree, whatever a process's root.
_MOUNT_FOR_APPARMOR = """
    set -e
    mount -t securityfs security /mnt/sys/kernel/security
    mount -t tmpfs -o mode=755 run /mnt/run
    mkdir -p /dev/pts /dev/shm
    mount -t devpts pts /mnt/dev/pts
    ln -s /proc/self/fd /dev/fd
    cd /mnt
    mount -o move . /
"""


@dataclass(frozen=True)
class Setting:
    """How the lab's machines run in the nested host."""

    accelerator: str = DIRTY_BITMAP
    backend: str = "portable"


class NestedHost:
    def __init__(self, vm: LabVM, root: str) -> None:
        self.vm = vm
        self._root = root

    def run(self, *command: str, setting: Setting = Setting(), timeout: float = 600) -> str:
        """Run a command in the checkout. Returns its output, or raises LabError with it."""
        environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "TMPDIR": "/var/tmp",
            "SPECVM_ACCELERATOR": setting.accelerator,
            "SPECVM_RAM_BACKEND": setting.backend,
            "SPECVM_CACHE": cache_root(),
            "SPECVM_QEMU": qemu_binary().absolute(),
            "SPECVM_PATIENCE": 400,
            "PYTHONUNBUFFERED": 1,
        }
        settings = [f"{name}={value}" for name, value in environment.items()]
        inside = [
            "chroot",
            self._root,
            "/usr/bin/env",
            f"--chdir={REPOSITORY}",
            *settings,
            *command,
        ]
        # The console shows how far a command has come, also one that never ends.
        script = f"set -o pipefail; {shlex.join(inside)} 2>&1 | tee /dev/console"
        return self.vm.agent.run(script, timeout)

    def pytest(self, *arguments: str, setting: Setting = Setting(), timeout: float = 600) -> str:
        command = [sys.executable, "-m", "pytest", "-p", "no:xdist", "--timeout=0", *arguments]
        return self.run(*command, setting=setting, timeout=timeout)


@contextmanager
def nested_host(
    memory_mib: int = 2048,
    *,
    apparmor: bool = False,
    nested_paging: bool = True,
    devices: Sequence[Device] = (),
) -> Iterator[NestedHost]:
    share = Args(["-virtfs", _SHARE], modules=["9pnet_virtio", "9p", "overlay"])
    machine = Machine(
        accelerator="tcg",
        cpu="qemu64,+svm,+rdrand" + (",+npt" if nested_paging else ""),
        cpus=2,
        memory_mib=memory_mib,
        devices=[share, *devices],
        modules=["kvm_amd", "tun", "veth", "bridge", "fuse"],
        files={IN_GUEST: host_module(kernel())},
        speculation=None,
        kernel_args="lsm=capability,apparmor audit=1 audit_backlog_limit=8192" if apparmor else "",
    )
    with boot(machine) as vm:
        vm.agent.run(_MOUNT)
        if apparmor:
            vm.agent.run(_MOUNT_FOR_APPARMOR)
        # ".." leads into what has been mounted on top of "/".
        yield NestedHost(vm, "/.." if apparmor else "/mnt")


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Run pytest in the nested host; other arguments are passed on.",
        allow_abbrev=False,
    )
    parser.add_argument("--accelerator", default=DIRTY_BITMAP, help="QEMU's -accel option")
    parser.add_argument("--backend", default="portable", choices=["portable", "module"])
    ours, theirs = parser.parse_known_args()
    with nested_host(4096) as host:
        print(f"Running pytest in the nested host; follow {host.vm.folder}/console.log", flush=True)
        try:
            setting = Setting(ours.accelerator, ours.backend)
            print(host.pytest(*theirs, setting=setting, timeout=48 * 3600))
        except LabError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
