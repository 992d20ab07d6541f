# SPDX-License-Identifier: GPL-2.0-or-later
"""RAM in huge pages. test_kvm.py runs these on a host that has 512 MiB of them."""

import random
import re
from contextlib import closing
from pathlib import Path

import pytest

from lab.machines.devices import Args, Dimm, memory_slots
from lab.machines.fork import LabFork
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from lab.machines.vm import StartError
from lab.qtest.guest import BareMachine, bare_guest
from tests.support.domains import edit, enable
from tests.support.guests.historic import Historic
from tests.support.guests.rollback import assert_rollback_works
from tests.support.observe import assert_kernel_is_healthy, refusal

FILE = "memory-backend-file,mem-path=/dev/hugepages,prealloc=on"
MEMFD = "memory-backend-memfd,hugetlb=on,share=off"
HUGE_PAGES = Path("/proc/sys/vm/nr_hugepages")


def huge(backend, mib):
    return Args(["-object", f"{backend},id=pc.ram,size={mib}M", "-M", "memory-backend=pc.ram"])


def huge_mib(pid):
    return (
        int(re.search(r"HugetlbPages:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10
    )


def available_mib():
    return int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) >> 10


@pytest.mark.parametrize(
    "ram",
    [huge(FILE, 64), huge(MEMFD, 64), Args(["-mem-path", "/dev/hugepages"])],
    ids=["file", "memfd", "mem-path"],
)
def test_ram_goes_back_and_stays_in_its_huge_pages(start_guest, ram):
    guest = start_guest(bare_guest, ram)
    vm = guest.vm
    for _ in range(2):
        guest.ram.dirty(600)
        digests, speculations = [], []
        for first in (300, 1000):
            digests.append(guest.ram.digest())
            speculations.append(vm.begin())
            guest.ram.dirty(600, first)
        while speculations:
            assert guest.ram.digest() != digests[-1]
            speculations.pop().fail()
            assert guest.ram.digest() == digests.pop()
        assert huge_mib(vm.process.pid) == 64
        guest.step(11)
        assert not vm.status().memory.copy_on_write


def test_points_forks_and_dimms_work_and_a_fork_takes_no_huge_page(tmp_path):
    backend = {"qom-type": "memory-backend-memfd", "hugetlb": True, "share": False}
    with Historic(tmp_path, huge(FILE, 40), memory_slots(1), Dimm("dimm", 4, backend)) as root:
        root.start().change(random.Random(0))
        root.guest.bus.store(1 << 32, 1)
        first = root.keep("first")
        root.change(random.Random(1))
        root.guest.bus.store(1 << 32, 2)
        pages = HUGE_PAGES.read_text()
        try:
            HUGE_PAGES.write_text("0")
            root.fork(root, "first").assert_is(first)
            root.vm.rewind("first")
        finally:
            HUGE_PAGES.write_text(pages)
        root.assert_is(first)


def test_linux_is_rolled_back_forked_and_taken_over(launch, tmp_path):
    machine = Machine(devices=[huge(FILE, 192)])
    vm, standby = launch(machine), launch(incoming(machine), booted=False)
    vm.agent.call("hold", 16)
    assert_rollback_works(vm, 3000)
    with vm.racing(1) as race, closing(LabFork(race.forks[0])) as fork:
        fork.agent.call("dirty", 100)
        digest = fork.agent.call("digest")
        race.adopt(0)
    vm.replicate(standby.standby(f"unix:{tmp_path}/link"), link_timeout=600)
    vm.kill()
    standby.takeover()
    assert standby.agent.call("digest") == digest
    assert huge_mib(standby.process.pid) == 192
    assert_kernel_is_healthy(standby)


def test_domain_is_rolled_back_and_its_fork_has_ordinary_ram(define):
    def page_size(vm):
        blocks = vm.qmp("human-monitor-command", {"command-line": "info ramblock"})
        return re.search(r"pc.ram +(\d+ \w+)", blocks)[1]

    guest = define()
    pages = "<hugepages><page size='2048'/></hugepages><source type='memfd'/>"
    edit(guest, "</domain>", f"<memoryBacking>{pages}</memoryBacking></domain>")
    enable(guest)
    guest.virsh("start", "--paused")
    with guest.connect() as vm:
        vm.begin().fail()
        with vm.racing(1) as race:
            assert (page_size(vm), page_size(race.forks[0])) == ("2 MiB", "4 KiB")


def test_speculation_is_refused_if_the_host_has_no_room_for_the_copy(launch):
    pages, mib = HUGE_PAGES.read_text(), (available_mib() + 512) * 5 // 8 // 2 * 2
    try:
        HUGE_PAGES.write_text(str(mib // 2))
        vm = launch(BareMachine(memory_mib=mib, devices=[huge(MEMFD, mib)]), booted=False)
        assert "rollback=off" in refusal(vm.begin)
        vm.quit()
    finally:
        HUGE_PAGES.write_text(pages)


@pytest.mark.parametrize("option", ["share=on", "reserve=off"])
def test_pages_that_are_shared_or_not_reserved_are_refused(launch, option):
    with pytest.raises(StartError, match=f"speculation: RAM.*Use {option.split('=')[0]}="):
        launch(BareMachine(devices=[huge(f"{MEMFD},{option}", 64)]), booted=False)
