# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm try --ssh`, with the system's client and Debian's dropbear."""

import socket
from contextlib import ExitStack

import pytest

import specvm
from lab.guests.dropbear import client_options
from lab.host import wait_for
from lab.machines.devices import GUEST_ADDRESS
from lab.machines.vm import held_items
from specvm.guest.lookout import Guard
from specvm.guest.ssh import Ssh
from specvm.guest.ssh_client import Connection
from tests.support.guests.commanded import WITNESS
from tests.support.guests.ruled import run_on
from tests.support.guests.served import STOP_AGENT, Served, served_guest, served_machine
from tests.support.observe import open_ids
from tests.support.specvm_command import SPECVM, assert_fails

pytestmark = pytest.mark.fresh(guest=served_guest)


@pytest.mark.parametrize("status", [0, 255])
def test_command_runs_once_without_an_agent(guest, status):
    guest.vm.agent.run(STOP_AGENT)
    script = f"{WITNESS}; touch /tmp/made; echo out; echo err >&2; exit {status}"
    done = guest.attempt(script, *guest.by("ssh"))
    assert (done.returncode, done.stdout) == (status, "out\n"), done.stderr
    assert done.stderr.startswith("err\n")
    assert done.stderr.endswith("; rolled back\n" if status else "; committed\n")
    assert (guest.has("/tmp/made"), guest.runs(), guest.leftovers()) == (not status, 1, "")


def test_only_its_own_flow_gets_out(guest):
    vm = guest.vm
    other = vm.connect(22)
    assert other.receive().startswith("SSH-")
    with guest.log_in() as ssh, vm.speculate(rules=[ssh.rule]):
        other.send("no client")
        wait_for(lambda: held_items(vm, "net"), "the server's answer")
        assert ssh.run(["cat"], input=bytes(1 << 20)).stdout == bytes(1 << 20)
        assert held_items(vm, "net")
        assert vm.status().policy.rules[open_ids(vm)[0]][0].port == ssh.rule.port
        vm.set_rules(*open_ids(vm), [specvm.allow("guest-port=22")])  # the control
        wait_for(lambda: not held_items(vm, "net"), "a wider rule to let it out")


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
def test_rollback_before_the_session_keeps_the_command_from_running(guest, monkeypatch, guarded):
    """The connection has been idle, so the rollback leaves it alone."""

    def fail_first(self, words, *arguments, **options):
        if WITNESS in words:
            guest.vm.fail(*open_ids(guest.vm))
        return run(self, words, *arguments, **options)

    run = Connection.run
    monkeypatch.setattr("specvm.guest.ssh_client._MASTER_OPTIONS", ("ControlMaster=yes",))
    with guest.log_in() as ssh:
        ssh.run(["true"])
        wait_for(
            lambda: guest.vm.agent.run("netstat -tn 2>&- | awk '/:22 /{print $3}'") == "0", "calm"
        )
        monkeypatch.setattr(Connection, "run", fail_first)
        monkeypatch.setattr(Ssh, "_prove", lambda *_: None)
        monkeypatch.setattr(Ssh, "_prepare", lambda self, guard, setting, words: words)
        if not guarded:
            monkeypatch.setattr(Guard, "watch", lambda self: None)
        with (
            pytest.raises(specvm.GuestError, match="rolled back"),
            guest.vm.speculate(rules=[ssh.rule]),
        ):
            ssh.run(["sh", "-c", WITNESS])
    assert guest.runs() == (not guarded)


@pytest.mark.thorough
def test_rollback_under_a_command_does_not_repeat_it(guest):
    vm = guest.vm
    with (
        guest.log_in() as ssh,
        pytest.raises(specvm.GuestError, match="rolled back while the command ran") as caught,
        vm.speculate(rules=[ssh.rule]) as attempt,
    ):
        ssh.run(["sh", "-c", f"{WITNESS}; echo a; sleep 600"], on_stdout=lambda _: attempt.fail())
    wait_for(lambda: "ESTABLISHED" not in vm.agent.run("netstat -tn"), "the reset")
    assert (guest.runs(), caught.value.stdout) == (1, b"a\n")


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
@pytest.mark.thorough_cases("control")
def test_address_of_another_machine_runs_nothing(guest, start_guest, monkeypatch, guarded):
    other = start_guest(served_guest)
    with other.log_in(guest.vm) as ssh, guest.vm.speculate(rules=[ssh.rule]):
        if guarded:
            with pytest.raises(specvm.GuestError, match="does not end in this VM"):
                ssh.run(["sh", "-c", WITNESS])
        else:
            monkeypatch.setattr(Ssh, "_prove", lambda *_: None)
            ssh.run(["sh", "-c", WITNESS])
    assert other.runs() == (not guarded)


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
@pytest.mark.thorough
def test_each_command_draws_new_numbers(guest, monkeypatch, guarded):
    """A rollback resets a login, so one is kept idle for each round from before the first."""
    if not guarded:
        monkeypatch.setattr("specvm.guest.ssh.reseed", lambda *_: None)
    monkeypatch.setattr("specvm.guest.ssh_client._MASTER_OPTIONS", ("ControlMaster=yes",))
    rounds, seen = 8, set()
    with ExitStack() as stack:
        for ssh in [stack.enter_context(guest.log_in()) for _ in range(rounds)]:
            with guest.vm.speculate(rules=[ssh.rule]) as attempt:
                seen.add(ssh.run(["head", "-c16", "/dev/urandom"]).stdout)
                attempt.fail()
    assert (len(seen) == rounds) == guarded


@pytest.mark.thorough
def test_login_that_cannot_reseed_runs_nothing_after_a_rollback(guest):
    as_ann = guest.by("ssh", "ann")
    assert guest.attempt("id -un", *as_ann, "--dry-run").stdout == "ann\n"
    assert_fails(guest.attempt("id -un", *as_ann), 1, "random numbers", "sudo", "was not started")


@pytest.mark.thorough
def test_login_that_fails_begins_nothing(guest):
    assert_fails(guest.attempt(WITNESS, *guest.by("ssh", "db")), 1, "Permission denied")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        assert_fails(guest.attempt(WITNESS, *guest.by("ssh"), "--ssh", address), 1, "refused")
    assert (guest.runs(), guest.vm.status().pause.count) == (0, 0)
    refusal = pytest.raises(specvm.GuestError, match="login's rule")
    with guest.log_in() as ssh, guest.vm.speculate(), refusal:
        ssh.run(["true"])


@pytest.mark.thorough
def test_with_a_standby(launch_cluster):
    pair = launch_cluster(served_machine(on_lan=True))
    guest, client = Served(pair.primary, None), pair.network.client
    pair.start_standby()
    guest.vm.replicate(pair.listen(), link_timeout=3600, plain_text=True)
    options = ["--ssh", f"root@{GUEST_ADDRESS}", *(f"--ssh-option={o}" for o in client_options())]
    for status in (1, 0):
        script = f"{WITNESS}; echo {status} >>/tmp/made; exit {status}"
        done = run_on(client, SPECVM, "try", guest.vm.spare_qmp, *options, "sh", "-c", script)
        assert done.stderr.endswith("rolled back\n" if status else "committed\n"), done.stderr
    assert (guest.vm.agent.run("cat /tmp/made"), guest.runs()) == ("0", 2)


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
@pytest.mark.thorough
def test_second_login_lets_no_older_connection_out(guest, guarded):
    vm, other = guest.vm, guest.vm.connect(22)
    assert other.receive().startswith("SSH-")
    with guest.log_in() as ssh, vm.speculate(rules=[ssh.rule]), ssh._call(None, None) as guard:
        other.send("no client")
        wait_for(lambda: held_items(vm, "net"), "the server's answer")
        way_in = ssh._way_in(guard)
        ssh._reconnect(guard, way_in if guarded else way_in[-1:])
        port = f":{ssh.rule.port} "
        waiting = f"netstat -tn 2>&- | grep -v '{port}' | grep -c FIN_WAIT1; true"
        assert vm.agent.run(waiting) == str(int(guarded))
