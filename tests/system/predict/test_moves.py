# SPDX-License-Identifier: GPL-2.0-or-later
"""Questions beside the other sources of speculation, and in a VM that moves or starts anew."""

from dataclasses import replace

import pytest

from lab.guests.agent import tcp_service
from lab.guests.qemu_ga import QemuGa, qemu_ga_files
from lab.guests.tracker import BPF_LSM
from lab.host import wait_for
from lab.hosts.cluster import frozen
from lab.machines import saved
from lab.machines.devices import Disk, Nic, create_image
from lab.machines.vm import held_items
from tests.support.guests.asking import Scripted, asked_in, asking_machine
from tests.support.guests.commanded import has_agent
from tests.support.observe import (
    assert_held,
    assert_kernel_is_healthy,
    reboot_guest,
)
from tests.support.sentinels import assert_silent
from tests.support.specvm_command import command


def assert_question_is_held(asking, resolver):
    wait_for(lambda: held_items(asking.vm, "questions"), "the question at the gate")
    assert_silent(asking.vm, asking.outside)
    assert resolver.asked == []


def test_a_question_waits_for_a_flush_and_a_prediction_reaches_no_image(launch, storage):
    image = create_image(storage.path / "disk.raw", 16)
    disk = Disk("disk", image)
    vm = launch(asking_machine(disk, speculation={"xsync": True, "journal-size": 16 << 20}))
    with asked_in(vm) as asking:
        asking.serve(resolver := Scripted(q="wrong", p="a wrong prediction"))
        resolver.answer(q="right")
        write = "echo data | dd of=/dev/vda conv=fsync 2>&-"
        vm.agent.run(f"{write}; mkfifo /tmp/go")
        asking.start(f"cat /tmp/go; {write}; ask q")
        with storage.stalled_syncs():
            vm.agent.start("sh", ": >/tmp/go")
            assert_question_is_held(asking, resolver)
        assert asking.read() == ["right"]

        asking.start(
            "a=$(ask p); echo $a | dd of=/dev/vda seek=${#a} conv=fsync 2>&-; echo written"
        )
        assert_held(vm, "out", asking.outside)
        assert b"prediction" not in image.read_bytes()
        resolver.answer(p="the real answer")
        assert asking.read() == ["written"]
    vm.quit()
    assert b"prediction" not in image.read_bytes()
    assert b"the real answer" in image.read_bytes()


def test_a_question_waits_for_the_standby_and_outlasts_a_takeover(launch_cluster):
    pair = launch_cluster(asking_machine())
    standby = pair.protect()
    with asked_in(pair.primary) as asking:
        asking.serve(resolver := Scripted(p="wrong", q="wrong"))
        resolver.answer(p="right")
        with frozen(standby):
            pair.primary.agent.start("sh", "specvm-guest ask test p >/tmp/p")
            assert_question_is_held(asking, resolver)
        asking.wait_counts(pending=0)
        asking.start("until grep right /tmp/p; do sleep 0.01; done; ask q")
        assert asking.outside.receive() == "right"
        wait_for(lambda: "q" in resolver.asked, "the standby to have the call")
        asking.wait_counts(open=1)
        pair.fail_over()
    with asked_in(pair.primary) as asking:
        asking.serve(resolver := Scripted(q="wrong too"))
        asking.wait_counts(open=1)
        resolver.answer(q="real")
        assert asking.read() == ["real"]
        assert_kernel_is_healthy(asking.vm)


@pytest.mark.thorough
def test_a_waiting_call_outlasts_migration_and_loadvm(launch, tmp_path):
    machine = asking_machine(Disk("disk", create_image(tmp_path / "disk", 16, "qcow2"), "qcow2"))
    with asked_in(launch(machine)) as asking:
        asking.serve(Scripted(q="wrong"))
        asking.start("ask q")
        asking.wait_counts(open=1)
        saved.save(asking.vm, tmp_path / "state")
        asking.vm.quit()

    with saved.resume(machine, tmp_path / "state") as vm, asked_in(vm) as asking:
        asking.wait_counts(pending=1)
        assert vm.hmp("savevm waiting") == ""
        for answer in ("first", "second"):
            with asking.serve(resolver := Scripted()):
                resolver.answer(q=answer)
                assert asking.read() == [answer]
            asking.wait_counts(controller=False)
            assert vm.hmp("loadvm waiting") == ""


@pytest.mark.thorough
def test_unbinding_the_driver_and_a_reboot_end_waiting_calls(launch):
    with asked_in(launch(asking_machine())) as asking:
        vm = asking.vm
        asking.serve(resolver := Scripted())
        driver = "cd /sys/bus/pci/drivers/specvm"
        address = vm.agent.run(f"{driver}; echo 0000:*")

        asking.start("ask q")
        asking.wait_counts(pending=1)
        vm.agent.run(f"{driver}; echo {address} >unbind")
        assert "there is no /dev/specvm-predict" in asking.read()[0]
        asking.wait_counts(pending=0)
        vm.agent.run(f"{driver}; echo {address} >bind")

        asking.start("ask q")
        asking.wait_counts(pending=1)
        reboot_guest(vm)
        vm.wait_booted()
        assert asking.counts().pending == 0
        resolver.answer(q="late", p="new")
        assert asking.run("ask p") == ["new"]
        assert_kernel_is_healthy(vm)


@pytest.mark.thorough
def test_a_service_that_runs_ahead_does_not_show_a_prediction(launch):
    port = 7000
    speculation = {"early-explicit": [port]}
    vm = launch(
        asking_machine(Nic("net", forward=[port]), speculation=speculation, kernel_args=BPF_LSM)
    )
    vm.agent.run("specvm-guest start" + tcp_service(port, "sh"))
    caller, bystander = vm.connect(port), vm.connect(port)
    assert (caller.ask("echo hello"), bystander.ask("echo hello")) == ("hello", "hello")
    with asked_in(vm) as asking:
        asking.serve(resolver := Scripted(q="predicted\n"))
        # A late ACK of the request would run ahead, and so get the connection reset.
        wait = "until [ -e /tmp/go ]; do usleep 20000; done"
        assert caller.ask(f"echo heard; {wait}; specvm-guest ask test q") == "heard"
        vm.agent.run("touch /tmp/go")
        asking.wait_counts(open=1)
        assert_held(vm, "net", caller)
        assert bystander.ask("echo early") == "early"
        assert_silent(vm, caller)
        resolver.answer(q="real\n")
        assert caller.receive() == "real"


@pytest.mark.thorough
def test_try_commits_in_a_guest_with_an_open_prediction(launch):
    machine = asking_machine(QemuGa(), speculation={"allow": ["agent", "qga"]})
    vm = launch(replace(machine, files=machine.files | qemu_ga_files()))
    wait_for(lambda: has_agent(vm), "qemu-guest-agent")
    with asked_in(vm) as asking:
        asking.serve(resolver := Scripted(q="wrong"), exempt=["qga"])
        asking.start("ask q")
        asking.wait_counts(open=1)
        assert command("try", vm.spare_qmp, "--", "touch", "/tmp/tried").returncode == 0
        resolver.answer(q="right")
        assert asking.read() == ["right"]
        vm.agent.run("test -e /tmp/tried")
