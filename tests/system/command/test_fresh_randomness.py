# SPDX-License-Identifier: GPL-2.0-or-later
"""A command that runs after a rollback does not draw the discarded future's random numbers."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

import specvm
from lab.guests.kernel import DEFAULT_SERIES, available_series
from lab.machines.devices import Args
from lab.packages import package_fields
from tests.support.guests.commanded import (
    WITNESS,
    commanded_guest,
    commanded_machine,
    restart_agent,
    take_command,
)
from tests.support.specvm_command import assert_fails, command

# The guest has no vmgenid, so nothing tells it of a rollback.
pytestmark = pytest.mark.fresh(guest=commanded_guest)

DRAW = ["head", "-c16", "/dev/urandom"]
ROUNDS = 10


def draws(vm, rounds=ROUNDS):
    """Each on a new connection, while another rolls back."""
    for _ in range(rounds):
        with vm.speculate() as attempt, specvm.connect(vm.spare_qmp) as other:
            drawn = other.run(DRAW).stdout
            attempt.fail()
        assert len(drawn) == 16
        yield drawn


@contextmanager
def changed(guest, script):
    with guest.vm.speculate() as outer:
        guest.vm.agent.run(script)
        yield
        outer.fail()


def without_programs_in(*places):
    return "; ".join(f"mkdir -p {each}; mount -t tmpfs -o noexec none {each}" for each in places)


def leftovers(guest):
    return guest.vm.agent.run("find / /dev /run /tmp -xdev -name 'specvm-*'")


def test_each_command_draws_new_numbers(guest):
    assert len(set(draws(guest.vm))) == ROUNDS
    assert leftovers(guest) == ""


def test_numbers_repeat_unless_the_guest_is_reseeded(guest, monkeypatch):
    monkeypatch.setattr("specvm.guest.command.Command._reseed", lambda self: None)
    seen = set()
    assert any(each in seen or seen.add(each) for each in draws(guest.vm, 10 * ROUNDS))


@pytest.mark.thorough
def test_connection_that_has_reseeded_does_so_again_after_a_rollback(guest):
    seen = set()
    for _ in range(ROUNDS):
        with guest.vm.speculate() as attempt:
            seen |= {guest.vm.run(DRAW).stdout, guest.vm.run(DRAW).stdout}
            attempt.fail()
    assert len(seen) == 2 * ROUNDS


@pytest.mark.parametrize(
    "script",
    [
        "rm /bin/sh",
        f"mount -o remount,noexec /dev; {without_programs_in('/run', '/tmp')}",
    ],
    ids=["no shell", "noexec"],
)
@pytest.mark.thorough
def test_bare_or_hardened_guest_draws_new_numbers(guest, script):
    with changed(guest, script):
        assert len(set(draws(guest.vm))) == ROUNDS
        found = guest.vm.run(["find", "/", "/dev", "/tmp", "-xdev", "-name", "specvm-*"])
        assert found.stdout == b""


@pytest.mark.thorough
def test_agent_that_only_runs_commands_is_enough(guest):
    with changed(guest, "true"):
        restart_agent(guest.vm, "guest-file-open,guest-file-write,guest-get-osinfo")
        assert len(set(draws(guest.vm))) == ROUNDS


@pytest.mark.thorough
def test_program_for_32_bits_reseeds_too(guest, monkeypatch):
    system = {"machine": "i686"}
    monkeypatch.setattr("specvm.guest.command.Command._system", lambda self: system)
    assert len(set(draws(guest.vm))) == ROUNDS


def test_guest_that_cannot_be_reseeded_runs_no_command(guest):
    with changed(guest, "rm /dev/urandom"):
        guest.vm.begin().fail()
        done = command("try", guest.vm.spare_qmp, "--", "sh", "-c", WITNESS)
        assert_fails(done, 1, "random numbers", "was not started")
        assert (guest.runs(), leftovers(guest)) == (0, "")


@pytest.mark.parametrize("has_vmgenid", [False, True])
@pytest.mark.thorough
def test_other_system_needs_vmgenid_once_it_has_rolled_back(launch, monkeypatch, has_vmgenid):
    system = {"id": "mswindows", "machine": "x86_64"}
    monkeypatch.setattr("specvm.guest.command.Command._system", lambda self: system)
    devices = [Args(["-device", "vmgenid"])] if has_vmgenid else []
    vm = take_command(launch(commanded_machine(devices=devices))).vm
    assert vm.run(["true"]).returncode == 0
    vm.begin().fail()
    if has_vmgenid:
        assert vm.run(["true"]).returncode == 0
    else:
        with pytest.raises(specvm.GuestError, match="-device vmgenid"):
            vm.run(["true"])


@pytest.mark.thorough
def test_every_kernel_draws_new_numbers(launch):
    for series in available_series():
        machine = replace(commanded_machine(), kernel_series=series, cpus=2, interleave=True)
        vm = take_command(launch(machine)).vm
        # Linux 6.1 replaces an overdue key after each rollback, which would hide a fault.
        vm.run(["true"])
        assert len(set(draws(vm, 30))) == 30
        vm.kill()


@pytest.mark.long
@pytest.mark.parametrize("series", ["cloud", DEFAULT_SERIES])
def test_guest_with_a_generation_id_draws_new_numbers(launch, monkeypatch, series):
    """Debian 12's cloud kernel has no driver for it, and the other's is a moment late."""
    if series == "cloud":
        package = package_fields("linux-image-cloud-amd64")["Depends"].split()[0]
        monkeypatch.setattr("lab.guests.kernel._packages", lambda: {series: package})
    machine = commanded_machine(devices=[Args(["-device", "vmgenid"])])
    vm = take_command(launch(replace(machine, kernel_series=series))).vm
    vm.run(["true"])
    assert len(set(draws(vm, 30))) == 30
