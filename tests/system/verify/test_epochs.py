# SPDX-License-Identifier: GPL-2.0-or-later
"""Epochs and their views, with a controller that gives each verdict by hand."""

import fcntl
import mmap
import os
from pathlib import Path

import pytest

from lab.host import wait_for
from specvm.errors import DisconnectedError
from specvm.verify import Epoch, Erasure
from tests.support.guests.verified import (
    CHECKED,
    FOUND,
    PASS,
    SPARE_RAM,
    ByHand,
    new_word,
    verified_guest,
    write_block,
)
from tests.support.observe import (
    assert_held,
    assert_kernel_is_healthy,
    assert_nothing_more,
    open_ids,
    refusal,
    run_state,
    wait_until_waiting,
)
from tests.support.sentinels import assert_unanswered, settle

pytestmark = pytest.mark.fresh(guest=verified_guest)


def say(hand, service, verdict=PASS):
    """Has the guest echo a new word. Returns that, and the epoch in which it did."""
    word = new_word()
    service.outside.send(word)
    return word, hand.until(f"{word}\n", verdict=verdict)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["net", "tcp", "uart", "virtio", "free"])
def test_output_leaves_when_its_epoch_passes(guest, name):
    service = guest.services[name]
    with ByHand(guest.vm) as hand:
        word, epoch = say(hand, service)
        hand.send(CHECKED, epoch.id)
        assert_held_line(guest.vm, name, service)
        hand.send(PASS, epoch.id)
        assert service.outside.receive() == word


def assert_held_line(vm, name, service):
    """A UART's first bytes may have been in an earlier epoch."""
    assert any(each.held_items for each in vm.status().channels if each.name == name)
    settle(vm)
    assert service.outside.receive(0) is None


def test_epochs_release_in_order_while_the_vm_runs_ahead(guest):
    service = guest.services["net"]
    with ByHand(guest.vm) as hand:
        first, early = say(hand, service)
        hand.send(CHECKED, early.id)
        second, late = say(hand, service, CHECKED)
        assert_held(guest.vm, "net", service.outside)
        hand.send(PASS, early.id)
        assert service.outside.receive() == first
        assert_held(guest.vm, "net", service.outside)
        hand.send(PASS, late.id)
        assert service.outside.receive() == second


@pytest.mark.parametrize("ahead", [0, 3, 64])
def test_vm_waits_when_it_is_too_far_ahead(guest, ahead):
    with ByHand(guest.vm, ahead=ahead, **{"interval-ms": 10}) as hand:
        epochs = [hand.next_epoch() for _ in range(ahead + 1)]
        wait_until_waiting(guest.vm, "verifier-behind")
        assert_unanswered(guest.vm, guest.vm.agent.start("echo"))
        assert hand.next_view(0) is None
        assert guest.vm.status().verification.pending == ahead + 1
        hand.send(PASS, epochs[0].id)
        assert hand.next_epoch().id > epochs[-1].id


def test_output_and_size_each_close_an_epoch(guest):
    with ByHand(guest.vm, **{"interval-ms": 60_000, "epoch-size": 4 << 20}) as hand:
        guest.vm.agent.run("true")
        assert hand.next_view(0) is None
        word, epoch = say(hand, guest.services["net"])
        hand.send(PASS, epoch.id)
        assert guest.services["net"].outside.receive() == word
        guest.vm.agent.start("hold", 6)
        assert sum(len(region.data) for region in hand.next_epoch().memory) >= 4 << 20


def test_finding_undoes_memory_disks_input_and_output(guest):
    service, word = guest.services["net"], new_word()
    with ByHand(guest.vm, **{"interval-ms": 60_000, "epoch-size": 1 << 30}) as hand:
        before = service.counter()
        guest.vm.agent.run(f"touch /tmp/{word}; {write_block(word, 0)}")
        service.deliver("add")
        epoch = hand.until(word, "writes", CHECKED)
        hand.send(FOUND, epoch.id, False)
        assert guest.vm.wait_event("SPECULATION_FAILED").data["reason"] == "finding"
        assert service.counter() == before
        assert word not in guest.vm.agent.run("ls /tmp; dd if=/dev/vda count=1 iflag=direct")

        # There is no gap: the next output is held as well.
        echo, epoch = say(hand, service)
        assert_held(guest.vm, "net", service.outside)
        hand.send(PASS, epoch.id)
        assert service.outside.receive() == echo
    guest.set_free()
    guest.drain_journal()
    assert not guest.image_has(word)


def test_write_reaches_the_image_only_after_its_epoch(guest):
    word = new_word()
    with ByHand(guest.vm) as hand:
        guest.vm.agent.start("sh", write_block(word, 8))
        epoch = hand.until(word, "writes")
        assert [(each.name, each.address) for each in epoch.writes] == [("disk-device", 8 * 512)]
        hand.send(CHECKED, epoch.id)
        wait_until_waiting(guest.vm, "verifier-behind")
        assert not guest.image_has(word)
        hand.send(PASS, epoch.id)
        wait_for(lambda: guest.image_has(word), "the write in the image")


def test_view_tells_of_zeroing(guest):
    with ByHand(guest.vm) as hand:
        guest.vm.agent.start("sh", "blkdiscard -o 65536 -l 131072 /dev/vda")
        while not (epoch := hand.next_epoch()).erasures:
            hand.send(PASS, epoch.id)
        assert epoch.erasures == [Erasure("disk-device", 65536, 131072)]


def test_view_has_changed_pages_with_the_edge_of_their_neighbours(guest):
    edge = SPARE_RAM + 4096
    guest.vm.agent.run(f"devmem {edge - 4} 32 {int.from_bytes(b'left', 'little')}")
    with ByHand(guest.vm) as hand:
        guest.vm.agent.start("sh", f"devmem {edge} 32 {int.from_bytes(b'RITE', 'little')}")
        epoch = hand.until("leftRITE", "memory")
        (region,) = [each for each in epoch.memory if b"leftRITE" in bytes(each.data)]
        assert (region.address, len(region.data)) == (edge - 256, 256 + 4096 + 256)


def test_view_cannot_be_written_and_outlasts_a_rollback(guest):
    with ByHand(guest.vm) as hand:
        id, fd = hand.next_view()
        epoch = Epoch(id, fd)
        before = bytes(epoch.raw)
        assert epoch.memory
        again = os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
        for attempt in (
            lambda: os.pwrite(fd, b"x", 0),
            lambda: os.pwrite(again, b"x", 0),
            lambda: mmap.mmap(fd, 4096),
            lambda: os.ftruncate(fd, 0),
            lambda: fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW),
        ):
            with pytest.raises(PermissionError):
                attempt()
        os.close(again)
        os.close(fd)

        hand.send(FOUND, id, False)
        guest.vm.wait_event("SPECULATION_FAILED")  # which drops the input before it
        for _ in range(3):
            word, later = say(hand, guest.services["net"])
            hand.send(PASS, later.id)
            assert guest.services["net"].outside.receive() == word
        assert hand.undone == [id]
        assert bytes(epoch.raw) == before


def test_large_epoch_is_whole(guest):
    vm, word = guest.vm, new_word()
    with ByHand(vm, **{"interval-ms": 60_000, "epoch-size": 1 << 30}) as hand:
        vm.agent.run(f"dd if=/dev/zero of=/dev/vda bs=1M count=40 oflag=direct 2>&-; echo {word}")
        vm.commit(vm.begin().id)
        epoch = hand.until(word, "memory")
        assert sum(len(region.data) for region in epoch.writes) == 40 << 20


def test_operator_cannot_release_an_epoch(guest):
    vm, service = guest.vm, guest.services["net"]
    older = vm.begin()
    with ByHand(vm) as hand:
        word, epoch = say(hand, service)
        assert "only its verifiers" in refusal(vm.commit, epoch.id)
        assert open_ids(vm) == [older.id]
        newer = vm.begin()
        older.commit()
        newer.commit()
        assert open_ids(vm) == []
        assert_held(vm, "net", service.outside)
        hand.send(PASS, epoch.id)
        assert service.outside.receive() == word


def test_operators_speculation_is_an_epoch_too(guest):
    vm, service = guest.vm, guest.services["net"]
    with ByHand(vm, **{"interval-ms": 60_000}) as hand:
        attempt = vm.begin()
        word, epoch = say(hand, service)
        assert epoch.id == attempt.id
        attempt.commit()
        assert_held(vm, "net", service.outside)
        hand.send(PASS, epoch.id)
        assert service.outside.receive() == word


def test_passed_epoch_waits_for_the_operator_but_an_allow_channel_does_not(guest):
    vm, service, free = guest.vm, guest.services["net"], guest.services["free"]
    with ByHand(vm) as hand:
        attempt = vm.begin()
        word, epoch = say(hand, service)
        hand.send(PASS, epoch.id)
        allowed, epoch = say(hand, free)
        assert_held(vm, "free", free.outside)
        hand.send(PASS, epoch.id)
        assert free.outside.receive() == allowed
        assert_held(vm, "net", service.outside)

        # The input is replayed into a new epoch, and a verdict on an undone one counts for nothing.
        undone = hand.next_epoch()
        attempt.fail()
        hand.send(PASS, undone.id)
        epoch = hand.until(word)
        assert_held(vm, "net", service.outside)
        hand.send(PASS, epoch.id)
        assert service.outside.receive() == word
    guest.set_free()
    assert_nothing_more(service)


def test_verdicts_count_although_a_rollback_has_overtaken_them(guest):
    vm, service = guest.vm, guest.services["net"]
    with ByHand(vm, **{"interval-ms": 60_000}) as hand:
        word, _ = say(hand, service)
        attempt = vm.begin()
        vm.begin()
        while hand.next_epoch().id < attempt.id:
            pass
        attempt.fail()
        hand.send(PASS, attempt.id)
        assert service.outside.receive() == word
        hand.send(FOUND, attempt.id, True)
        wait_for(lambda: run_state(vm) == "paused", "the pause")


def test_memory_is_right_after_many_epochs_inside_a_failed_speculation(guest):
    vm = guest.vm
    vm.agent.call("hold", 4)
    with ByHand(vm, **{"interval-ms": 60_000, "epoch-size": 1 << 30}) as hand:

        def change():
            vm.agent.call("dirty", 300)
            closer = vm.begin()
            closer.commit()
            while (epoch := hand.next_epoch()).id < closer.id - 1:
                pass
            hand.send(PASS, epoch.id)

        change()
        before = vm.agent.call("digest")
        attempt = vm.begin()
        for _ in range(8):
            change()
        assert vm.agent.call("digest") != before
        attempt.fail()
        assert vm.agent.call("digest") == before
    guest.set_free()
    assert vm.agent.call("digest") == before
    assert_kernel_is_healthy(vm)


@pytest.mark.parametrize("step", ["open", "sent", "checked"])
def test_next_controller_gets_all_that_has_not_passed(guest, step):
    vm, service, word = guest.vm, guest.services["net"], new_word()
    with ByHand(vm, **{"interval-ms": 60_000}) as hand:
        if step == "open":
            say_first = say(hand, guest.services["virtio"])  # the only worker is busy from here on
            service.deliver(word)
        else:
            word, epoch = say(hand, service)
        if step == "checked":
            hand.send(CHECKED, epoch.id)
    wait_until_waiting(vm, "verifier-absent")
    assert not vm.status().verification.controller
    assert_held(vm, "net", service.outside)
    assert_unanswered(vm, vm.agent.start("echo"))

    with ByHand(vm) as hand:
        hand.send(PASS, hand.until(word).id)
        assert service.outside.receive() == word
        if step == "open":
            assert guest.services["virtio"].outside.receive() == say_first[0]


@pytest.mark.parametrize(("input", "arrives"), [("replay", True), ("drop", False)])
def test_unverify_rolls_back_what_is_unchecked(guest, input, arrives):
    vm, service = guest.vm, guest.services["net"]
    with ByHand(vm) as hand:
        # The input may be in an earlier epoch than its echo, so none passes.
        word, _ = say(hand, service, CHECKED)
    vm.unverify(input=input)
    assert vm.status().verification is None
    if arrives:
        assert service.outside.receive() == word
    assert_nothing_more(service)
    assert "not verified" in refusal(vm.unverify)


@pytest.mark.parametrize(
    "message", [(PASS, 1 << 60), (PASS,), (PASS, 1, 1), (FOUND, 1), (99, 1), (1, 1)], ids=str
)
@pytest.mark.thorough_cases("(5, 1, 1)", "(6, 1)", "(1, 1)")
def test_nonsense_from_the_controller_releases_nothing(guest, message):
    service = guest.services["net"]
    with ByHand(guest.vm) as hand:
        say(hand, service)
        hand.send(*message)
        with pytest.raises(DisconnectedError):
            while True:
                os.close(hand.next_view()[1])
    wait_for(lambda: "verifier-absent" in guest.vm.status().waiting, "the VM to wait")
    assert_held(guest.vm, "net", service.outside)


def test_what_epochs_cannot_follow_is_refused(guest, tmp_path):
    vm = guest.vm
    with ByHand(vm):
        for command, arguments in {
            "device_add": {"driver": "virtserialport"},
            "device_del": {"id": "pipe-port"},
            "migrate": {"uri": f"file:{tmp_path / 'state'}"},
            "block_resize": {"node-name": "disk", "size": 64 << 20},
            "speculation-disable": {},
        }.items():
            assert "while the VM is verified" in refusal(vm.qmp, command, arguments), command
        assert "verifiers already" in refusal(ByHand, vm)


def test_bad_options_change_nothing(guest):
    def descriptors():
        return len(list(Path(f"/proc/{guest.vm.process.pid}/fd").iterdir()))

    before = descriptors()
    assert "Cannot exempt 'net'" in refusal(ByHand, guest.vm, exempt=["net"])
    for name, value in {"ahead": 65, "interval-ms": 0, "epoch-size": 1, "workers": 0}.items():
        assert name in refusal(ByHand, guest.vm, **{name: value})
    assert guest.vm.status().verification is None
    with ByHand(guest.vm) as hand:
        hand.send(PASS, hand.next_epoch().id)
    guest.set_free()
    wait_for(lambda: descriptors() <= before, "QEMU to close its descriptors")
