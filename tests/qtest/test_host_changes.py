# SPDX-License-Identifier: GPL-2.0-or-later
"""What peers and operators may do to a VM while it speculates."""

from contextlib import suppress

import pytest

import specvm
from lab.host import wait_for
from lab.network.lines import Lines
from tests.support.guests.bare import (
    assert_heard_only,
    assert_held,
    assert_nothing_more,
    bare_talker,
)
from tests.support.observe import refusal

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker)]


def test_link_changes_only_between_speculations_and_no_failure_undoes_it(guest):
    vm, nic = guest.vm, guest.ports["net"]
    for up in (False, True):
        link = {"name": "net", "up": up}
        with vm.speculate():
            assert "speculation" in refusal(vm.qmp, "set_link", link)
        assert nic.has_carrier() != up
        vm.qmp("set_link", link)
        vm.begin().fail()
        assert nic.has_carrier() == up
    assert_nothing_more(nic)


@pytest.mark.parametrize("channel", ["uart", "virtio"])
def test_peer_may_come_and_go(guest, channel):
    vm, port = guest.vm, guest.ports[channel]

    def connected():
        (chardev,) = (each for each in vm.qmp("query-chardev") if each["label"] == channel)
        return not chardev["filename"].startswith("disconnected")

    def leave():
        port.outside.close()
        wait_for(lambda: not connected(), "QEMU to notice")

    def come():
        port.outside = Lines.unix(vm.folder / f"{channel}.sock")
        wait_for(connected, "QEMU to accept")

    # Held output whose peer has gone must not block the channel for the next.
    with vm.speculate():
        port.say("orphan")
        assert_held(guest, channel)
        leave()
    wait_for(lambda: vm.status().held_bytes == 0, "the gate to empty")

    # The checkpoint knows of no peer, but there is one by the time of the rollback.
    with vm.speculate() as attempt:
        come()
        port.deliver("replayed")
        port.say("wrong")
        assert_held(guest, channel)
        attempt.fail()
    assert_heard_only(port, "replayed")
    assert_nothing_more(port)

    # And the other way round.
    with vm.speculate() as attempt:
        leave()
        attempt.fail()
    come()
    port.deliver("again")
    assert_nothing_more(port)
    port.outside.close()


def test_backends_cannot_be_swapped_to_get_past_the_gate(guest, tmp_path):
    vm, uart, net, file = guest.vm, guest.ports["uart"], guest.ports["net"], tmp_path / "out"
    backend = {"type": "file", "data": {"out": str(file)}}

    # QEMU may refuse these or carry them out, as long as nothing leaves.
    with vm.speculate() as attempt:
        uart.say("before")
        net.say("before")
        with suppress(specvm.CommandError):
            vm.qmp("chardev-change", {"id": "uart", "backend": backend})
        with suppress(specvm.CommandError):
            vm.qmp("netdev_del", {"id": "net"})
        uart.say("wrong")
        attempt.fail(input="drop")
    assert net.outside.is_silent(0)
    assert not file.exists() or file.read_text() == ""

    vm.qmp("chardev-change", {"id": "uart", "backend": backend})
    with vm.speculate():
        uart.say("right")
        guest.bus.settle()
        assert file.read_text() == ""
    assert file.read_text() == "right\n"
