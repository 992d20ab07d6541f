# SPDX-License-Identifier: GPL-2.0-or-later
"""A host with real KVM on any machine: an emulated AMD guest that loads kvm-amd.

It sees this machine's files read-only, under a layer that takes its writes. So it has
the same QEMU, Python and checkout, and can run any test:

    build/venv/bin/python -m lab.nested tests/test_gate.py -k commit

It shows what is correct under KVM. Its times say little about hardware.
"""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lab.cache import cache_root
from lab.devices import Args
from lab.host import REPOSITORY, LabError
from lab.machine import Machine
from lab.vm import LabVM, boot, qemu_binary

DIRTY_BITMAP = "kvm"
DIRTY_RING = "kvm,dirty-ring-size=1024"

_SHARE = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
_MOUNT = """
    set -e
    test -c /dev/kvm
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


class NestedHost:
    def __init__(self, vm: LabVM, root: str) -> None:
        self.vm = vm
        self._root = root

    def run(self, *command: str, accelerator: str = DIRTY_BITMAP, timeout: float = 600) -> str:
        """Run a command in the checkout, where the lab's machines use `accelerator`.

        Returns its output, or raises LabError with it.
        """
        environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "TMPDIR": "/var/tmp",
            "SPECVM_ACCELERATOR": accelerator,
            "SPECVM_CACHE": cache_root(),
            "SPECVM_QEMU": qemu_binary().absolute(),
        }
        settings = [f"{name}={value}" for name, value in environment.items()]
        inside = ["/usr/bin/env", f"--chdir={REPOSITORY}", *settings, *command]
        return self.vm.agent.run(shlex.join(["chroot", self._root, *inside]), timeout)

    def pytest(self, *arguments: str, accelerator: str = DIRTY_BITMAP, timeout: float = 600) -> str:
        command = [sys.executable, "-m", "pytest", "-p", "no:xdist", *arguments]
        return self.run(*command, accelerator=accelerator, timeout=timeout)


@contextmanager
def nested_host(memory_mib: int = 2048, *, apparmor: bool = False) -> Iterator[NestedHost]:
    machine = Machine(
        accelerator="tcg",
        cpu="qemu64,+svm,+npt,+rdrand",
        cpus=2,
        memory_mib=memory_mib,
        devices=[Args(["-virtfs", _SHARE], modules=["9pnet_virtio", "9p", "overlay"])],
        modules=["kvm_amd", "tun"],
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
    with nested_host() as host:
        print("Running pytest in the nested host; its output follows at the end.", flush=True)
        try:
            print(host.pytest(*sys.argv[1:], timeout=24 * 3600))
        except LabError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
