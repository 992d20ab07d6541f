# SPDX-License-Identifier: GPL-2.0-or-later
"""At a limit the VM waits, the monitor answers, and nothing leaves early or is lost.

That the vCPUs stop meanwhile takes a guest to show, in tests/system/speculation/test_limits.py.
"""

import random

import pytest

from lab.host import wait_for
from lab.machines.devices import Disk, create_image
from lab.machines.vm import StartError
from lab.qtest.guest import BareMachine
from tests.support.guests.bare import GATED, assert_held, assert_nothing_more, bare_talker, numbered
from tests.support.observe import run_state

HELD_LIMIT = 64 << 10
TOO_MUCH = numbered("x" * 1000, 66)

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=bare_talker, held_limit=HELD_LIMIT)]


def wait_reasons(guest):
    guest.bus.settle()
    events = guest.vm.events()
    return [event.data["reasons"] for event in events if event.name == "SPECULATION_WAITING"]


@pytest.mark.parametrize("channel", GATED)
def test_failure_ends_the_wait_at_the_held_limit(guest, channel):
    vm, port = guest.vm, guest.ports[channel]
    with vm.speculate() as attempt:
        port.say(*TOO_MUCH[:25])
        assert wait_reasons(guest) == []
        port.start_saying(TOO_MUCH[25:])
        assert wait_reasons(guest) == [["held-limit"]]
        assert (vm.status().waiting, run_state(vm)) == (("held-limit",), "running")
        assert_held(guest, channel)
        attempt.fail()
    assert wait_reasons(guest) == [[]]
    assert_nothing_more(port)


@pytest.mark.fresh(guest=bare_talker)
def test_same_output_stays_under_the_default_limit(guest):
    guest.vm.begin()
    guest.ports["net"].say(*TOO_MUCH)
    assert wait_reasons(guest) == []


@pytest.mark.parametrize("ending", ["commit", "fail"])
def test_input_waits_at_the_limit_and_loses_nothing(guest, ending):
    vm, port = guest.vm, guest.ports["virtio"]
    data = random.Random(ending).randbytes(2 * HELD_LIMIT)

    def read_all_there_is():
        before, received = None, b""
        while received != before:
            guest.bus.settle()
            before, received = received, b"".join(port.received())
        return received

    speculation = vm.begin()
    port.outside.socket.sendall(data)
    wait_for(lambda: read_all_there_is() and vm.status().input_bytes >= HELD_LIMIT, "the limit")
    assert len(read_all_there_is()) < 1.25 * HELD_LIMIT
    getattr(speculation, ending)()
    wait_for(lambda: len(read_all_there_is()) >= len(data), "the rest")
    assert read_all_there_is() == data


@pytest.mark.parametrize(
    ("property", "bound", "beyond"),
    [
        ("held-limit", 64 << 10, -1),
        ("layer-limit", 64 << 10, -1),
        ("journal-size", 1 << 20, -1),
        ("journal-size", 16 << 40, 1),
    ],
)
def test_size_out_of_range_is_refused_at_start(launch, tmp_path, property, bound, beyond):
    def start(size):
        devices = [Disk("disk", create_image(tmp_path / "disk", 1))]
        speculation = {"journal-size": 1 << 20, property: size}
        launch(BareMachine(devices=devices, speculation=speculation), booted=False)

    with pytest.raises(StartError, match=f"{property} must be"):
        start(bound + beyond)
    if beyond < 0:
        start(bound)


def test_oldest_unread_events_go(launch, monkeypatch):
    monkeypatch.setattr("specvm.qemu.monitor.UNREAD_EVENTS", 3)
    vm = launch(BareMachine(), booted=False)
    for _ in range(5):
        vm.begin().commit()
    assert [event.data["id"] for event in vm.events()] == [3, 4, 5]
