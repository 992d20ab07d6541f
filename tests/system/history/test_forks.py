# SPDX-License-Identifier: GPL-2.0-or-later
"""Forks: what they share, and what each has for itself."""

import json
import random
import re
import time
from contextlib import closing
from pathlib import Path

import pytest

import specvm
from lab.host import wait_for
from lab.machines.devices import Args, Nic
from lab.machines.fork import LabFork
from lab.machines.machine import Machine
from tests.support.guests.commanded import commanded_guest
from tests.support.guests.historic import PAGE, remove_fork
from tests.support.observe import assert_kernel_is_healthy, lag_of, refusal
from tests.support.specvm_command import assert_fails, command, output


def mappings(branch):
    """The fields of each mapping of the guest's RAM, from smaps."""
    blocks = branch.vm.qmp("human-monitor-command", {"command-line": "info ramblock"})
    size, start = (int(each, 16) for each in re.search(r"pc.ram .*", blocks)[0].split()[-3:-1])
    _, *parts = re.split(r"(?m)^(\w+)-\w+ .*", Path(f"/proc/{branch.pid}/smaps").read_text())
    return [
        dict(re.findall(r"(?m)(\w+): +(.*?)(?: kB)?$", fields))
        for address, fields in zip(parts[::2], parts[1::2], strict=True)
        if start <= int(address, 16) < start + size
    ]


def test_no_fork_sees_anothers_write_and_the_parent_may_end_first(root):
    root.change(random.Random(0))
    start = root.contents()
    branches = [root, root.fork(root), root.fork(root)]
    branches.append(root.fork(branches[1]))
    for seed, branch in enumerate(branches, 1):
        branch.assert_is(start)
        branch.change(random.Random(seed))
        branch.write(0, 0, bytes([seed]) * PAGE)
    ends = [branch.contents() for branch in branches]
    assert len({each.disks for each in ends}) == len(branches)

    root.flush()
    root.vm.kill()
    assert root.images[0].read_bytes() == ends[0].disks[0]
    for path in root.images[0].parent.iterdir():
        path.unlink()
    remove_fork(branches[1].vm)
    for branch, end in zip(branches[2:], ends[2:], strict=True):
        branch.assert_is(end)


def test_fork_refuses_what_needs_an_image(root, tmp_path):
    vm, top = root.fork(root).vm, {"snapshot-node-name": "top", "snapshot-file": f"{tmp_path}/top"}
    assert "has no image" in refusal(vm.qmp, "blockdev-snapshot-sync", {"node-name": "raw", **top})
    assert "has no image" in refusal(vm.qmp, "block_resize", {"node-name": "raw", "size": 2 << 20})
    vm.keep()


def test_forks_share_the_pages_that_they_have_not_changed(root):
    root.guest.ram.dirty(2000)
    vm = root.vm.fork()
    root.callback(remove_fork, vm)
    fork = root.follow(vm)
    fork.contents()  # reads all

    def own_pages():
        return sum(int(each["Anonymous"]) for each in mappings(fork)) // 4

    assert own_pages() < 50
    fork.guest.ram.dirty(500)
    assert 500 <= own_pages() < 600


@pytest.mark.parametrize("merge", [True, False], ids=["mem-merge", "control"])
def test_ksm_may_merge_the_pages_of_unrelated_vms(make, merge):
    root = make(mem_merge=merge).start()
    with root.vm.speculate() as attempt:
        root.guest.ram.dirty(100)
        attempt.fail()
    first = root.keep("first")
    flags = [each["VmFlags"].split() for each in mappings(root)]
    assert {"mg" in each and "sh" not in each for each in flags} == {merge}
    root.change(random.Random(1))
    root.vm.rewind("first")
    root.assert_is(first)


@pytest.mark.quick
@pytest.mark.fresh(guest=commanded_guest)
def test_commands_start_use_and_remove_forks(guest):
    domain = guest.vm.spare_qmp
    assert_fails(command("fork", domain, "--from", "nothing"), 1, "no point of that name")
    assert_fails(command("fork", domain, "--count", "0"), 2, "from 1")
    assert_fails(command("stop", domain), 1, "neither a fork")
    guest.vm.keep("then")
    guest.vm.agent.run("touch /tmp/later")
    forks = json.loads(output("fork", domain, "--count", "2", "--from", "then", "--json"))["forks"]
    try:
        for fork in forks:
            script = "test ! -e /tmp/later && touch /tmp/later"
            assert command("try", fork, "--", "sh", "-c", script).returncode == 0
        output("undo", forks[0])
        tests = [command("try", fork, "--", "test", "-e", "/tmp/later") for fork in forks]
        assert [each.returncode for each in tests] == [1, 0]
    finally:
        for fork in forks:
            output("stop", fork)
    assert not any(Path(fork).parent.exists() for fork in forks)


@pytest.mark.fresh(guest=commanded_guest)
@pytest.mark.parametrize("count", [4, pytest.param(100, marks=pytest.mark.thorough)])
def test_each_fork_draws_other_random_numbers(guest, count):
    """Through the lab's agent, which does nothing for that."""
    guest.vm.keep("then")
    drawn = set()
    for _ in range(count):
        with guest.vm.forked("then") as vm, closing(LabFork(vm)) as fork:
            drawn.add(fork.agent.run("head -c 16 /dev/urandom | md5sum"))
    assert len(drawn) == count


@pytest.mark.parametrize("firmware", ["bios", "uefi"])
def test_fork_has_its_own_identity_and_the_right_time(launch, firmware):
    vm = launch(Machine(firmware=firmware, memory_mib=256, devices=[Args(["-device", "vmgenid"])]))

    def identity(vm):
        return vm.qmp("query-uuid")["UUID"], vm.qmp("query-vm-generation-id")["guid"]

    vm.keep("then")
    most_lag = lag_of(vm.agent).most
    vm.prepare_forks(2)
    time.sleep(2)
    with vm.forked("then") as one, vm.forked("then") as other, closing(LabFork(one)) as fork:
        assert len({part for each in (vm, one, other) for part in identity(each)}) == 6
        wait_for(lambda: lag_of(fork.agent).least < most_lag, "its clock")
        assert_kernel_is_healthy(fork)


@pytest.mark.parametrize("network", [False, True], ids=["default", "asked"])
def test_fork_has_no_network_unless_asked(launch, network):
    vm = launch(Machine(devices=[Args(["-nic", "user,model=virtio-net-pci"], ["virtio_net"])]))
    vm.agent.run("ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0")
    with vm.forked(network=network) as forked, closing(LabFork(forked)) as fork:
        reaches = "ping -c 1 -W 1 10.0.2.2 >/dev/null; echo $?"
        assert (vm.agent.run(reaches), fork.agent.run(reaches)) == ("0", "0" if network else "1")


def test_fork_may_not_join_its_parents_network(launch):
    vm = launch(Machine(devices=[Nic("net")]))
    with pytest.raises(specvm.Error, match="parent's addresses"):
        vm.fork(network=True)


def test_qemus_that_were_started_ahead_end_with_the_connection(root, monkeypatch):
    folder = Path(root.vm.folder) / "forks"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    with specvm.connect(root.vm.spare_qmp) as vm:
        vm.prepare_forks(2)
        ready = set(folder.iterdir())
        with vm.forked() as fork:
            assert Path(fork.name).parent in ready
        assert len(list(folder.iterdir())) == 1
    wait_for(lambda: not list(folder.iterdir()), "the spare one to go")
