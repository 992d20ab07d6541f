# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest opens more connections than may run ahead. tests/qtest has the other limits."""

import resource
import socket
import struct
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from lab.host import PATIENCE, wait_for
from lab.machines.booted import restore
from lab.machines.devices import GUEST_ADDRESS, Nic
from lab.machines.machine import Machine
from lab.machines.vm import held_items
from lab.network.lan import LanNic, network
from lab.programs.actor import PORT, START_ROOT, Actor, Result, actor_binary, call, step
from specvm import allow
from tests.support.channels.stage import inet
from tests.support.sentinels import settle

SERVICE = 9001
MOST_CONNECTIONS = 16384


@contextmanager
def acting_guest():
    """Its `actor` is told past the gate what to do."""
    with network() as lan:
        machine = Machine(
            memory_mib=512,
            devices=[Nic("control", forward=[PORT]), LanNic("lan", host=lan.servers[0])],
            files={"/bin/actor": actor_binary()},
            speculation={"allow": ["agent", "control"]},
            kernel_args="ipv6.disable=0 ipv6.disable_ipv6=1",
        )
        with restore(machine) as vm:
            vm.agent.run(f"ip route replace {lan.client.address} dev lan")
            vm.agent.run(START_ROOT)
            yield SimpleNamespace(vm=vm, client=lan.client, actor=Actor.root(vm))


@contextmanager
def room_for_descriptors(count):
    old = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(count, old[0]), max(count, old[1])))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, old)


@pytest.mark.long
def test_connection_past_the_limit_waits_and_a_rollback_resets_all_others():
    most_files = MOST_CONNECTIONS + 1000
    with acting_guest() as guest, room_for_descriptors(most_files), ExitStack() as stack:
        listener, *_ = guest.actor.do(
            call("socket", socket.AF_INET, socket.SOCK_STREAM, 0),
            call("bind", Result(0), inet("0.0.0.0", SERVICE), 16),
            call("listen", Result(0), 4096),
            call("setrlimit", resource.RLIMIT_NOFILE, struct.pack("QQ", most_files, most_files)),
        )
        guest.actor.start(call("accept", listener, 0, 0), step("again"))
        with guest.vm.speculate(deadline=3600, rules=[allow(f"guest-port={SERVICE}")]) as attempt:
            ahead = [
                stack.enter_context(guest.client.connect(SERVICE).socket)
                for _ in range(MOST_CONNECTIONS)
            ]
            last = stack.enter_context(guest.client.socket())
            last.setblocking(False)
            last.connect_ex((GUEST_ADDRESS, SERVICE))
            wait_for(lambda: held_items(guest.vm, "lan"), "the answer to the last")
            settle(guest.vm)
            with pytest.raises(OSError, match="not connected"):
                last.getpeername()
            attempt.fail()
        for connection in ahead:
            connection.settimeout(PATIENCE)
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
        last.settimeout(PATIENCE)
        last.send(b"it has lost nothing")
        assert guest.vm.status().policy.reset_connections == MOST_CONNECTIONS
