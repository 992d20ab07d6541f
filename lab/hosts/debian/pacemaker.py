# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's Corosync and Pacemaker on two hosts, with a power switch as their fence device.

Corosync has the servers' direct link to itself. A fenced host stays off until its `boot`.
"""

import shutil
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

from lab.host import wait_for
from lab.hosts.debian import DebianHost

_UNITS = ("corosync", "pacemaker")
# A busy machine can stall for seconds. Real-time priority would be this machine's too.
_COROSYNC = """
totem {{
    version: 2
    cluster_name: lab
    token: 10000
    consensus: 2000
}}
system {{
    sched_rr: no
    move_to_root_cgroup: no
}}
logging {{
    to_syslog: yes
}}
quorum {{
    provider: corosync_votequorum
    two_node: 1
}}
nodelist {{
{nodes}
}}
"""
_NODE = "node {{\nname: {host.name}\nnodeid: {number}\nring0_addr: {host.server.link_address}\n}}"


class Pacemaker:
    """`fenced` has the name of each host that the cluster has turned off."""

    def __init__(self, hosts: Sequence[DebianHost]) -> None:
        self.hosts = hosts
        self.fenced: list[str] = []

    def start(self) -> None:
        nodes = (_NODE.format(host=host, number=n) for n, host in enumerate(self.hosts, 1))
        configuration = _COROSYNC.format(nodes="\n".join(nodes))
        for host in self.hosts:
            host.path("/etc/corosync/corosync.conf").write_text(configuration)
            shutil.copy(Path(__file__).with_name("fence_lab"), host.path("/usr/sbin"))
            host.run("systemctl", "unmask", *_UNITS)
            host.run("systemctl", "enable", "--now", *_UNITS)
        wait_for(lambda: len(self.status().findall("nodes/node[@online='true']")) == 2, "nodes")
        names = " ".join(host.name for host in self.hosts)
        self.run("pcs", "property", "set", "stonith-action=off", "dc-deadtime=10s")
        self.run("pcs", "stonith", "create", "power", "fence_lab", f"pcmk_host_list={names}")

    def run(self, *command: str) -> str:
        return self._any_host().run(*command)

    def status(self) -> ElementTree.Element:
        shown = self._any_host().attempt("crm_mon", "--output-as=xml").stdout
        return ElementTree.fromstring(shown or "<none/>")

    def roles(self, resource: str) -> dict[str, str]:
        """By the name of the node. An instance that has failed or is changing has none."""
        return {
            node.attrib["name"]: instance.attrib["role"]
            for instance in self.status().iterfind(f"resources//resource[@id='{resource}']")
            for node in instance.iterfind("node")
            if instance.get("failed") == "false" and not instance.get("pending")
        }

    def attribute(self, host: DebianHost, name: str) -> str | None:
        path = f"node_attributes/node[@name='{host.name}']/attribute[@name='{name}']"
        found = self.status().find(path)
        return None if found is None else found.get("value")

    def failures(self) -> list[dict[str, str]]:
        return [failure.attrib for failure in self.status().iterfind("failures/failure")]

    def serve_power(self, listener: socket.socket) -> None:
        """One request at a time: of two hosts that fence each other, one survives."""
        by_name = {host.name: host for host in self.hosts}
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client, suppress(OSError, ValueError):
                    asker, target = client.recv(256).decode().split()
                    if by_name[asker].is_up:
                        by_name[target].close()
                        self.fenced.append(target)
                        client.send(b"off")

    def _any_host(self) -> DebianHost:
        return next(host for host in self.hosts if host.is_up)


@contextmanager
def pacemaker(hosts: Sequence[DebianHost]) -> Iterator[Pacemaker]:
    cluster = Pacemaker(hosts)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(hosts[0].shared / "power"))
        listener.listen()
        switch = threading.Thread(target=cluster.serve_power, args=(listener,))
        switch.start()
        try:
            cluster.start()
            yield cluster
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            switch.join()
