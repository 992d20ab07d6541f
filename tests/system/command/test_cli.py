# SPDX-License-Identifier: GPL-2.0-or-later
"""The specvm command."""

import json
import socket
import sys

import pytest

from specvm import cli
from specvm.units import parse_duration, parse_size
from tests.support.guests.talker import talker_guest
from tests.support.observe import assert_held
from tests.support.specvm_command import assert_fails, command, complete, output

pytestmark = [pytest.mark.quick, pytest.mark.fresh(guest=talker_guest)]


def test_begin_status_commit(guest):
    vm, service = guest.vm, guest.services["uart"]
    assert "open:       none" in output("status", vm.spare_qmp)
    id = int(output("begin", vm.spare_qmp, "--deadline", "1h30m"))
    service.deliver("held")
    assert_held(vm, "uart", service.outside)

    text = output("status", vm.spare_qmp)
    assert f"open:       {id}, began" in text
    assert "fails in 1.5 h" in text
    assert "held:       uart, 5 B for" in text
    assert "waits for explicit" in text
    assert json.loads(output("status", vm.spare_qmp, "--json"))["open"][0]["id"] == id

    assert output("commit", vm.spare_qmp, id) == ""
    assert service.outside.receive() == "held"
    assert_fails(command("commit", vm.spare_qmp, id), 1, str(vm.spare_qmp), f"{id}")


@pytest.mark.parametrize(("options", "first"), [([], "sent"), (["--input", "drop"], "last")])
def test_fail(guest, options, first):
    vm, service = guest.vm, guest.services["net"]
    id = int(output("begin", vm.spare_qmp))
    service.deliver("sent")
    assert output("fail", vm.spare_qmp, id, *options) == ""
    assert service.outside.ask("last") == first
    assert first == "last" or service.outside.receive() == "last"


def test_missing_socket(tmp_path):
    assert_fails(command("status", tmp_path / "gone"), 1, str(tmp_path / "gone"), "No such file")


def test_silent_socket_is_given_up_long_before_a_command_would_be(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("specvm.cli.common._GREETING_TIMEOUT", 0.05)
    monkeypatch.setattr(sys, "argv", ["specvm", "status", str(tmp_path / "other")])
    with (
        socket.create_server(str(tmp_path / "other"), family=socket.AF_UNIX),
        pytest.raises(SystemExit, match="1"),
    ):
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert all(words in line for words in ("within 0.05 s", "not a QMP socket"))


def test_name_that_is_no_path():
    assert_fails(command("begin", "web1"), 1, "web1", "./web1")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["commit", "./qmp"], "ID"),
        (["commit", "./qmp", "first"], "first"),
        (["fail", "./qmp", "1", "--input", "keep"], "replay"),
        (["begin", "./qmp", "--deadline", "soon"], "30s"),
        (["begin", "./qmp", "--deadline", "8d"], "7 days"),
        (["rollback"], "rollback"),
    ],
)
def test_wrong_usage(arguments, word):
    assert_fails(command(*arguments), 2, word, "--help")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("250ms", 0.25),
        (".5s", 0.5),
        ("1.5 min", 90),
        ("1h 30m", 5400),
        ("2 Days", 172800),
        (" 10\N{NO-BREAK SPACE}min\r\n", 600),
    ],
)
def test_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "m", "-1s", "1h30", "5 parsecs", "1e3", "nan", "1,5s"])
def test_not_a_duration(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("12 bytes", 12),
        ("64k", 64 << 10),
        ("512 MB", 512 << 20),
        ("1.5GiB", 3 << 29),
        (" 2\N{NO-BREAK SPACE}Gi ", 2 << 30),
    ],
)
def test_size(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "1.5", "1,5G", "1e9", "1G 2M", "3 apples"])
def test_not_a_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("specvm -c qemu:///system comm", ["commit"]),
        ("specvm fail ./qmp 1 --input ", ["replay", "drop"]),
        ("specvm try --dr", ["--dry-run"]),
        ("specvm status ./", ["<default>"]),
        ("specvm -c test:///default status t", ["test"]),
        ("specvm commit ./gone ", []),
    ],
)
def test_completion(line, offers):
    assert complete(line) == offers


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_of_other_shells(shell):
    assert f"_SPECVM_COMPLETE={shell}_complete" in output("completion", shell)


def test_fault_of_our_own_is_one_line_too(monkeypatch, capsys):
    def broken(_):
        raise KeyError("two\nlines")

    monkeypatch.setattr("specvm.cli.speculation.open_vm", broken)
    monkeypatch.setattr(sys, "argv", ["specvm", "begin", "./qmp"])
    monkeypatch.delenv("SPECVM_DEBUG", raising=False)
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert "SPECVM_DEBUG=1" in line


def test_error_passes_no_escape_sequence_to_the_terminal():
    assert_fails(command("status", "./\x1b[2J"), 1, r"./\x1b[2J")
