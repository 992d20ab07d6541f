# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm try` and `VM.run`, against Debian's qemu-guest-agent."""

import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import closing, contextmanager

import pytest

import specvm
from lab.guests.qemu_ga import START_QEMU_GA
from lab.host import PATIENCE, wait_for
from lab.machines.vm import held_items
from lab.network.lines import Lines
from specvm.guest.agent import SocketAgent
from specvm.guest.command import Command
from tests.support.guests.commanded import (
    WITNESS,
    commanded_guest,
    commanded_machine,
    has_agent,
    restart_agent,
    take_command,
)
from tests.support.observe import assert_held, open_ids
from tests.support.sampling import sampled
from tests.support.specvm_command import SPECVM, assert_fails, command

pytestmark = pytest.mark.fresh(guest=commanded_guest)


def attempt(guest, script, *options, input=""):
    return command("try", guest.vm.spare_qmp, *options, "--", "sh", "-c", script, input=input)


@contextmanager
def under_way(guest, *options):
    """A command that has printed a line, and goes on once /tmp/go exists."""
    script = f"{WITNESS}; touch /tmp/made; echo begun; until [ -e /tmp/go ]; do sleep 0.1; done"
    words = [SPECVM, "try", guest.vm.spare_qmp, *options, "--", "sh", "-c", script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "begun\n"
            yield process
        finally:
            process.kill()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ending", "options", "answer", "status", "kept"),
    [
        ("exit 0", [], "", 0, True),
        ("exit 7", [], "", 7, False),
        ("kill -9 $$", [], "", 137, False),
        ("exit 0", ["--dry-run"], "", 0, False),
        ("exit 7", ["--ask"], "what?\n Yes \r\n", 0, True),
        ("exit 0", ["--ask"], "n\n", 1, False),
        ("exit 0", ["--ask"], "", 1, False),
    ],
)
def test_command_runs_once_and_is_kept_or_undone(guest, ending, options, answer, status, kept):
    script = f"{WITNESS}; touch /tmp/made; echo out; echo err >&2; {ending}"
    done = attempt(guest, script, *options, input=answer)
    assert (done.returncode, done.stdout) == (status, "out\n")
    assert done.stderr.startswith("err\n")
    assert done.stderr.endswith("; committed\n" if kept else "; rolled back\n")
    assert (guest.has("/tmp/made"), guest.runs()) == (kept, 1)
    assert "specvm" not in guest.vm.agent.run("ls /run")


def test_output_of_the_command_is_live_and_all_other_is_held(guest):
    with under_way(guest) as process:
        guest.service.deliver("held")
        assert_held(guest.vm, "net", guest.service.outside)
        guest.vm.agent.run("touch /tmp/go")
        assert process.wait(PATIENCE) == 0
    assert guest.service.outside.receive() == "held"


@pytest.mark.thorough
def test_commit_is_reported_once_the_standby_has_it(launch_cluster):
    pair = launch_cluster(commanded_machine())
    guest, standby = take_command(pair.primary), pair.start_standby()
    guest.vm.replicate(pair.listen(), link_timeout=3600, plain_text=True)
    with under_way(guest) as process:
        standby.process.send_signal(signal.SIGSTOP)
        guest.vm.agent.start("sh", "touch /tmp/go")
        wait_for(lambda: held_items(guest.vm, "qga") and not open_ids(guest.vm), "a held reply")
        assert process.poll() is None
        standby.process.send_signal(signal.SIGCONT)
        assert process.wait(PATIENCE) == 0
        assert process.stderr.read().endswith("; committed\n")
    pair.fail_over()
    assert pair.primary.run(["ls", "/tmp/made"]).returncode == 0


@pytest.mark.parametrize(
    ("kind", "waiting", "options", "is_told"),
    sampled(
        [
            ("pipe", b"abc\n", [], True),
            ("file", b"abc\n", [], True),
            ("pipe", b"", [], False),
            ("file", b"", [], False),
            ("pipe", b"y\n", ["--ask"], False),
        ],
        every=2,
    ),
)
def test_input_that_the_command_will_not_get_is_pointed_out_and_left(
    guest, tmp_path, kind, waiting, options, is_told
):
    path = tmp_path / "input"
    os.mkfifo(path) if kind == "pipe" else path.touch()
    words = [SPECVM, "try", guest.vm.spare_qmp, *options, "--", "sh", "-c", "cat; echo ran >&2"]
    with path.open("r+b", 0) as writer, path.open("rb", 0) as reader:
        writer.write(waiting)
        done = subprocess.run(words, stdin=reader, capture_output=True, check=True)
        assert (b"--stdin" in done.stderr.partition(b"ran\n")[0], done.stdout) == (is_told, b"")
        assert not is_told or reader.read(100) == waiting


def test_command_may_wreck_the_guest(guest):
    assert attempt(guest, "rm -rf /bin /lib /run; exit 1").returncode == 1
    assert guest.vm.run(["ls", "/bin/sh"]).stdout == b"/bin/sh\n"


@pytest.mark.parametrize(
    "number", sampled([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT], every=4)
)
def test_signal_rolls_back(guest, number):
    with under_way(guest) as process:
        process.send_signal(number)
        assert process.wait(PATIENCE) == 128 + number
        assert process.stderr.read().endswith("interrupted; rolled back\n")
    assert (open_ids(guest.vm), guest.has("/tmp/made"), guest.runs()) == ([], False, 1)


def test_interrupted_question_rolls_back(guest):
    guest.vm.agent.run("touch /tmp/go")
    with under_way(guest, "--ask") as process:
        assert process.stderr.read(7) == "specvm:"
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    assert (open_ids(guest.vm), guest.has("/tmp/made")) == ([], False)


def test_rollback_under_a_command_does_not_repeat_it(guest):
    with under_way(guest) as process:
        guest.vm.fail(*open_ids(guest.vm))
        assert process.wait(PATIENCE) == 1
        assert "rolled back while the command ran" in process.stderr.read()
    assert (guest.has("/tmp/made"), guest.runs()) == (False, 1)


def test_yes_after_the_end_of_the_speculation_is_an_error(guest):
    guest.vm.agent.run("touch /tmp/go")
    with under_way(guest, "--ask") as process:
        assert process.stderr.read(7) == "specvm:"
        guest.vm.fail(*open_ids(guest.vm))
        assert "too late to commit" in process.communicate("y\n", PATIENCE)[1]
        assert process.returncode == 1


def test_later_speculation_that_could_rewind_the_command_prevents_the_commit(guest):
    with under_way(guest) as process:
        guest.vm.qmp("speculation-begin")
        guest.vm.agent.start("sh", "touch /tmp/go")  # the rollback may take the reply
        assert process.wait(PATIENCE) == 1
        assert "Both were rolled back" in process.stderr.read()
    assert (open_ids(guest.vm), guest.has("/tmp/made"), guest.runs()) == ([], False, 1)


def test_commit_by_someone_else_is_not_called_a_rollback(guest):
    with under_way(guest, "--dry-run") as process:
        guest.vm.commit(*open_ids(guest.vm))
        guest.vm.agent.run("touch /tmp/go")
        assert process.wait(PATIENCE) == 1
        assert "committed by someone else" in process.stderr.read()


@pytest.mark.parametrize("script", ["poweroff -f", "reboot -f", "killall qemu-ga; sleep 600"])
def test_command_that_ends_the_agent_is_undone(guest, script):
    done = attempt(guest, script, "--patience", "1s")
    assert_fails(done, 1, "while the command ran", "Nothing was kept")
    assert guest.vm.run(["true"]).returncode == 0


@pytest.mark.thorough
def test_command_does_not_start_after_the_deadline(guest):
    assert_fails(attempt(guest, WITNESS, "--deadline", "1ms"), 1, "was not started")
    assert guest.runs() == 0


@pytest.mark.parametrize("told_by", ["run", "commit", "event"])
def test_command_after_a_bare_begin_starts_only_once_its_failure_is_known(guest, told_by):
    vm, words = guest.vm, ["sh", "-c", WITNESS]
    speculation = vm.begin(deadline=0.001)
    wait_for(lambda: not open_ids(vm), "the deadline")
    if told_by == "event":
        vm.wait_event("SPECULATION_FAILED")
    else:
        with pytest.raises(specvm.Error, match=f"peculation {speculation.id} "):
            vm.run(words) if told_by == "run" else speculation.commit()
    assert guest.runs() == 0
    vm.run(words)
    assert guest.runs() == 1


@pytest.mark.parametrize(("guarded", "runs"), [(True, 0), (False, 1)], ids=["guarded", "control"])
def test_rollback_just_before_the_start_keeps_the_command_from_running(
    guest, monkeypatch, guarded, runs
):
    spawn = Command._spawn

    def fail_first(self, words, *arguments, **options):
        if WITNESS in words:
            guest.vm.fail(*open_ids(guest.vm))
            self._agent._watch = lambda: None  # the request gets through before anyone looks
        pid = spawn(self, words, *arguments, **options)
        guest.vm.agent.run(f"while grep -qs . /proc/{pid}/cmdline; do sleep 0.05; done")
        return pid

    monkeypatch.setattr(Command, "_spawn", fail_first)
    if not guarded:
        monkeypatch.setattr(Command, "_prepare", lambda self: None)
    with pytest.raises(specvm.GuestError, match="rolled back"), guest.vm.speculate():
        guest.vm.run(["sh", "-c", WITNESS])
    assert guest.runs() == runs


@pytest.mark.guest
@pytest.mark.thorough
def test_gated_agent_is_refused_because_it_would_run_twice():
    with commanded_guest(allowed=False) as guest:
        assert_fails(attempt(guest, WITNESS), 1, "allow=qga")
        with pytest.raises(specvm.GuestError, match="allow=qga"), guest.vm.speculate():
            guest.vm.run(["sh", "-c", WITNESS])
        assert guest.runs() == 0

        arguments = {"path": "sh", "arg": ["-c", f"{WITNESS}; touch /tmp/made"]}
        with closing(Lines.unix(guest.vm.folder / "qga.sock")) as agent:
            assert json.loads(agent.ask('{"execute": "guest-ping"}')) == {"return": {}}
            with guest.vm.speculate() as control:
                agent.send(json.dumps({"execute": "guest-exec", "arguments": arguments}))
                guest.wait_file("/tmp/made")
                control.fail()
            guest.wait_file("/tmp/made")
        assert guest.runs() == 2


def test_library_runs_the_example_of_its_manual(guest):
    with specvm.connect(guest.vm.spare_qmp) as vm, vm.speculate() as attempt:
        done = vm.run(["sh", "-c", "touch /tmp/made; head -c 600000 /dev/zero; exit 3"])
        if done.returncode != 0:
            attempt.fail()
    assert done == specvm.Completed(3, bytes(600_000), b"", truncated=False)
    assert not guest.has("/tmp/made")


def test_kept_output_is_bounded_but_listeners_get_all(guest, monkeypatch):
    monkeypatch.setattr("specvm.guest.command.MOST_KEPT", 4)
    heard = []
    done = guest.vm.run(["echo", "abcdefgh"], on_stdout=heard.append)
    assert (done.stdout, done.truncated, b"".join(heard)) == (b"abcd", True, b"abcdefgh\n")


@pytest.mark.thorough
def test_output_that_fills_the_guests_folder_is_not_lost_quietly(guest):
    with guest.vm.speculate() as outer:
        guest.vm.agent.run("mount -t tmpfs -o size=1M none /run")
        with specvm.connect(guest.vm.spare_qmp) as vm:
            assert len(vm.run(["head", "-c", "900000", "/dev/zero"]).stdout) == 900_000
            with pytest.raises(specvm.GuestError, match="output filled the guest's /run"):
                vm.run(["sh", "-c", "head -c 2000000 /dev/zero; true"])
            guest.vm.agent.run("cat /dev/zero >/run/full; true")
            assert vm.run(["echo", "elsewhere"]).stdout == b"elsewhere\n"
        outer.fail()


def test_timeout_and_cancel_fail_the_block(guest):
    cancel = threading.Event()
    words = ["sh", "-c", "touch /tmp/made; echo; sleep 600"]
    with pytest.raises(specvm.GuestError, match=r"0\.5 s passed"), guest.vm.speculate():
        guest.vm.run(words, timeout=0.5)
    with pytest.raises(specvm.GuestError, match="cancelled"), guest.vm.speculate():
        guest.vm.run(words, cancel=cancel, on_stdout=lambda _: cancel.set())
    assert not guest.has("/tmp/made")


def test_guest_without_a_shell_gets_the_plain_way(guest):
    with guest.vm.speculate() as attempt:
        guest.vm.run(["rm", "/bin/sh"])
        assert guest.vm.run(["cat"], input=b"in") == specvm.Completed(0, b"in", b"", False)
        attempt.fail()


def test_agent_that_is_absent_or_restricted_is_named(guest):
    with guest.vm.speculate() as outer:
        guest.vm.agent.run("killall qemu-ga")
        wait_for(lambda: not has_agent(guest.vm), "the agent's end")
        assert_fails(attempt(guest, WITNESS), 1, "qemu-guest-agent does not run")
        guest.vm.agent.run(START_QEMU_GA.replace("--path", "-b guest-exec --path"))
        wait_for(lambda: has_agent(guest.vm), "the agent")
        assert_fails(attempt(guest, WITNESS), 1, "refused guest-exec", "disabled", "--ssh")
        assert open_ids(guest.vm) == [outer.id]
        outer.fail()


def test_nested_commit_says_that_it_releases_nothing(guest):
    with guest.vm.speculate() as outer:
        assert f"held until speculation {outer.id}" in attempt(guest, "true").stderr


def test_paused_guest_is_refused(guest):
    guest.vm.qmp("stop")
    done = attempt(guest, WITNESS)
    guest.vm.qmp("cont")
    assert_fails(done, 1, "paused")


def test_pause_under_a_command_is_not_blamed_on_the_agent(guest, monkeypatch):
    def pause(_):
        guest.vm.qmp("stop")
        monkeypatch.setattr("specvm.guest.agent.PATIENCE", 0.2)

    with pytest.raises(specvm.GuestError, match="state 'paused' while"), guest.vm.speculate():
        guest.vm.run(["sh", "-c", "echo; sleep 600"], on_stdout=pause)
    guest.vm.qmp("cont")


@pytest.mark.thorough
def test_agent_without_files_gives_live_output_and_owns_up_to_a_loss(guest):
    with guest.vm.speculate() as outer:
        restart_agent(guest.vm, "guest-file-open")
        with under_way(guest) as process:
            guest.vm.agent.run("touch /tmp/go")
            assert process.wait(PATIENCE) == 0
        assert "specvm" not in guest.vm.agent.run("ls /run")
        done = attempt(guest, "rm -r /bin; exit 3")
        assert (done.returncode, "could not be read" in done.stderr) == (3, True)
        outer.fail()


def test_socket_that_is_busy_or_another_vms_is_not_used(guest, monkeypatch):
    monkeypatch.setattr("specvm.guest.port._NOTICE_TIME", 0.3)
    path = guest.vm.folder / "qga.sock"
    with closing(Lines.unix(path)) as other:
        other.ask('{"execute": "guest-ping"}')
        with pytest.raises(specvm.GuestError, match="another program is connected"):
            guest.vm.run(["true"])
    wait_for(lambda: not guest.vm.qmp("qom-get", {"path": "qga", "property": "connected"}), "QEMU")

    moved = path.rename(path.with_suffix(".moved"))
    with socket.create_server(os.fspath(path), family=socket.AF_UNIX) as stranger:
        with pytest.raises(specvm.GuestError, match="another VM"):
            guest.vm.run(["true"])
        with stranger.accept()[0] as client:
            assert client.recv(1) == b""
    moved.replace(path)


@pytest.mark.parametrize(
    "reply",
    [
        b"junk\n",
        b"[]\n",
        b'{"return": 1}\n',
        b'{"error": 1}\n',
        b"[" * 100_000 + b"\n",
        b"x" * 5000,
    ],
    ids=["junk", "list", "type", "error", "deep", "endless"],
)
def test_invalid_reply_is_an_error(reply, monkeypatch):
    ours, theirs = socket.socketpair()
    if not reply.endswith(b"\n"):
        monkeypatch.setattr("specvm.guest.agent._LONGEST_REPLY", 1000)
    monkeypatch.setattr("secrets.randbits", lambda _: 5)
    with theirs, closing(SocketAgent("vm", lambda: None, ours)) as agent:
        theirs.sendall(b'{"return": 4}\nhalf a repl\xff{"return": 5}\n' + reply)
        with pytest.raises(specvm.GuestError, match="invalid reply"):
            agent.call("guest-info", {}, dict)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ([], "COMMAND"),
        (["--", "\udcff"], "UTF-8"),
        (["--ask", "--stdin", "--", "true"], "--ask"),
        (["--", "bash", "-i"], "no terminal"),
        (["--", "/bin/sh"], "--stdin"),
        (["--", "env", "A=b", "python3.11", "-"], "--stdin"),
        (["--", "sudo", "-i"], "no terminal"),
        (["--", "su", "-", "postgres"], "no terminal"),
    ],
)
def test_wrong_usage(arguments, word):
    assert_fails(command("try", "./qmp", *arguments), 2, word)


@pytest.mark.parametrize(
    "arguments",
    ["--stdin -- sh", "-- bash -ic ls", "-- bash --version", "-- sudo -i ls", "-- su me -lc ls"],
)
def test_shell_with_something_to_do_is_not_refused(arguments):
    assert_fails(command("try", "./qmp", *arguments.split()), 1, "cannot connect")


def test_reader_that_goes_away_is_told_of_the_rollback(guest):
    script = "touch /tmp/made; echo begun; until [ -e /tmp/go ]; do sleep 0.1; done; echo more"
    words = [SPECVM, "try", guest.vm.spare_qmp, "--", "sh", "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, text=True, **pipes) as process:
        assert process.stdout.readline() == "begun\n"
        process.stdout.close()
        guest.vm.agent.start("sh", "touch /tmp/go")  # the rollback may take the reply
        assert process.wait(PATIENCE) == 128 + signal.SIGPIPE
        assert process.stderr.read().endswith("its output was closed; rolled back\n")
    assert not guest.has("/tmp/made")


def test_closed_input_and_output_are_as_empty_ones(guest):
    script = 'exec "$0" try "$1" --stdin -- echo out <&- >&-'
    done = subprocess.run(["sh", "-c", script, SPECVM, guest.vm.spare_qmp], check=False)
    assert done.returncode == 0
