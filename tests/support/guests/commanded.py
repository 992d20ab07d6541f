# SPDX-License-Identifier: GPL-2.0-or-later
"""Guests with qemu-guest-agent, in which a command's every run shows outside."""

from contextlib import contextmanager
from dataclasses import dataclass

from lab.guests.qemu_ga import START_QEMU_GA, QemuGa, qemu_ga_files
from lab.guests.service import Service
from lab.host import wait_for
from lab.machines.booted import restore
from lab.machines.devices import Nic, Serial
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot

# No rollback takes this back: the channel is allowed.
WITNESS = "echo ran >/dev/port2"


def has_agent(vm):
    ports = vm.qmp("query-chardev")
    return any(each["frontend-open"] for each in ports if each["label"] == "qga")


def restart_agent(vm, blocked):
    vm.agent.run("killall qemu-ga")
    wait_for(lambda: not has_agent(vm), "the agent's end")
    vm.agent.run(START_QEMU_GA.replace("--path", f"-b {blocked} --path"))
    wait_for(lambda: has_agent(vm), "the agent")


@dataclass
class Commanded:
    vm: LabVM
    service: Service

    def runs(self):
        """How often WITNESS has run since the last call."""
        self.vm.agent.run("echo end >/dev/port2")
        return len(list(iter(self.vm.channel("witness").receive, "end")))

    def has(self, path):
        return self.vm.agent.run(f"test -e {path} && echo yes; true") == "yes"

    def wait_file(self, path):
        wait_for(lambda: self.has(path), f"{path} in the guest")


def commanded_machine(allowed=True, devices=(), **properties):
    return Machine(
        devices=[Nic("net"), Serial("witness", "virtio"), QemuGa(), *devices],
        files=qemu_ga_files(),
        speculation={"allow": ["agent", "witness", *(["qga"] if allowed else [])], **properties},
    )


def take_command(vm):
    wait_for(lambda: has_agent(vm), "qemu-guest-agent")
    return Commanded(vm, Service(vm, "net"))


@contextmanager
def commanded_guest(allowed=True, qemu=None):
    machine = commanded_machine(allowed)
    with boot(machine, qemu=qemu) if qemu else restore(machine) as vm:
        yield take_command(vm)
