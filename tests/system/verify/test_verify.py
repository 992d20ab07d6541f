# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm verify` with the verifiers that it ships, and with some that misbehave."""

import json
import os
import signal
import stat
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import specvm
from lab.guests.agent import listener
from lab.host import PATIENCE, REPOSITORY, run, wait_for
from lab.machines.vm import held_items
from specvm.verify import Epoch, Finding, Secrets, Yara
from tests.support.guests.verified import (
    ONLY_OUTPUT_CUTS,
    Command,
    new_word,
    verified_guest,
    verify_command,
    wait_passed,
    write_block,
    write_rule,
    write_secrets,
)
from tests.support.observe import (
    assert_held,
    assert_nothing_more,
    run_state,
    wait_until_waiting,
)
from tests.support.sentinels import SteppedClock, assert_silent
from tests.support.specvm_command import output
from tests.support.tripwire import Tripwire, tripped

pytestmark = pytest.mark.fresh(guest=verified_guest)


@pytest.fixture
def verifying(guest, tmp_path):
    """Yields the list of incidents. The guest's agent is exempt."""

    @contextmanager
    def verifying(*verifiers, **settings):
        incidents = []
        settings = (
            {"exempt": ["agent"], "evidence": tmp_path, "workers": 1} | ONLY_OUTPUT_CUTS | settings
        )
        with guest.vm.verify(verifiers, on_incident=incidents.append, **settings):
            yield incidents

    return verifying


def secrets(*words):
    return Secrets({f"secret {n}": word.encode() for n, word in enumerate(words)})


def put(vm, text, file="/tmp/pipe"):
    """The guest sends the text in one piece, by default on the channel "pipe"."""
    return vm.agent.start("sh", f"printf '{text}' >{file}")


def found(incidents, count):
    """What the incident with that number has found first."""
    wait_for(lambda: len(incidents) >= count, f"incident {count}")
    return incidents[count - 1].findings[0][1]


def test_secret_reaches_no_client(guest, verifying):
    # A UART's first bytes can end the epoch with the request. The libvirt test has one.
    words = {name: new_word() for name in ("net", "virtio", "free")}
    with verifying(secrets(*words.values()), hold=PATIENCE) as incidents:
        for count, (name, word) in enumerate(words.items(), 1):
            outside = guest.services[name].outside
            assert outside.ask("harmless") == "harmless"
            outside.send(word)
            assert found(incidents, count).place == f"output on {name}"
            assert_nothing_more(guest.services[name])
        assert not any(incident.paused for incident in incidents)
    for name, word in words.items():
        assert guest.services[name].outside.ask(word) == word


@pytest.mark.thorough
def test_finding_that_recurs_pauses_the_vm(guest, verifying):
    vm, client, word = guest.vm, guest.services["tcp"].outside, new_word()
    with verifying(secrets(word)) as incidents:
        assert client.ask("harmless") == "harmless"
        client.send(word)  # which TCP sends again
        assert "TCP from 10.0.2.15:7000" in found(incidents, 2).place
        assert [incident.paused for incident in incidents] == [False, True]
        wait_for(lambda: run_state(vm) == "paused", "the pause")
        vm.qmp("cont")
        found(incidents, 3)
        assert_silent(vm, client)
    assert run_state(vm) == "paused"
    vm.qmp("cont")
    assert client.receive() == word


def test_marker_in_memory_is_rolled_back_and_the_evidence_kept(guest, verifying, tmp_path):
    vm, word = guest.vm, new_word()
    with verifying(Yara(write_rule(tmp_path, word), scan=["memory"])) as incidents:
        vm.agent.run("echo harmless >/tmp/kept")
        wait_passed(vm)
        vm.agent.start("sh", f"echo {word} >/tmp/kept; echo done >/tmp/pipe")
        assert found(incidents, 1).rule == "rule marker"
        assert vm.agent.run("cat /tmp/kept") == "harmless"
    put(vm, "last\\n")
    assert vm.channel("pipe").receive() == "last"

    folder = incidents[0].evidence
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {folder.name: 0o700, "findings.json": 0o600, "epoch.view": 0o600}
    assert json.loads((folder / "findings.json").read_text())["findings"][0]["verifier"] == "yara"
    memory = Epoch.load(folder / "epoch.view").memory
    assert any(word.encode() in bytes(region.data) for region in memory)


@pytest.mark.parametrize("kind", ["yara", "secrets"])
def test_word_reaches_no_image_whole_or_in_halves(guest, verifying, tmp_path, kind):
    vm, whole, halved, harmless = guest.vm, new_word(), new_word(), new_word()
    verifier = secrets(whole, halved)
    if kind == "yara":
        rules = tmp_path / "rules.yar"
        rule = 'rule {} {{ strings: $word = "{}" condition: $word }}\n'
        rules.write_text(rule.format("whole", whole) + rule.format("halved", halved))
        verifier = Yara(rules, scan=["disks"])
    with verifying(verifier) as incidents:
        vm.agent.run(write_block(whole, 16))
        wait_passed(vm)
        assert found(incidents, 1).place == "a write to disk-device at 0x2000"
        vm.agent.run(f"{write_block(halved[20:], 21)}; {write_block(harmless, 24)}")
        wait_passed(vm)
        vm.agent.run(write_block(halved[:20].rjust(512), 20))
        wait_passed(vm)
        found(incidents, 2)
    guest.drain_journal()
    assert [guest.image_has(each) for each in (whole, halved, harmless)] == [False, False, True]
    vm.agent.run(write_block(halved[:20].rjust(512), 20))
    wait_for(lambda: guest.image_has(halved), "both halves in the image")


@contextmanager
def guest_sender(vm):
    """Yields a TCP client, and the file that the guest sends to it through."""
    vm.agent.run("rm -f /tmp/fifo; mkfifo /tmp/fifo" + listener(7001, "nc -l -p 7001 <>/tmp/fifo"))
    client = vm.connect(7001)
    vm.agent.run("echo ready >/tmp/fifo")
    assert client.receive() == "ready"
    yield client, "/tmp/fifo"
    client.close()
    vm.agent.run("killall nc; true")


def wait_pending(vm, count):
    wait_for(lambda: vm.status().verification.pending >= count, f"{count} epochs to be held")


def let_time_pass(vm, clock, seconds):
    """A new epoch wakes the controller, which then looks at its clock."""
    clock.step(seconds)
    vm.begin().commit()
    wait_for(lambda: clock.was_read, "the controller to wake")


def test_no_part_of_a_secret_that_spans_epochs_gets_out(guest, verifying):
    vm, word = guest.vm, new_word()
    with verifying(secrets(word), hold=PATIENCE) as incidents:
        for count, part in enumerate((word[:10], word[10:20]), 1):
            vm.agent.result(put(vm, part))
            wait_pending(vm, count)
        put(vm, word[20:])
        found(incidents, 1)
        # What only begins like it goes on.
        vm.agent.result(put(vm, word[:10]))
        assert_held(vm, "pipe", vm.channel("pipe"))
        put(vm, "!\\n")
        assert vm.channel("pipe").receive() == f"{word[:10]}!"


def test_hold_outlasts_a_slow_check_of_what_follows(guest, verifying, tmp_path, monkeypatch):
    vm, word, clock = guest.vm, new_word(), SteppedClock(monkeypatch, "specvm.verify.controller")
    tripwire = Tripwire("slow", "wait", tmp_path)
    with verifying(secrets(word), tripwire, hold=PATIENCE, timeout=10 * PATIENCE) as incidents:
        vm.agent.result(put(vm, word[:20]))
        assert_held(vm, "pipe", vm.channel("pipe"))
        guest.services["net"].outside.send("slow")
        wait_for(lambda: tripped(tmp_path), "the worker to stall")
        vm.agent.result(put(vm, word[20:]))
        pending = vm.status().verification.pending
        vm.begin().commit()
        wait_pending(vm, pending + 1)
        let_time_pass(vm, clock, PATIENCE)
        (tmp_path / "go").touch()
        found(incidents, 1)
    put(vm, "last\\n")
    assert vm.channel("pipe").receive() == "last"


def test_secret_in_tcp_segments_of_distant_epochs_is_never_completed(guest, verifying):
    vm, word = guest.vm, new_word()
    with guest_sender(vm) as (client, fifo):
        with verifying(secrets(word), hold=0.2) as incidents:
            put(vm, word[:10], fifo)
            wait_for(lambda: not client.is_silent(0), "the hold to end")
            wait_passed(vm)
            put(vm, word[10:], fifo)
            assert ":7001" in found(incidents, 1).place
        put(vm, "|\\n", fifo)
        assert client.receive() == f"{word[:10]}|"


@pytest.mark.long
def test_largest_list_of_secrets_is_kept_in(guest, tmp_path):
    vm, words = guest.vm, [(new_word() * 111)[:4096] for _ in range(1024)]
    listed = write_secrets(tmp_path, *words)
    with verify_command(vm, tmp_path, "--with", f"secrets:{listed}", "--exempt=agent") as command:
        put(vm, "harmless\\n")
        assert vm.channel("pipe").receive() == "harmless"
        put(vm, words[-1])
        command.wait_said("line 1024")
        command.interrupt()
        assert command.status() == 0
    put(vm, "last\\n")
    assert vm.channel("pipe").receive() == "last"


def test_half_of_a_secret_does_not_leave_when_its_hold_ends(guest, verifying):
    vm, word = guest.vm, new_word()
    with verifying(secrets(word), hold=0.2) as incidents:
        put(vm, word[:-1])
        assert found(incidents, 1) == Finding("half of secret 0", "output on pipe")
    put(vm, "last\\n")
    assert vm.channel("pipe").receive() == "last"


@pytest.mark.root
def test_verifier_without_room_for_what_it_knows_releases_nothing(guest, tmp_path, monkeypatch):
    vm, scratch = guest.vm, tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("SQLITE_TMPDIR", str(scratch))
    listed = write_secrets(tmp_path, new_word() * 100)
    with ExitStack() as stack:
        run("mount", "-t", "tmpfs", "-o", "size=256K", "scratch", scratch)
        stack.callback(run, "umount", "--lazy", scratch)
        command = stack.enter_context(verify_command(vm, tmp_path, "--with", f"secrets:{listed}"))
        writes = f"for n in $(seq 32 2 96); do {write_block('x', '$n', 8192)}; done"
        vm.agent.start("sh", f"{writes}; echo last >/tmp/pipe")
        assert command.status() == 1
        assert f"cannot keep what it knows of streams and disks in {scratch}" in command.said()
    wait_until_waiting(vm, "verifier-absent")
    assert_silent(vm, vm.channel("pipe"))


def test_what_is_known_of_a_stream_goes_back_with_the_vm(guest, verifying):
    vm, outside, word = guest.vm, guest.vm.channel("pipe"), new_word()
    start, end = word[:10], word[10:]
    with verifying(secrets(word), hold=0) as incidents:
        # Where a stream's start is unknown, the secret's end alone would be a finding.
        put(vm, f"{'known ' * 9}\\n")
        assert outside.receive().startswith("known")
        attempt = vm.begin()
        vm.agent.result(put(vm, start))
        assert_held(vm, "pipe", outside)
        wait_passed(vm)
        attempt.fail()
        put(vm, f"{end}\\n")
        assert outside.receive() == end
        assert not incidents

        put(vm, start)
        wait_for(lambda: not outside.is_silent(0), "the start")
        wait_passed(vm)
        attempt = vm.begin()
        vm.agent.result(put(vm, "something else"))
        wait_for(lambda: held_items(vm, "pipe"), "the output")
        wait_passed(vm)
        attempt.fail()
        # The events that follow a rollback must not part the next request from its output.
        vm.agent.run("true")
        wait_passed(vm)
        put(vm, end)
        found(incidents, 1)
    put(vm, "|\\n")
    assert outside.receive() == f"{start}|"


def test_workers_check_epochs_side_by_side_and_release_them_in_order(guest, verifying, tmp_path):
    service = guest.services["net"]
    with verifying(Tripwire("slow", "wait", tmp_path), workers=4):
        service.outside.send("slow 1")
        wait_for(lambda: tripped(tmp_path), "a worker")
        service.deliver("quick")
        wait_pending(guest.vm, 2)
        service.outside.send("slow 2")
        wait_for(lambda: len(tripped(tmp_path)) == 2, "another worker")
        assert_held(guest.vm, "net", service.outside)
        (tmp_path / "go").touch()
        assert [service.outside.receive() for _ in range(3)] == ["slow 1", "quick", "slow 2"]


@pytest.mark.parametrize(
    ("action", "complaint"),
    [
        ("crash", "died of signal 9"),
        ("raise", "raised RuntimeError at .*tripwire.py"),
        ("answer wrongly", "is no Finding"),
        ("hang", "has not answered within 600 s"),
    ],
)
def test_broken_verifier_releases_nothing(
    guest, verifying, tmp_path, monkeypatch, action, complaint
):
    service, clock = guest.services["net"], SteppedClock(monkeypatch, "specvm.verify.worker")
    tripwire = Tripwire("trip", action, tmp_path)
    with (
        pytest.raises(specvm.VerifierError, match=f"verifier tripwire .*{complaint}"),
        verifying(tripwire, timeout=600),
    ):
        assert service.outside.ask("harmless") == "harmless"
        service.outside.send("trip")
        if action == "hang":
            wait_for(lambda: tripped(tmp_path), "the worker to stall")
            let_time_pass(guest.vm, clock, 600)
        wait_for(lambda: "verifier-absent" in guest.vm.status().waiting, "the VM to wait")
    assert_held(guest.vm, "net", service.outside)
    guest.vm.unverify()
    assert service.outside.receive() == "trip"


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("step", ["killed", "terminated", "finishing", "worker killed"])
@pytest.mark.thorough_cases("terminated", "finishing")
def test_secret_outlasts_the_controller_unsent(guest, tmp_path, step):
    vm, service, word = guest.vm, guest.services["net"], new_word()
    stalling = f"tripwire:Tripwire:word={word},action=wait,folder={tmp_path}"
    with verify_command(vm, tmp_path, "--with", stalling, "--workers", 1) as command:
        service.outside.send(word)
        (worker,) = wait_for(lambda: tripped(tmp_path), "the worker to stall")
        if step == "finishing":
            command.interrupt()
            wait_until_waiting(vm, "verifier-behind")
        if step == "worker killed":
            os.kill(worker, signal.SIGKILL)
            assert command.status() == 1
            assert "Nothing unchecked has left" in command.said()
        command.process.send_signal(signal.SIGTERM if step == "terminated" else signal.SIGKILL)
        wait_until_waiting(vm, "verifier-absent")
        wait_for(lambda: is_gone(worker), "the worker to end")
    assert_held(vm, "net", service.outside)

    listed = write_secrets(tmp_path, word)
    with verify_command(vm, tmp_path, "--with", f"secrets:{listed}") as command:
        command.wait_said("rolled back")
        assert_nothing_more(service)
        command.interrupt()
        assert command.status() == 0
        assert f"found the secret in line 1 of {listed} in output on net" in command.said()
        assert word not in command.said()
    assert vm.status().verification is None


def test_interrupt_waits_for_the_last_verdict(guest, tmp_path):
    vm, service = guest.vm, guest.services["net"]
    stalling = f"tripwire:Tripwire:word=slow,action=wait,folder={tmp_path}"
    with verify_command(vm, tmp_path, "--with", stalling, "--workers", 1) as command:
        assert "verifiers:  tripwire;" in output("status", vm.spare_qmp)
        service.outside.send("slow")
        wait_for(lambda: tripped(tmp_path), "the worker to stall")
        rollbacks = vm.status().rollback.count
        command.interrupt()
        assert_held(vm, "net", service.outside)
        (tmp_path / "go").touch()
        assert command.status() == 0
    assert service.outside.receive() == "slow"
    now = vm.status()
    assert (now.verification, now.waiting, now.rollback.count) == (None, (), rollbacks)


def test_example(guest, tmp_path):
    client = guest.services["virtio"].outside
    example = REPOSITORY / "examples/verify/card_numbers.py"
    program = (
        "import functools, runpy, specvm\n"
        f"specvm.VM.verify = functools.partialmethod(specvm.VM.verify, **{ONLY_OUTPUT_CUTS})\n"
        f"runpy.run_path({str(example)!r}, run_name='__main__')"
    )
    with Command([sys.executable, "-c", program, guest.vm.spare_qmp], tmp_path) as command:
        assert client.ask("order 4111 1111 1111 1112") == "order 4111 1111 1111 1112"
        client.send("card 4111 1111 1111 1111")
        command.wait_said("a card number in output on virtio")
        assert client.ask("last") == "last"
        command.interrupt()
        assert command.status() == 0
    assert client.ask("card 4111 1111 1111 1111") == "card 4111 1111 1111 1111"
