# SPDX-License-Identifier: GPL-2.0-or-later
"""The limits of the command and the library, each reached on a socket and through libvirt."""

import base64
import hashlib
import json
import math
import random
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest

import specvm
from lab.guests.qemu_ga import START_QEMU_GA
from lab.host import wait_for
from lab.hosts.libvirt_guest import commanded_domain
from specvm.guest.agent import SocketAgent
from tests.support.domains import next_outcome
from tests.support.guests.commanded import commanded_guest
from tests.support.observe import open_ids
from tests.support.specvm_command import assert_fails, command

MIB = 1 << 20
WORDS = 128 << 10


class Way:
    """`target` names the VM to the command, and `shell` runs a script past qemu-guest-agent."""

    def __init__(self, vm, target, shell):
        self.vm, self.target, self.shell = vm, target, shell

    @contextmanager
    def blocking(self, commands):
        """An agent that refuses those, for the length of the block."""
        with self.vm.speculate() as outer:
            self.shell("killall qemu-ga; while pidof qemu-ga; do sleep 0.1; done")
            self.shell(START_QEMU_GA.replace("--path", f"-b {commands} --path"))
            self.shell("until ls -l /proc/$(pidof qemu-ga)/fd | grep -q vport; do sleep 0.1; done")
            yield
            outer.fail()


@pytest.fixture(scope="module")
def domain(kept_libvirt):
    with commanded_domain(kept_libvirt, "limits") as guest:
        yield guest


@pytest.fixture(params=["socket", pytest.param("libvirt", marks=pytest.mark.root)])
def way(request, start_guest):
    if request.param == "socket":
        vm = start_guest(commanded_guest).vm
        yield Way(vm, [vm.spare_qmp], vm.agent.run)
    else:
        guest = request.getfixturevalue("domain")
        with guest.connect() as vm:
            yield Way(vm, ["-c", guest.host.uri, guest.name], guest.agent.run)


def assert_arrives(vm, size):
    data = random.Random(size).randbytes(size)
    assert vm.run(["md5sum"], input=data).stdout[:32].decode() == hashlib.md5(data).hexdigest()


def test_largest_input_arrives(way):
    assert_arrives(way.vm, MIB)
    with pytest.raises(ValueError, match="1 MiB at most"):
        way.vm.run(["true"], input=bytes(MIB + 1))
    assert "specvm" not in way.shell("ls /run")


@pytest.mark.thorough
def test_input_of_any_size_arrives(way):
    for kib in (96, 128, 143, 144, 160, 256):
        assert_arrives(way.vm, kib << 10)
    done = command("try", *way.target, "--stdin", "--", "wc", "-c", input="x" * MIB)
    assert (done.returncode, done.stdout) == (0, f"{MIB}\n")


@pytest.mark.parametrize(
    ("word", "count"),
    [
        ("'\"\\$\n😀" * 100, 218),
        ("x" * 131_000, 1),
        ("x", 131_000),
    ],
    ids=["odd", "long", "many"],
)
@pytest.mark.thorough_cases("socket-long", "socket-many", "libvirt-long", "libvirt-many")
def test_largest_command_arrives(way, word, count):
    start = ["sh", "-c", 'printf "%s," "$@" | cat - /proc/self/fd/3 | md5sum', "sh"]
    start[2] = f"exec 3<&0; {start[2]}"
    words = [word] * count
    words.append("y" * (WORDS - sum(map(len, start + words))))
    expected = hashlib.md5("".join(f"{each}," for each in words).encode() + b"in").hexdigest()
    assert way.vm.run(start + words, input=b"in").stdout[:32].decode() == expected
    with pytest.raises(ValueError, match="characters at most"):
        way.vm.run([*start, *words, "y"])


@pytest.mark.thorough
def test_largest_input_arrives_without_the_agents_files(way):
    with way.blocking("guest-file-open,guest-file-read,guest-file-write"):
        assert_arrives(way.vm, MIB)
        assert "specvm" not in way.shell("ls /run")


@pytest.mark.thorough
def test_large_input_for_a_guest_without_a_shell_arrives_or_is_refused_whole(way):
    with way.vm.speculate() as outer:
        way.vm.run(["rm", "/bin/sh"])
        assert_arrives(way.vm, 128 << 10)
        if "-c" in way.target:
            with pytest.raises(specvm.GuestError, match=r"libvirt.*was not started"):
                way.vm.run(["true"], input=bytes(MIB))
        assert_arrives(way.vm, 1 if "-c" in way.target else MIB)
        outer.fail()


@pytest.mark.long
@pytest.mark.parametrize("blocked", ["guest-fstrim", "guest-file-read"], ids=["live", "at the end"])
@pytest.mark.parametrize("more", [0, 1])
def test_largest_output_is_kept(way, blocked, more):
    with way.blocking(blocked):
        done = way.vm.run(["head", "-c", str(16 * MIB + more), "/dev/zero"])
    assert (done.stdout == bytes(16 * MIB), done.truncated) == (True, bool(more))


@pytest.mark.long
@pytest.mark.parametrize("size", [4 * MIB, 16 * MIB])
def test_output_that_libvirt_cannot_pass_on_is_named(domain, size):
    with domain.connect() as vm, vm.speculate() as outer:
        vm.run(["rm", "/bin/sh"])
        assert len(vm.run(["head", "-c", "3000000", "/dev/zero"]).stdout) == 3_000_000
        with pytest.raises(specvm.GuestError, match="too large for libvirt"):
            vm.run(["head", "-c", str(size), "/dev/zero"])
        outer.fail()
    domain.agent.run(f"killall qemu-ga; while pidof qemu-ga; do sleep 0.1; done; {START_QEMU_GA}")
    ping = ("virsh", "qemu-agent-command", domain.name, '{"execute": "guest-ping"}')
    wait_for(lambda: not domain.host.attempt(*ping).returncode, "qemu-guest-agent")


def test_endless_timeouts_work_through_libvirt(domain):
    with specvm.connect(domain.name, uri=domain.host.uri, timeout=math.inf) as vm:
        vm.begin(deadline=0.05)
        assert next_outcome(vm, math.inf).name == "SPECULATION_FAILED"


@pytest.mark.long
def test_silent_guest_agent_is_given_up(way):
    began = time.monotonic()
    done = command("try", *way.target, "--", "sh", "-c", "killall -STOP qemu-ga")
    assert_fails(done, 1, "did not answer in 30 s", "Nothing was kept")
    assert time.monotonic() - began >= 30
    assert (open_ids(way.vm), way.vm.run(["true"]).returncode) == ([], 0)


@pytest.mark.parametrize("size", [16 * MIB, 19 * MIB])
def test_longest_reply_has_room_for_both_outputs(monkeypatch, size):
    def answer():
        with suppress(OSError):
            theirs.sendall(b'{"return": 5}\n' + json.dumps({"return": outputs}).encode() + b"\n")

    outputs = dict.fromkeys(("out-data", "err-data"), base64.b64encode(bytes(size)).decode())
    monkeypatch.setattr("secrets.randbits", lambda _: 5)
    ours, theirs = socket.socketpair()
    with theirs, closing(SocketAgent("vm", lambda: None, ours)) as agent:
        threading.Thread(target=answer).start()
        if size == 16 * MIB:
            assert agent.call("guest-exec-status", {}, dict).keys() == outputs.keys()
        else:
            with pytest.raises(specvm.GuestError, match="invalid reply"):
                agent.call("guest-exec-status", {}, dict)


@pytest.mark.long
def test_oldest_unread_events_go(way):
    vm = way.vm
    vm.qmp("stop")
    ids = []
    for _ in range(10_005):
        with vm.speculate() as attempt:
            ids.append(attempt.id)
    vm.qmp("query-status")
    events = list(iter(lambda: vm.next_event(1), None))
    vm.qmp("cont")
    assert [event.data["id"] for event in events] == ids[5:]
