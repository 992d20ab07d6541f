# SPDX-License-Identifier: GPL-2.0-or-later
"""A running Linux that goes back to a point, and what the world sees of that."""

import time
from contextlib import nullcontext

import pytest

from lab.guests.service import Service
from lab.machines.devices import Disk, Nic, create_image
from lab.machines.machine import Machine
from lab.machines.state import capture, differences
from tests.support.guests.commanded import WITNESS, commanded_guest
from tests.support.guests.replicated import PORT, replicated_guest
from tests.support.observe import assert_kernel_is_healthy, lag_of, run_state
from tests.support.specvm_command import assert_fails, command, output

WRITE = "echo {0} >/tmp/word; dd if=/tmp/word of=/dev/vda conv=sync oflag=direct 2>&-"
READ = "cat /tmp/word; dd if=/dev/vda count=1 iflag=direct 2>&- | tr -d '\\0'"
VARIABLE = "/sys/firmware/efi/efivars/Word-12345678-1234-1234-1234-123456789abc"


@pytest.mark.parametrize("firmware", ["bios", "uefi"])
def test_rewind_restores_all_state_also_in_the_next_qemu(launch, tmp_path, firmware):
    disk = Disk("disk", create_image(tmp_path / "disk", 4, "qcow2"), "qcow2")
    machine = Machine(firmware=firmware, memory_mib=256, devices=[disk, Nic("net")])
    vm = launch(machine)
    vm.agent.run(WRITE.format("then"))
    vm.qmp("stop")
    then = capture(vm)
    vm.keep("then")
    vm.qmp("cont")
    vm.agent.run(WRITE.format("later"))
    if firmware == "uefi":
        vm.agent.run(f"printf '\\7\\0\\0\\0later' >{VARIABLE}")
    vm.qmp("stop")
    assert differences(then, capture(vm))

    vm.rewind("then")
    assert run_state(vm) == "paused"
    assert differences(then, capture(vm)) == []
    vm.qmp("cont")
    assert vm.agent.run(READ).split() == ["then"] * 2
    vm.undo()
    assert vm.agent.run(READ).split() == ["later"] * 2
    if firmware == "uefi":  # whose variables the next lab machine does not have
        return

    vm.quit()
    vm = launch(machine, booted=False)
    vm.rewind("then")
    assert vm.agent.run(READ).split() == ["then"] * 2
    assert_kernel_is_healthy(vm)


@pytest.mark.fresh(guest=commanded_guest)
@pytest.mark.parametrize("age", [3, 7], ids=["in steps", "by the agent"])
def test_clock_is_right_after_a_rewind(guest, age):
    guest.vm.agent.run(f"date -s @{int(time.time())}")
    most_lag = lag_of(guest.vm.agent).most
    guest.vm.keep("then")
    time.sleep(age)
    guest.vm.rewind("then")
    lag = lag_of(guest.vm.agent)
    assert lag.least < most_lag + age / 4
    assert lag.most > -1


def test_only_connections_that_went_on_are_reset(launch):
    vm = launch(Machine(devices=[Nic("net", forward=[PORT])]))
    busy, idle = Service(vm, PORT).outside, vm.connect(PORT)
    assert (busy.ask("add"), idle.ask("add")) == ("1", "2")
    vm.keep("then")
    assert [busy.ask("add") for _ in range(3)] == ["3", "4", "5"]
    later = vm.connect(PORT)
    assert later.ask("add") == "6"

    vm.rewind("then")
    for client in (busy, later):
        with pytest.raises((ConnectionError, EOFError)):
            client.ask("add" * 400)
    assert idle.ask("add") == "3"
    assert vm.connect(PORT).ask("add") == "4"


@pytest.mark.fresh(guest=commanded_guest)
def test_undo_takes_back_a_committed_try(guest):
    domain = guest.vm.spare_qmp
    assert command("try", domain, "--", "sh", "-c", f"{WITNESS}; touch /tmp/made").returncode == 0
    assert command("try", domain, "--", "false").returncode == 1
    (point,) = guest.vm.history().points
    assert "touch /tmp/made" in point.note
    assert guest.has("/tmp/made")

    assert point.name in output("undo", domain)
    assert not guest.has("/tmp/made")
    assert guest.runs() == 1

    def draw():
        assert guest.vm.rewind(point.name).reseeded
        return guest.vm.run(["head", "-c", "16", "/dev/urandom"]).stdout

    assert len({draw() for _ in range(4)}) == 4
    guest.vm.qmp("stop")
    assert "may repeat random numbers" in output("undo", domain)


@pytest.mark.fresh(guest=commanded_guest)
@pytest.mark.parametrize("how", [["--no-keep"], ["--no-keep", "--race"], []], ids=str)
def test_undo_never_goes_back_past_a_try_without_a_point(guest, how):
    domain = guest.vm.spare_qmp
    assert command("try", domain, "--", "true").returncode == 0
    with nullcontext() if how else guest.vm.speculate():
        assert command("try", domain, *how, "--", "true").returncode == 0
    assert_fails(command("undo", domain), 1, "was not kept")


@pytest.mark.fresh(guest=replicated_guest)
@pytest.mark.parametrize("rewound", [True, False], ids=["rewound", "control"])
def test_standby_follows_a_rewind(guest, rewound):
    guest.pair.protect()
    guest.write_note("then")
    guest.vm.keep("then")
    guest.write_note("later")
    guest.count()
    if rewound:
        guest.vm.rewind("then")
    guest.fail_over()
    guest.assert_note("then" if rewound else "later")
    assert_kernel_is_healthy(guest.vm)
