# SPDX-License-Identifier: GPL-2.0-or-later
"""Calls and controllers that are too large, too many or malformed."""

import hashlib
import struct
from collections import Counter

import pytest

import specvm
from lab.guests.driver import HintDevice
from lab.guests.tracker import Tracker
from lab.host import PATIENCE, LabError, wait_for
from lab.machines.machine import Machine
from lab.machines.vm import StartError
from specvm.qemu.link import Link
from specvm.qemu.monitor import SocketMonitor
from tests.support.guests.asking import Scripted, asked_in, asking_guest, asking_machine
from tests.support.observe import assert_kernel_is_healthy, refusal

pytestmark = pytest.mark.fresh(guest=asking_guest)

DEFAULT_LAYER_LIMIT = Machine().memory_mib << 20


class Echo(specvm.Resolver):
    def resolve(self, question, guess):
        return question


def results(lines):
    """How many of asker's calls have got their own answer, and how many each error."""
    return Counter("own" if number == got else got for number, got in map(str.split, lines))


def test_malformed_calls_get_errors(guest):
    guest.serve(Echo())
    assert dict(map(str.split, guest.run("asker malformed test"))) == {
        "operation": "malformed",
        "flags": "malformed",
        "no-name": "malformed",
        "odd-name": "malformed",
        "long-name": "malformed",
        "long-question": "EMSGSIZE",
        "long-answer": "EMSGSIZE",
        "no-question": "EFAULT",
        "no-buffer": "EFAULT",
        "good": "answered",
        "untrack": "ENOTTY",
    }
    assert guest.vm.agent.run("stat -c %a /dev/specvm /dev/specvm-predict").split() == ["600"] * 2
    assert_kernel_is_healthy(guest.vm)


def test_the_largest_question_and_answer(guest):
    resolver = Echo()
    resolver.resolve = lambda question, _: question * 16 + b"!" * (question == b"x" * 65536)
    guest.serve(resolver)
    make = "seq 20000 | head -c {} | specvm-guest ask test -".format
    question = "".join(f"{number}\n" for number in range(1, 20001)).encode()[:65536]
    assert guest.run(f"{make(65536)} | md5sum")[0][:32] == hashlib.md5(question * 16).hexdigest()
    assert "longer than 64 KiB" in guest.run(make(65537))[0]
    too_large = "head -c 65536 /dev/zero | tr '\\0' x | specvm-guest ask test -"
    assert "the limit is 1 MiB" in guest.run(too_large)[0]
    assert guest.run("asker small test") == ["ERANGE 16 untouched"]


def test_too_many_callers_get_errors_and_the_others_answers(guest):
    guest.serve(resolver := Scripted())
    refused = guest.counts().refused
    guest.start("asker threads test 300")
    guest.wait_counts(pending=256, refused=refused + 44)
    resolver.answer_all(str)
    assert results(guest.read()) == {"own": 256, "EAGAIN": 44}


def test_a_flood_gets_errors_until_it_ends(guest):
    guest.serve(Echo(), max_rate=2)
    flooded = results(guest.run("asker row test 200"))
    assert set(flooded) == {"own", "EAGAIN"}
    assert guest.run("until specvm-guest ask test q 2>&-; do :; done; echo") == ["q"]


@pytest.mark.parametrize(
    ("verb", "most"), [("large", 512), pytest.param("row", 4096, marks=pytest.mark.long)]
)
def test_what_a_silent_controller_owes_is_bounded(guest, verb, most):
    monitor = SocketMonitor(str(guest.vm.spare_qmp), PATIENCE)
    with Link.open(monitor, "speculation-resolve", {"deadline-ms": 1}):
        monitor.close()
        flood = guest.run(f"asker {verb} test {most + 8} >/tmp/row; cat /tmp/row")
        assert results(flood) == {"ETIMEDOUT": most, "EAGAIN": 8}
        assert guest.counts().controller
    guest.serve(Echo())
    assert guest.run("ask q") == ["q"]


def start_row(guest, count):
    resolver = Scripted(**{str(number): str(number) for number in range(count)})
    guest.serve(resolver)
    guest.start(f"asker row test {count} >/tmp/row; cat /tmp/row")
    return resolver


def test_near_the_layer_limit_a_call_waits_and_not_the_vm(guest):
    def is_stuck():
        before = guest.counts()
        is_near = guest.vm.status().memory.layer_bytes >= DEFAULT_LAYER_LIMIT / 2
        guest.vm.agent.run("true")
        return is_near and before.pending > before.open and guest.counts() == before

    resolver = start_row(guest, 900)
    wait_for(is_stuck, "a call to wait")
    assert guest.vm.status().waiting == ()
    resolver.answer_all(str)
    assert results(guest.read()) == {"own": 900}


@pytest.mark.long
def test_near_the_nesting_limit_a_call_waits(launch):
    with asked_in(launch(asking_machine(speculation={"layer-limit": 4 << 30}))) as asking:
        resolver = start_row(asking, 1030)
        asking.wait_counts(open=1000, pending=1001)
        resolver.answer_all(str)
        assert results(asking.read()) == {"own": 1030}


@pytest.mark.parametrize(
    "nonsense",
    [
        (99, bytes(16)),
        (5, bytes(3)),
        (5, struct.pack("<QII", 1, 0, 77)),
        (4, bytes(17 + (1 << 20))),
    ],
    ids=["type", "short", "outcome", "long"],
)
@pytest.mark.thorough_cases("short", "long")
def test_a_controller_that_sends_nonsense_is_dropped(guest, nonsense):
    monitor = SocketMonitor(str(guest.vm.spare_qmp), PATIENCE)
    with Link.open(monitor, "speculation-resolve") as link:
        monitor.close()
        assert "Another controller" in refusal(guest.vm.resolve, {})
        guest.start("ask q")
        link.send(4, link.receive(PATIENCE).payload[:8] + bytes(8) + b"wrong")
        guest.wait_counts(open=1)
        link.send(*nonsense)
        with pytest.raises(specvm.MonitorError, match="closed the link"):
            link.receive(PATIENCE)
    guest.serve(Echo())
    assert guest.read() == ["q"]


def test_the_host_must_opt_in(launch):
    vm = launch(Machine(devices=[HintDevice(), Tracker(start=False)]))
    assert "predictions=on" in refusal(vm.resolve, {})
    assert vm.status().predictions is None
    for verb in ("ask test q", "abort newest", "open"):
        with pytest.raises(LabError, match="does not allow predictions"):
            vm.agent.run(f"specvm-guest {verb}")
    vm.agent.run("specvm-guest barrier")
    assert "Cannot exempt 'console'" in refusal(vm.resolve, {}, exempt=["console"])


def test_predictions_need_rollback(launch):
    with pytest.raises(StartError, match="needs a rollback"):
        launch(asking_machine(speculation={"rollback": False}), booted=False)


def test_calls_outside_ram_touch_nothing(launch):
    call, page, end_of_ram = 160 << 20, 161 << 20, 192 << 20
    device = HintDevice(driver=False, predictions=True)
    vm = launch(Machine(devices=[device], kernel_args=f"mem={call} iomem=relaxed"))
    folder = vm.agent.run("dirname $(grep -l 0x10f5 /sys/bus/pci/devices/*/device)")
    bar = int(vm.agent.run(f"cat {folder}/resource").split()[0], 16)
    vm.agent.run(f"printf '\\6' | dd of={folder}/config bs=1 seek=4 count=1 conv=notrunc")

    def outcome(pages, length=1, capacity=8, address=call):
        words = [1, length | capacity << 32, 0, ord("t"), 0, 0, 0, 0, 0, 0, pages]
        writes = [f"devmem {call + 8 * at} 64 {word}" for at, word in enumerate(words)]
        vm.agent.run("\n".join([*writes, f"devmem {bar + 0x80} 64 {address}"]))
        wait_for(lambda: not vm.status().predictions.pending, "the answer")
        return int(vm.agent.run(f"devmem {call + 76} 32"), 16)

    pending, answered, malformed = 0, 1, 6
    resolver = Echo()
    resolver.resolve = lambda *_: bytes([1]) * 8
    with vm.resolve({"t": resolver}):
        assert outcome(page) == answered
        for pages in (bar + 0x10, end_of_ram, (1 << 64) - 1):
            assert outcome(pages) == malformed
            assert outcome(pages, length=0) == malformed
        assert outcome(page, length=65537) == malformed
        assert outcome(page, capacity=(1 << 20) + 1) == malformed
        for address in (0, call + 1, bar, end_of_ram - 8, (1 << 64) - 8):
            assert outcome(page, address=address) == pending
    assert int(vm.agent.run(f"devmem {bar + 0x10} 64"), 16) == 0
