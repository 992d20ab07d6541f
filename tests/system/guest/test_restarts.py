# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm try` across a restart of the guest's agent, and across a reboot."""

import json

import pytest

import specvm
from lab.guests.qemu_ga import START_QEMU_GA
from specvm.guest.agent import LostError
from specvm.guest.command import _RUN, Command
from specvm.guest.reboot import Reboot
from specvm.guest.shell import LEAVE_AGENT
from tests.support.guests.commanded import WITNESS
from tests.support.guests.served import RESTART_AGENT, SET_UP_SYSTEM, STOP_AGENT, served_guest
from tests.support.observe import event_names, open_ids
from tests.support.specvm_command import assert_fails, command

pytestmark = pytest.mark.fresh(guest=served_guest)

BOOT = "cat /proc/sys/kernel/random/boot_id"


@pytest.mark.parametrize(("ending", "code"), [("exit 0", 0), ("kill -9 $$", -9)])
@pytest.mark.thorough_cases("kill -9 $$--9")
def test_command_outlasts_a_restart_of_the_agent(guest, ending, code):
    script = f"{WITNESS}; echo before; {RESTART_AGENT}\nwc -c; echo after >&2; >/tmp/made; {ending}"
    result = json.loads(guest.attempt(script, "--json", "--stdin", input="x" * 200_000).stdout)
    assert (result["stdout"], result["stderr"]) == ("before\n200000\n", "after\n")
    assert (result["returncode"], guest.has("/tmp/made"), guest.runs()) == (code, not code, 1)
    assert guest.leftovers() == ""


@pytest.mark.parametrize(("leaves", "code"), [(True, 5), (False, -9)], ids=["guarded", "control"])
def test_command_outlasts_the_end_of_the_agents_control_group(guest, monkeypatch, leaves, code):
    def restart_as_systemd_does(_):
        guest.vm.agent.run(f"echo 1 >{group}/cgroup.kill; {RESTART_AGENT}\ntouch /tmp/go")

    group = "/sys/fs/cgroup/agent"
    guest.vm.agent.run(f"mkdir {group}; pidof qemu-ga >{group}/cgroup.procs")
    if not leaves:
        script = _RUN.replace(LEAVE_AGENT, "")
        monkeypatch.setattr("specvm.guest.command._RUN", script)
    monkeypatch.setattr("specvm.guest.session.DOUBT", 0.5)
    words = ["sh", "-c", "echo; until [ -e /tmp/go ]; do sleep 0.05; done; exit 5"]
    assert guest.vm.run(words, on_stdout=restart_as_systemd_does).returncode == code


@pytest.mark.parametrize("arrives", [True, False], ids=["reply lost", "request lost"])
@pytest.mark.thorough_cases("request lost")
def test_start_that_got_no_reply_is_not_repeated(guest, monkeypatch, arrives):
    def lose(self, words, *arguments, **options):
        if arrives or WITNESS not in words:
            pid = spawn(self, words, *arguments, **options)
        if WITNESS in words:
            raise LostError
        return pid

    spawn = Command._spawn
    monkeypatch.setattr(Command, "_spawn", lose)
    if arrives:
        assert guest.vm.run(["sh", "-c", WITNESS]).returncode == 0
    else:
        with pytest.raises(specvm.GuestError, match="lost track"):
            guest.vm.run(["sh", "-c", WITNESS])
    assert guest.runs() == arrives


@pytest.mark.parametrize(
    ("way", "status"), [("agent", 0), ("agent", 4), ("ssh", 0), ("ssh", 4)], ids=str
)
@pytest.mark.thorough_cases("agent-0", "ssh-0", "ssh-4")
def test_check_after_a_reboot_decides(guest, way, status):
    old = guest.boot_id()
    options = ["--json", "--reboot", "--check", f"{WITNESS}; {BOOT}; exit {status}"]
    done = guest.attempt(f"{WITNESS}; {BOOT}", *guest.by(way), *options)
    assert (done.returncode, done.stderr) == (status, "")
    result = json.loads(done.stdout)
    new = result["check"]["stdout"].strip()
    assert (result["stdout"].strip(), result["rebooted"], new != old) == (old, True, True)
    assert (guest.boot_id(), guest.runs()) == (old if status else new, 2)
    assert ("RESET" in event_names(guest.vm), guest.leftovers()) == (not status, "")


@pytest.mark.thorough
def test_failed_command_gets_neither_reboot_nor_check(guest):
    done = guest.attempt("exit 3", "--reboot", "--check", WITNESS)
    assert (done.returncode, "reboot" in done.stderr, guest.runs()) == (3, False, 0)


@pytest.mark.parametrize(
    ("way", "script", "words"),
    [
        ("agent", "echo no init >&2; exit 1", "did not reboot: no init"),
        ("agent", "true", "did not come back in 1 s"),
        ("agent", "poweroff -f", "powered off or panicked during the reboot"),
        ("ssh", "echo no init >&2; exit 1", "did not reboot: no init"),
        ("ssh", "true", "did not come back in 1 s"),
    ],
    ids=["refused", "ignored", "off", "ssh-refused", "ssh-ignored"],
)
@pytest.mark.thorough
def test_guest_that_does_not_come_back_is_rolled_back(guest, way, script, words):
    options = [*guest.by(way), "--json", "--reboot", "--patience", "1s", "--check", WITNESS]
    done = guest.attempt(f"printf '#!/bin/sh\\n{script}' >/sbin/reboot; >/tmp/made", *options)
    assert_fails(done, 1, words, "Nothing was kept")
    assert (guest.has("/tmp/made"), guest.runs()) == (False, 0)


@pytest.mark.parametrize("way", ["agent", "ssh"])
@pytest.mark.thorough_cases("ssh")
def test_reboot_that_was_not_asked_for_is_undone(guest, way):
    old = guest.boot_id()
    done = guest.attempt(f"{WITNESS}; reboot -f", *guest.by(way))
    assert_fails(done, 1, "while the command ran", "--reboot", "Nothing was kept")
    assert (guest.boot_id(), guest.runs()) == (old, 1)


@pytest.mark.parametrize(("guarded", "runs"), [(True, 0), (False, 1)], ids=["guarded", "control"])
def test_rollback_just_before_the_reboot_prevents_it(guest, monkeypatch, guarded, runs):
    def fail_first(self, words, *arguments, **options):
        if "/sbin/reboot" not in "".join(words):
            return spawn(self, words, *arguments, **options)
        guest.vm.fail(*open_ids(guest.vm))
        self._agent._watch = lambda: None  # the request gets through before anyone looks
        if not guarded:
            guest.vm.agent.run(f"mkdir {words[-1]}")
        pid = spawn(self, words, *arguments, **options)
        guest.vm.agent.run(f"while grep -qs . /proc/{pid}/cmdline; do sleep 0.05; done")
        return pid

    spawn = Reboot._spawn
    monkeypatch.setattr(Reboot, "_spawn", fail_first)
    guest.vm.agent.run(f"printf '#!/bin/sh\\n{WITNESS}' >/sbin/reboot")
    with pytest.raises(specvm.GuestError, match="rolled back"), guest.vm.speculate():
        guest.vm.reboot()
    assert guest.runs() == runs


@pytest.mark.thorough
def test_through_libvirt(domain):
    def attempt(script, *options):
        return command("-c", domain.host.uri, "try", domain.name, *options, "sh", "-c", script)

    script = f"echo a; {STOP_AGENT}; sleep 1; echo b; {START_QEMU_GA}\necho c"
    done = attempt(script)
    assert (done.stdout, done.stderr.endswith("; committed\n")) == ("a\nb\nc\n", True), done.stderr
    with domain.connect() as vm:
        assert vm.run(["sh", "-c", script]).stdout == b"a\nb\nc\n"
    old = domain.agent.run(BOOT)
    for status in (1, 0):
        done = attempt(SET_UP_SYSTEM, "--reboot", "--check", f"{BOOT}; exit {status}")
        assert done.stderr.endswith("; rolled back\n" if status else "; committed\n"), done.stderr
        assert done.stdout.strip() != old
        assert attempt(BOOT).stdout == (f"{old}\n" if status else done.stdout)
