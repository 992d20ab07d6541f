# SPDX-License-Identifier: GPL-2.0-or-later
"""A commanded guest with users, terminals and ssh, all of which come back after a reboot."""

from contextlib import contextmanager

from lab.guests.dropbear import START_DROPBEAR, client_options, dropbear_files
from lab.guests.qemu_ga import PORT_NAME, START_QEMU_GA, QemuGa, qemu_ga_files
from lab.machines.booted import restore
from lab.machines.devices import Nic, Serial
from lab.machines.each_boot import EachBoot
from lab.machines.machine import Machine
from lab.network.lan import LanNic
from tests.support.guests.commanded import Commanded
from tests.support.specvm_command import command

# Its init is a script, which would ignore a plain "reboot".
SET_UP_SYSTEM = f"""
    mkdir -p /etc /sbin /dev/pts /home/ann /home/db; chmod 755 /; chmod 1777 /tmp
    mount -t devpts pts /dev/pts; mount -t cgroup2 groups /sys/fs/cgroup
    printf '%s\\n' root:x:0:0::/root:/bin/sh ann:x:1000:1000::/home/ann:/bin/sh \\
        db:x:70:70::/home/db:/bin/false >/etc/passwd
    printf '%s\\n' root:x:0: ann:x:1000: db:x:70: >/etc/group
    printf '#!/bin/sh\\nexec reboot -f\\n' >/sbin/reboot; chmod +x /sbin/reboot
    until grep -qs {PORT_NAME} /sys/class/virtio-ports/*/name; do sleep 0.05; done
"""
STOP_AGENT = "killall qemu-ga; while pidof qemu-ga >/dev/null; do sleep 0.02; done"
RESTART_AGENT = f"{STOP_AGENT}; {START_QEMU_GA}"


class Served(Commanded):
    def address(self, user="root"):
        return f"{user}@127.0.0.1:{self.vm.host_port(22)}"

    def by(self, way, user="root"):
        """The options of `specvm try` for "agent" or "ssh"."""
        options = (f"--ssh-option={each}" for each in client_options())
        return ["--ssh", self.address(user), *options] if way == "ssh" else []

    def log_in(self, vm=None):
        return (vm or self.vm).ssh(self.address(), options=client_options())

    def attempt(self, script, *options, input=""):
        return command("try", self.vm.spare_qmp, *options, "--", "sh", "-c", script, input=input)

    def boot_id(self):
        return self.vm.agent.run("cat /proc/sys/kernel/random/boot_id")

    def leftovers(self):
        return self.vm.agent.run("find / /dev -xdev -name '*specvm-*'")


def served_machine(on_lan=False):
    """A cluster must see the NIC that it plugs in, so that one is not set up after a reboot."""
    forwarded, lan = ([], [LanNic("lan")]) if on_lan else ([Nic("net", forward=[22])], [])
    devices = [*forwarded, Serial("witness", "virtio"), QemuGa()]
    return Machine(
        devices=[EachBoot(devices, SET_UP_SYSTEM, START_DROPBEAR), *lan],
        files=qemu_ga_files() | dropbear_files("/root", "/home/ann"),
        speculation={"allow": ["agent", "witness", "qga"]},
    )


@contextmanager
def served_guest():
    with restore(served_machine()) as vm:
        yield Served(vm, service=None)
