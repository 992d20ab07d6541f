# SPDX-License-Identifier: GPL-2.0-or-later
"""A device is reset before its load, unless it is shown here that it need not be."""

import re
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from lab.host import PATIENCE, REPOSITORY, wait_for
from lab.machines.devices import Args
from lab.machines.fork import LabFork
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from tests.support.guests.busy import (
    Busy,
    assert_cd_is_read,
    assert_no_driver_has_recovered,
    cd,
    nvme_q35,
    old_pc,
    pc,
    q35,
)

PLANS = [pc, old_pc, q35, nvme_q35]

# A section that a guest answers for must have changed in at least one rollback of so many.
RAREST = 20


class Trace:
    """What the rollbacks have loaded without a reset of the machine, and the causes of those."""

    def __init__(self, launch, machine, folder):
        self.loaded, self.causes = Counter(), Counter()
        self._path, self._read = folder / "trace", 0
        tracing = Args(["-D", str(self._path), "-trace", "speculation_*"])
        self.vm = launch(replace(machine, devices=[*machine.devices, tracing]))

    def fail(self, speculation):
        speculation.fail()
        with self._path.open() as file:
            file.seek(self._read)
            lines, self._read = file.read(), file.tell()
        self.loaded.update(set(re.findall(r"speculation_load_section (.*)", lines)))
        self.causes.update(re.findall(r"speculation_reset_machine (.*)", lines))


@pytest.mark.quick
def test_every_exempt_section_has_a_guest_that_answers_for_it(tmp_path):
    source = (REPOSITORY / "qemu-patches/speculation/state/devices/resets.c").read_text()
    exempt = set(re.findall(r'\{ "(.+)", SPEC_RESET_', source))
    assert exempt == {name for plan in PLANS for name in plan(tmp_path).sections.split()}


@pytest.mark.parametrize(
    ("plan", "times"),
    [
        (pc, 20),
        *(pytest.param(plan, 20, marks=pytest.mark.thorough) for plan in (old_pc, q35, nvme_q35)),
        *(
            pytest.param(plan, 1000, marks=[pytest.mark.long, pytest.mark.timeout(7200)])
            for plan in PLANS
        ),
    ],
)
def test_exempt_devices_survive_rollbacks_in_the_middle_of_requests(launch, tmp_path, plan, times):
    plan = plan(tmp_path)
    trace = Trace(launch, plan.machine, tmp_path)
    vm, guest = trace.vm, Busy(trace.vm, plan)

    def behind():
        return {
            name: count for name in plan.sections.split() if (count := trace.loaded[name]) < times
        }

    while behind():
        assert vm.status().rollback.count < RAREST * times, f"{behind()}, resets: {trace.causes}"
        speculations = []
        for _ in range(2):
            guest.work()
            speculations.append(vm.begin())
        for speculation in reversed(speculations):
            guest.work()
            guest.poke()
            trace.fail(speculation)
        guest.assert_answered()
    print(f"{vm.status().rollback.count} rollbacks: {trace.loaded}, resets: {trace.causes}")
    guest.assert_healthy()
    assert trace.causes.total() < vm.status().rollback.count / 2, trace.causes


@pytest.mark.thorough
def test_ide_cd_that_is_being_read_survives_rollbacks(launch, tmp_path):
    """Some of the checkpoints fall between a command and the start of its DMA."""
    vm = launch(Machine("pc", devices=[cd(tmp_path, "ide.1")], modules=["ata_piix"]))
    vm.agent.call("read-load", "/dev/sr0")
    for _ in range(1000):
        speculation = vm.begin()
        vm.agent.call("echo")
        speculation.fail()
        vm.agent.call("echo")
    assert_cd_is_read(vm)
    assert_no_driver_has_recovered(vm)


def test_busy_devices_survive_a_rollback_a_rewind_a_fork_and_a_takeover(launch, tmp_path):
    def plan_in(name):
        (tmp_path / name).mkdir()
        return nvme_q35(tmp_path / name)

    plan = plan_in("primary")
    vm = launch(plan.machine)
    guest = Busy(vm, plan)

    def work_a_little():
        guest.work()
        guest.assert_answered()

    with vm.speculate() as attempt:
        guest.work()
        attempt.fail()
    guest.assert_answered()
    vm.keep("busy")
    work_a_little()
    vm.rewind("busy")
    work_a_little()

    with vm.racing(1) as race, closing(LabFork(race.forks[0])) as fork:
        written = "awk '{print $5}' /sys/block/nvme0n1/stat"
        before = int(fork.agent.run(written))
        wait_for(lambda: int(fork.agent.run(written)) > before + 64, "the fork to use its disk")
        race.adopt(0)
    work_a_little()

    standby = launch(incoming(plan_in("standby").machine), booted=False)
    vm.replicate(standby.standby(f"unix:{tmp_path}/link"), link_timeout=PATIENCE)
    work_a_little()
    vm.kill()
    standby.takeover()
    guest.follow(standby)
    work_a_little()
    guest.assert_healthy()
