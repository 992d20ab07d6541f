# SPDX-License-Identifier: GPL-2.0-or-later
"""A command's folder, environment and user, and what a timeout keeps."""

import json

import pytest

import specvm
from specvm.guest.lookout import Guard
from tests.support.guests.commanded import WITNESS
from tests.support.guests.served import served_guest
from tests.support.specvm_command import assert_fails, command

pytestmark = pytest.mark.fresh(guest=served_guest)

ODD = "a b'\"$HOME`id`\\\n*ü=!"


@pytest.mark.parametrize("way", ["agent", "ssh"])
@pytest.mark.thorough_cases("ssh")
def test_folder_variables_and_user_arrive_as_they_are(guest, way, monkeypatch):
    guest.vm.run(["mkdir", f"/tmp/{ODD}"])
    monkeypatch.setenv("OURS", "from here")
    options = ["--cwd", f"/tmp/{ODD}", "--env", f"ODD={ODD}", "--env", "OURS", "--user", "db"]
    script = 'printf "%s|" "$PWD" "$ODD" "$OURS" "$HOME" "$(id -u):$(id -g)" "$(cat)"; exit 3'
    done = guest.attempt(script, *guest.by(way), *options, "--json", "--stdin", input=ODD)
    result = json.loads(done.stdout)
    assert result["stdout"] == f"/tmp/{ODD}|{ODD}|from here|/home/db|70:70|{ODD}|"
    assert (done.returncode, result["returncode"], result["stderr"]) == (3, 3, "")


@pytest.mark.thorough
def test_unknown_folder_or_user_starts_nothing(guest):
    for wrong, words in ({"cwd": "/none"}, "no folder '/none'"), ({"user": "bo"}, "no user 'bo'"):
        with pytest.raises(specvm.GuestError, match=f"{words}, so the command was not started"):
            guest.vm.run(["sh", "-c", WITNESS], **wrong)
    assert guest.runs() == 0
    guest.vm.run(["sh", "-c", WITNESS], cwd="tmp", user="root")
    assert guest.runs() == 1


@pytest.mark.thorough
def test_signal_is_told_from_an_exit_status(guest):
    endings = ("kill -9 $$", "exit 137", "kill $$", "exit 255")
    codes = [guest.vm.run(["sh", "-c", each]).returncode for each in endings]
    assert codes == [-9, 137, -15, 255]


def test_timeout_keeps_the_output_so_far(guest, monkeypatch):
    def run_out_of_time(_):
        if not guest.has("/tmp/go"):
            guest.vm.agent.run("touch /tmp/go")
            guest.wait_file("/tmp/said")
            monkeypatch.setattr(guards[0], "_timeout", 0)

    guards, limit = [], Guard.limit
    monkeypatch.setattr(
        "specvm.guest.lookout.Guard.limit", lambda *given: (guards.append(given[0]), limit(*given))
    )
    monkeypatch.setattr("specvm.guest.session._GRACE", 60)
    script = "echo a; until [ -e /tmp/go ]; do sleep 0.02; done; echo b; echo c >&2; >/tmp/said"
    with pytest.raises(specvm.GuestTimeoutError) as caught:
        guest.vm.run(["sh", "-c", f"{script}; sleep 600"], timeout=600, on_stdout=run_out_of_time)
    assert (caught.value.stdout, caught.value.stderr, guest.leftovers()) == (b"a\nb\n", b"c\n", "")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("--env 1A=b -- true", "cannot name a variable"),
        ("--env NOT_SET_HERE -- true", "NAME=VALUE"),
        ("--user 1000 -- true", "no user's name"),
        ("--cwd= -- true", "empty name"),
        ("--check= -- true", "always pass"),
        ("--shell", "needs a terminal"),
        ("--ssh -oProxyCommand=x -- true", "[USER@]HOST[:PORT]"),
        ("--ssh host:70000 -- true", "[USER@]HOST[:PORT]"),
        ("--ssh-option A=b -- true", "needs --ssh"),
    ],
)
def test_wrong_usage(arguments, word):
    assert_fails(command("try", "./qmp", *arguments.split()), 2, word)
