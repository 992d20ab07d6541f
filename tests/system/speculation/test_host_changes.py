# SPDX-License-Identifier: GPL-2.0-or-later
"""What peers and operators may do to a VM while it speculates."""

import threading
from contextlib import suppress

import pytest

import specvm
from lab.guests.service import Service
from lab.host import wait_for
from lab.network.lines import Lines
from tests.support.guests.talker import talker_guest, talker_machine
from tests.support.observe import assert_held, assert_nothing_more, open_ids, refusal, run_state

pytestmark = pytest.mark.fresh(guest=talker_guest)


@pytest.mark.thorough
def test_link_changes_only_between_speculations_and_no_failure_undoes_it(guest):
    vm, service = guest.vm, guest.services["net"]

    def carrier():
        return vm.agent.run("cat /sys/class/net/net/carrier") == "1"

    for up in (False, True):
        link = {"name": "net", "up": up}
        with vm.speculate():
            assert "speculation" in refusal(vm.qmp, "set_link", link)
        vm.qmp("set_link", link)
        wait_for(lambda up=up: carrier() == up, "the carrier")
        vm.begin().fail()
        assert carrier() == up
    wait_for(lambda: vm.agent.run("cat /sys/class/net/net/operstate") == "up", "the link")
    assert_nothing_more(service)


def test_operators_reset_inside_a_speculation_is_rolled_back(guest):
    vm = guest.vm
    memory = vm.agent.call("digest")
    with vm.speculate() as attempt:
        vm.qmp("system_reset")
        wait_for(lambda: not vm.agent.answers(0.2), "the guest to go down")
        attempt.fail()
    assert vm.agent.call("digest") == memory
    for service in guest.services.values():
        assert_nothing_more(service)


@pytest.mark.parametrize(("channel", "device"), [("uart", "/dev/ttyS1"), ("virtio", "/dev/port2")])
@pytest.mark.thorough_cases("uart-/dev/ttyS1")
def test_peer_may_come_and_go(launch, channel, device):
    vm = launch(talker_machine())
    service = Service(vm, device, channel)

    def connected():
        (chardev,) = (each for each in vm.qmp("query-chardev") if each["label"] == channel)
        return not chardev["filename"].startswith("disconnected")

    def leave():
        service.outside.close()
        wait_for(lambda: not connected(), "QEMU to notice")

    def come():
        service.outside = Lines.unix(vm.folder / f"{channel}.sock")
        wait_for(connected, "QEMU to accept")

    # Held output whose peer has gone must not block the channel for the next.
    with vm.speculate():
        service.deliver("orphan")
        assert_held(vm, channel, service.outside)
        leave()
    wait_for(lambda: vm.status().held_bytes == 0, "the gate to empty")

    # The checkpoint knows of no peer, but there is one by the time of the rollback.
    with vm.speculate() as attempt:
        come()
        service.deliver("replayed")
        assert_held(vm, channel, service.outside)
        attempt.fail()
    assert service.outside.receive() == "replayed"

    # And the other way round.
    with vm.speculate() as attempt:
        leave()
        attempt.fail()
    come()
    assert_nothing_more(service)
    service.outside.close()


def test_backends_cannot_be_swapped_to_get_past_the_gate(launch, tmp_path):
    vm = launch(talker_machine())
    uart, net, file = Service(vm, "/dev/ttyS1", "uart"), Service(vm, "net"), tmp_path / "out"
    backend = {"type": "file", "data": {"out": str(file)}}

    # QEMU may refuse these or carry them out, as long as nothing leaves.
    with vm.speculate() as attempt:
        uart.deliver("before")
        net.deliver("before")
        with suppress(specvm.CommandError):
            vm.qmp("chardev-change", {"id": "uart", "backend": backend})
        with suppress(specvm.CommandError):
            vm.qmp("netdev_del", {"id": "net"})
        vm.agent.call("say", uart.address, "wrong")
        attempt.fail(input="drop")
    assert net.outside.is_silent(0)
    assert not file.exists() or file.read_text() == ""

    vm.qmp("chardev-change", {"id": "uart", "backend": backend})
    with vm.speculate():
        vm.agent.call("say", uart.address, "right")
        vm.agent.call("sleep", 200)
        assert file.read_text() == ""
    wait_for(lambda: file.read_text() == "right\n", "the released line")


def test_two_controllers_may_race(guest):
    vm = guest.vm
    memory = vm.agent.call("digest")
    ids = []

    def churn(controller):
        for round in range(100):
            speculation = controller.begin(deadline=0.002 if round % 5 == 0 else None)
            ids.append(speculation.id)
            # The other's failure, or the deadline, may have undone it.
            with suppress(specvm.CommandError):
                speculation.fail() if round % 2 else speculation.commit()

    with specvm.connect(vm.spare_qmp) as other:
        thread = threading.Thread(target=churn, args=[other])
        thread.start()
        churn(vm)
        thread.join()
    assert len(set(ids)) == 200
    assert (open_ids(vm), run_state(vm)) == ([], "running")
    assert vm.agent.call("digest") == memory
