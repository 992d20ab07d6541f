# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain that moves between two libvirt hosts, with a client that holds one connection to it."""

import json
from contextlib import ExitStack, closing, contextmanager

from lab.guests.qemu_ga import qemu_ga_files
from lab.host import wait_for
from lab.hosts.arbiter import folder_arbiter
from lab.hosts.libvirt_guest import AGENT_CHANNEL, Guest, define_guest, install_boot_files
from lab.hosts.libvirt_host import IMAGES, libvirt_host
from lab.network.lan import network

NAME = 'web 1, "Joe\'s"'
PORT = 7000
# Silence is not the subject, and a busy machine can stall for seconds.
PATIENT = ("--link-timeout", "2m")

_SECTOR = "bs=4k count=1 conv=sync"


def inventory(host):
    """All that `protect` could leave on a host."""
    domains = host.virsh("list", "--all", "--uuid").split()
    return {
        "domains": {uuid: host.virsh("dumpxml", "--inactive", uuid) for uuid in domains},
        "running": host.virsh("list", "--name"),
        "pools": host.virsh("pool-list", "--all", "--name"),
        "files": sorted(map(str, host.path(IMAGES).rglob("*"))),
    }


class Sites:
    """`here` is the domain on the host that runs it, and `there` the same on the other."""

    def __init__(self, net, hosts, stack, arbiter):
        self.network, self.hosts, self.arbiter = net, hosts, arbiter
        self._stack = stack
        self.here = define_guest(hosts[0], NAME, files=qemu_ga_files())
        self.there = Guest(hosts[1], NAME)
        install_boot_files(hosts[1], files=qemu_ga_files())
        for guest in (self.here, self.there):
            stack.callback(guest.detach)

    def enable(self, *options):
        allow = ("--allow", AGENT_CHANNEL)
        self.here.host.specvm("enable", NAME, *allow, "--journal-size", "32M", *options)

    def boot(self):
        self.here.virsh("start")
        self.greet()

    def greet(self):
        """After a boot."""
        self.here.attach()
        self.here.wait_booted()
        self.here.agent.call("serve", PORT)
        self.client = self._stack.enter_context(closing(self.network.client.connect(PORT)))
        self._counted = 0
        self.count()

    def count(self):
        """The next number on the same connection, with no gap or repeat."""
        self._counted += 1
        assert self.client.ask("add") == str(self._counted)

    def write_note(self, text):
        self.here.agent.run(f"echo {text} | dd of=/dev/vda {_SECTOR},fsync oflag=direct 2>&-")

    def note(self):
        return self.here.agent.run(f"dd if=/dev/vda {_SECTOR} iflag=direct 2>&- | tr -d '\\0'")

    def try_protect(self, *options):
        to = ("--to", self.there.host.peer_uri)
        return self.here.host.attempt("specvm", "protect", NAME, *to, *PATIENT, *options)

    def protect(self, *options, automatic=False):
        done = self.try_protect("--json", "--arbiter", self.arbiter if automatic else "", *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def follow(self):
        """The guest goes on at the other host, on the same connection."""
        self.here.detach()
        self.here, self.there = self.there, self.here
        self.here.wait_state("running")
        self.here.attach()
        self.count()

    def be_alone(self):
        """Running and never protected, whichever host it is on."""
        self.there.host.attempt("virsh", "destroy", NAME)
        self.here.host.specvm("unprotect", NAME, "--force")
        for name in ("protection", "ledger"):
            forget = ("--uri", f"urn:specvm:{name}:1", "--remove", "--live", "--config")
            self.here.virsh("metadata", *forget)
        self.here.virsh("autostart", "--disable")
        self.there.host.attempt("virsh", "undefine", "--nvram", NAME)
        self.there.host.run("find", IMAGES, "-mindepth", "1", "-delete")


def replication(guest):
    with guest.connect() as vm:
        return vm.status().replication


def wait_replication(guest, **expected):
    def matches():
        now = replication(guest)
        return all(getattr(now, name) == value for name, value in expected.items())

    wait_for(matches, f"{expected} at {guest.host.name}")


def kill(guest):
    guest.host.signal_qemu(NAME, "KILL")
    guest.wait_state("shut off")


def console(guest):
    return guest.host.path(f"/var/log/libvirt/qemu/{NAME}-console.log").read_text()


@contextmanager
def two_sites():
    """The domain is defined on the first host. Neither host has a supervisor."""
    with ExitStack() as stack:
        net = stack.enter_context(network())
        hosts = [stack.enter_context(libvirt_host(server)) for server in net.servers]
        yield Sites(net, hosts, stack, stack.enter_context(folder_arbiter()))
