# SPDX-License-Identifier: GPL-2.0-or-later
"""Verifiers together with each of the other features."""

import pytest

import specvm
from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import wait_state
from lab.machines.machine import Machine
from specvm.errors import DisconnectedError
from specvm.verify import Secrets
from tests.support.guests.asking import Scripted, asking_guest
from tests.support.guests.hinted import EARLY, hinted_guest
from tests.support.guests.mounted import HELD_LIMIT, mounted_guest
from tests.support.guests.replicated import replicated_guest, wait_epochs
from tests.support.guests.ruled import OPEN, ruled_guest
from tests.support.guests.verified import (
    CHECKED,
    FOUND,
    ONLY_OUTPUT_CUTS,
    PASS,
    ByHand,
    Command,
    new_word,
    wait_passed,
    write_secrets,
)
from tests.support.observe import assert_held, refusal, wait_until_waiting
from tests.support.sentinels import assert_silent, assert_unanswered
from tests.support.specvm_command import SPECVM

pytestmark = pytest.mark.fresh(guest=replicated_guest)


def test_standby_gets_nothing_unchecked_and_then_waits_for_a_verifier(guest):
    guest.pair.protect()
    guest.write_note("before")
    with ByHand(guest.vm, **{"interval-ms": 60_000, "epoch-size": 1 << 30}) as hand:
        guest.write_note("clean")
        guest.frames.deliver("first")
        hand.send(PASS, hand.until("first").id)
        assert guest.frames.outside.receive() == "first"
        guest.write_note("unchecked")
        guest.frames.deliver("second")
        hand.until("second", verdict=CHECKED)  # the guest's ARP may have closed one with the note
        assert_held(guest.vm, "net", guest.frames.outside)
    wait_until_waiting(guest.vm, "verifier-absent")
    assert "waits for its verifiers" in refusal(guest.vm.qmp, "speculation-hand-over")
    guest.fail_over()
    wait_until_waiting(guest.vm, "verifier-absent")
    assert_unanswered(guest.vm, guest.vm.agent.start("echo"))
    guest.vm.unverify()
    guest.assert_note("clean")
    guest.assert_healthy()


def test_verified_vm_is_protected_and_handed_to_a_waiting_verifier(guest, tmp_path):
    word, incidents = new_word(), []
    verifiers = [Secrets({"the word": word.encode()})]
    settings = {"workers": 1, "evidence": tmp_path, "on_incident": incidents.append}
    old = guest.vm
    with old.verify(verifiers, **settings), guest.loaded():
        standby = guest.pair.protect(**{"x-verify": True})
        with old.speculate() as attempt:
            wait_passed(old)
            attempt.fail()
        wait_epochs(old, 3)
        wait_state(old, "protected")
        guest.count(3)
        with pytest.raises(specvm.ReplicationError, match="would wait on its standby"):
            old.switchover(standby)
    settings |= ONLY_OUTPUT_CUTS
    with old.verify(verifiers, **settings), standby.verify(verifiers, **settings):
        guest.write_note("moved")
        old.qmp("speculation-hand-over")
        guest.take_over().kill()
        guest.assert_note("moved")
        guest.count()
        assert guest.vm.status().verification.passed
    assert not incidents
    guest.assert_healthy()


def test_hints_bypass_no_epoch(start_guest):
    guest = start_guest(hinted_guest)
    early, word = guest.talking(EARLY), new_word()
    with guest.vm.speculate():
        assert early.ask("ahead") == "ahead"
    with ByHand(guest.vm) as hand:
        early.send(word)
        epoch = hand.until(word)
        assert_held(guest.vm, "lan", early)
        hand.send(PASS, epoch.id)
        assert early.receive() == word
    guest.vm.unverify()


@pytest.mark.thorough
def test_allowed_flow_waits_for_its_epoch_and_for_nothing_else(start_guest):
    guest = start_guest(ruled_guest)
    lines, word = guest.talking(OPEN), new_word()
    with ByHand(guest.vm) as hand, guest.vm.speculate(rules=[specvm.allow(f"guest-port={OPEN}")]):
        lines.send(word)
        epoch = hand.until(word)
        assert_silent(guest.vm, lines)
        hand.send(PASS, epoch.id)
        assert lines.receive() == word
    guest.vm.unverify()


@pytest.mark.fresh(guest=asking_guest)
def test_wrong_prediction_is_undone_and_a_secret_question_never_asked(guest, tmp_path):
    word, incidents = new_word(), []
    guest.serve(resolver := Scripted(a="right", b="wrong"), ahead=True)
    resolver.answer_all(lambda _: "right")
    verifiers = [Secrets({"the word": word.encode()})]
    settings = {"workers": 1, "evidence": tmp_path, **ONLY_OUTPUT_CUTS}
    with guest.vm.verify(verifiers, on_incident=incidents.append, **settings):
        assert guest.run("ask a; ask b; ask c") == ["right"] * 3
        wait_passed(guest.vm)
        guest.vm.agent.start("sh", f"specvm-guest ask test {word}")
        wait_for(lambda: incidents, "the finding")
        assert incidents[0].findings[0][1].place == "output on questions"
        guest.vm.qmp("stop")  # or it may try again once nobody verifies it
    assert resolver.asked == ["a", "b", "c"]


@pytest.mark.long
def test_agent_of_a_mount_runs_while_the_gate_is_full(start_guest, tmp_path):
    guest = start_guest(mounted_guest)
    guest.mount("ext4")
    shell, lines = guest.shell("ext4"), HELD_LIMIT // 2
    with guest.vm.verify([Secrets({"the word": new_word().encode()})], evidence=tmp_path):
        shell.send(f"seq {lines} | tee file")
        assert [shell.receive() for _ in range(lines)] == [str(n + 1) for n in range(lines)]
    guest.unmount_all()


@pytest.mark.thorough
def test_power_off_waits_for_its_epoch(launch):
    vm = launch(Machine())
    with ByHand(vm, **{"interval-ms": 60_000, "epoch-size": 1 << 30}) as hand:

        def power_off():
            vm.agent.start("sh", "echo o >/proc/sysrq-trigger")
            wait_for(lambda: "power-event" in vm.status().waiting, "the power-off")
            return hand.next_epoch()

        hand.send(FOUND, power_off().id, False)
        wait_for(lambda: vm.status().verification.findings, "the rollback")
        assert vm.agent.answers(PATIENCE)
        epoch = power_off()
        assert vm.process.poll() is None
        with pytest.raises(DisconnectedError):
            while True:
                hand.send(PASS, epoch.id)
                epoch = hand.next_epoch()
    assert vm.process.wait(PATIENCE) == 0


@pytest.mark.thorough
def test_libvirt_domain(libvirt, define, tmp_path):
    guest, word = define("web1"), new_word()
    libvirt.specvm("enable", "web1", "--journal-size", "32M")
    guest.start()
    words = ["-c", libvirt.uri, "web1"]
    verify = [SPECVM, "verify", *words, "--with", f"secrets:{write_secrets(tmp_path, word)}"]
    console = libvirt.path("/var/log/libvirt/qemu/web1-console.log")
    with Command([*verify, "--hold", "1m"], tmp_path) as command:
        guest.agent.start("sh", "echo harmless >/dev/ttyS0")
        wait_for(lambda: "harmless" in console.read_text(), "the first line")
        # A rollback may forget the request, so each step makes its own.
        for outcome in ("rolled back.", "and paused the VM"):
            guest.agent.start("sh", f"echo {word} >/dev/ttyS0")
            command.wait_said(outcome)
        guest.wait_state("paused")
    guest.virsh("resume")
    wait_for(lambda: "verifier-absent" in libvirt.specvm("status", "web1"), "the VM to wait")
    assert word[:4] not in console.read_text().partition("harmless")[2]

    libvirt.specvm("unverify", "web1")
    guest.agent.run(f"echo {word} >/dev/ttyS0")
    wait_for(lambda: word in console.read_text(), "the word on the console")
    with Command(verify, tmp_path) as command:
        guest.virsh("shutdown")
        guest.wait_state("shut off")
        assert command.status() == 0
        assert "QEMU has exited" in command.said()
