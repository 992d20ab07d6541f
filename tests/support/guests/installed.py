# SPDX-License-Identifier: GPL-2.0-or-later
"""The manual's web1 on two Debian servers that have the package, and a client of it."""

import json
from contextlib import ExitStack, contextmanager

from lab.host import PATIENCE, wait_for
from lab.hosts.debian import debian_hosts
from lab.hosts.libvirt_guest import AGENT_CHANNEL, Guest, define_guest
from lab.network.lan import network
from tests.support.guests.protected import Sites

# A dead host closes no connection, so this has to pass. A busy machine can stall for seconds.
LINK_TIMEOUT = "--link-timeout 10s"


class Servers(Sites):
    def __init__(self, net, hosts, stack):
        self.network, self.hosts, self._stack = net, hosts, stack
        self.here, self.there = define_guest(hosts[0], "web1"), Guest(hosts[1], "web1")
        for guest in (self.here, self.there):
            stack.callback(guest.detach)
        hosts[0].specvm("enable", "web1", "--allow", AGENT_CHANNEL, "--journal-size", "32M")

    def sh(self, script):
        """A recipe of the manual, on the host that has the guest."""
        script = script.replace("//backup/", f"//{self.there.host.name}/")
        script = script.replace(" --to ", f" {LINK_TIMEOUT} --to ")
        return self.here.host.run("bash", "-euxc", script, timeout=5 * PATIENCE)

    def wait_protected(self):
        def is_protected():
            return state(self.here) == "protected" and replication(self.there).get("synced")

        wait_for(is_protected, "protection", longest_pause=2)


def replication(guest):
    """Empty if the domain does not run."""
    shown = guest.host.attempt("specvm", "status", guest.name, "--json").stdout
    return json.loads(shown or "{}").get("replication") or {}


def state(guest):
    return replication(guest).get("state")


@contextmanager
def two_servers(package):
    """The domain runs on the first, and is not protected."""
    with ExitStack() as stack:
        net = stack.enter_context(network())
        hosts = stack.enter_context(debian_hosts(net))
        for host in hosts:
            host.install(package)
        try:
            servers = Servers(net, hosts, stack)
            servers.boot()
            yield servers
        finally:
            print(*(host.logs() for host in hosts))
