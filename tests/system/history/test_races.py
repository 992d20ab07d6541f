# SPDX-License-Identifier: GPL-2.0-or-later
"""Several futures, of which the world sees one."""

import json
import random
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import specvm
from lab.guests.service import Service
from lab.machines.devices import Disk, Nic, create_image
from specvm.qemu import jobs
from tests.support.guests.commanded import WITNESS, commanded_guest, commanded_machine, take_command
from tests.support.observe import (
    assert_kernel_is_healthy,
    assert_nothing_more,
    lag_of,
    open_ids,
    refusal,
)
from tests.support.specvm_command import assert_fails, command, output

PORT = 7000
WIRE_HEADER = 32


def sh(script):
    return ["sh", "-c", script]


def race(guest, *scripts, options=(), input=""):
    words = [word for each in scripts for word in (":::", *sh(each))][1:]
    return command("try", guest.vm.spare_qmp, "--race", *options, "--", *words, input=input)


def made(guest):
    return guest.vm.agent.run("cd /tmp; ls made* 2>&-; true").split()


@pytest.mark.parametrize("xsync", [False, True])
def test_vm_has_all_of_the_winner_and_nothing_of_a_loser_or_itself(make, storage, xsync):
    root = make(on=storage, xsync=xsync).start()
    root.change(random.Random(0))
    before = root.contents()
    with root.vm.racing(2) as racers:
        branches = [root.follow(each, before.disks) for each in racers.forks]
        for seed, branch in enumerate([root, *branches], 1):
            branch.assert_is(before)
            branch.change(random.Random(seed))
        winner = branches[1].contents()
        racers.adopt(1)
    assert not any(Path(each.name).exists() for each in racers.forks)
    root.assert_is(winner)

    storage.power_off()
    root.vm.kill()
    storage.power_on(seed=0, keep=0)
    root.start().assert_disks(winner.disks)
    root.vm.undo()
    root.assert_is(before)


def test_nothing_can_commit_that_the_winner_would_wipe_out(root):
    with root.vm.racing(1):
        assert "during a race" in refusal(root.vm.begin)
        assert "race is reading" in refusal(root.vm.forget_all)
    root.vm.begin().commit()


def test_winner_that_dies_changes_nothing(root):
    before = root.contents()
    with pytest.raises(specvm.Error), root.vm.racing(1) as racers:
        root.follow(racers.forks[0], before.disks).change(random.Random(0))
        racers.forks[0].qmp("quit")
        racers.adopt(0)
    assert open_ids(root.vm) == []
    root.assert_is(before)


@pytest.mark.parametrize("seed", range(6))
def test_gift_that_is_cut_or_garbled_changes_nothing(root, seed):
    """Its headers and keys, which the parent can check. The contents are the winner's to choose."""
    chance, before = random.Random(seed), root.contents()
    with specvm.connect(root.vm.spare_qmp) as vm, vm.racing(1) as racers:
        (id,), fork = open_ids(root.vm), racers.forks[0]
        root.follow(fork, before.disks).change(chance)
        fork.qmp("stop")
        ours, theirs = socket.socketpair()
        jobs.start_with(fork._monitor, "give", theirs)
        with ours, ours.makefile("rb") as stream:
            gift = bytearray(stream.read())
        chunk = WIRE_HEADER + int.from_bytes(gift[24:WIRE_HEADER], sys.byteorder)
        key = chunk + WIRE_HEADER + 8
        if at := [0, 8, chunk, chunk + 24, key + 5, key + 7][seed]:
            gift[at] ^= 0x7F
        else:
            del gift[chance.randrange(chunk, len(gift)) :]

        ours, theirs = socket.socketpair()
        job = jobs.start_with(vm._monitor, "adopt", theirs, speculation=id)
        with ours, suppress(BrokenPipeError, ConnectionResetError):
            ours.sendall(gift)
        assert "Cannot adopt" in refusal(jobs.finish, vm._monitor, job)
        if not open_ids(root.vm):
            vm._undecided.clear()
    assert root.vm.history().undo is None
    root.assert_is(before)


def test_client_sees_only_the_winner_on_its_old_connection(launch, tmp_path):
    disk = Disk("disk", create_image(tmp_path / "disk", 4))
    vm = launch(commanded_machine(devices=[Nic("lan", forward=[PORT]), disk]))
    take_command(vm)
    vm.agent.run("ip link set lo up")
    service = Service(vm, PORT)
    assert service.outside.ask("add") == "1"

    def add(count, status):
        write = f"echo {count} | dd of=/dev/vda conv=sync oflag=direct"
        return sh(f"yes add | head -{count} | nc -w 1 127.0.0.1 {PORT}; {write}; exit {status}")

    def pick(results):
        service.deliver("add")  # which the parent answers with 2, behind the gate
        assert service.outside.is_silent(0.1)
        assert [each.stdout.split()[-1] for each in results] == [b"11", b"21", b"31"]
        return 2

    assert vm.race([add(10, 1), add(20, 0), add(30, 0)], pick=pick).winner == 2
    assert service.outside.receive() == "32"
    assert_nothing_more(service)
    assert_kernel_is_healthy(vm)
    vm.quit()
    assert (tmp_path / "disk").read_bytes().rstrip(b"\0") == b"30\n"


@pytest.mark.fresh(guest=commanded_guest)
def test_clock_is_right_however_long_the_winner_has_stood_still(guest):
    most_lag = lag_of(guest.vm.agent).most
    with guest.vm.racing(1) as racers:
        racers.forks[0].qmp("stop")
        time.sleep(3)
        racers.adopt(0)
    assert lag_of(guest.vm.agent).least < most_lag + 0.5


@pytest.mark.fresh(guest=commanded_guest)
class TestCommand:
    def test_first_success_wins_and_can_be_undone(self, guest):
        fails = f"{WITNESS} & touch /tmp/made-1; echo one; exit 3"
        hangs = "touch /tmp/made-2; echo two; sleep 1000"
        done = race(guest, fails, hangs, "touch /tmp/made-3; echo three")
        assert (done.returncode, done.stdout) == (0, "three\n")
        assert done.stderr.endswith(": committed\n")
        assert (made(guest), guest.runs()) == (["made-3"], 0)
        output("undo", guest.vm.spare_qmp)
        assert made(guest) == []

    def test_without_a_winner_the_vm_is_as_it_was(self, guest):
        done = race(guest, "touch /tmp/made; exit 3", "exit 4", options=["--json"])
        result = json.loads(done.stdout)
        assert (done.returncode, result["winner"], made(guest)) == (3, None, [])
        assert [each["returncode"] for each in result["results"]] == [3, 4]
        assert open_ids(guest.vm) == []

    def test_check_decides_or_the_operator(self, guest):
        scripts = ("touch /tmp/made-1", "touch /tmp/made-2")
        assert race(guest, *scripts, options=["--check", "test -e /tmp/made-2"]).returncode == 0
        assert made(guest) == ["made-2"]
        assert race(guest, *scripts, options=["--ask"], input="7\n1\n").returncode == 0
        assert made(guest) == ["made-1", "made-2"]

    def test_deadline_is_named(self, guest):
        done = race(guest, "touch /tmp/made; sleep 100", options=["--deadline", "1s"])
        assert (done.returncode, made(guest)) == (1, [])
        assert "deadline has passed" in done.stderr.splitlines()[-1]

    def test_what_cannot_race_is_refused(self, guest):
        domain = guest.vm.spare_qmp
        assert_fails(command("try", domain, "--race", "--", "true", ":::"), 2, "each side")
        assert_fails(race(guest, "true", options=["--allow", "192.0.2.1:80"]), 2, "rules")
        with pytest.raises(ValueError, match="index of a command"):
            guest.vm.race([["false"]], pick=lambda _: False)
