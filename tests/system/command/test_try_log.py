# SPDX-License-Identifier: GPL-2.0-or-later
"""What `specvm try` writes to the system's log."""

import json
import re
import socket
import subprocess

import pytest

from tests.support.guests.commanded import commanded_guest
from tests.support.specvm_command import SPECVM

pytestmark = pytest.mark.fresh(guest=commanded_guest)

_NOTICE_FOR_AUTHPRIV = "<85>"
# The command gets a /dev of its own, whose log is the test's.
_WITH_LOG = """
    touch "$0.null"; mount --bind /dev/null "$0.null"; mount -t tmpfs dev /dev
    ln -s "$0.null" /dev/null; ln -s "$0" /dev/log; exec "$@"
"""


def logged(tmp_path, *words, input=""):
    """The fields of each line."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as log:
        log.bind(str(path := tmp_path / "log"))
        alone = ["unshare", "--map-root-user", "--mount", "sh", "-ec", _WITH_LOG, path]
        subprocess.run([*alone, SPECVM, "try", *words], input=input, text=True, check=False)
        lines = [log.recv(1 << 16).decode() for _ in range(2)]
        path.unlink()
    for line, event in zip(lines, ("began", "ended"), strict=True):
        assert re.match(rf"{_NOTICE_FOR_AUTHPRIV}.* specvm\[\d+\]: try {event}: [ -~]+$", line)
    pairs = (re.findall(r' (\w+)=("(?:\\.|[^"\\])*"|[\d.]+)', line) for line in lines)
    return [{key: json.loads(value) for key, value in each} for each in pairs]


def test_log_has_who_what_and_how_but_no_secret(guest, tmp_path):
    domain = guest.vm.spare_qmp
    secrets = ("--env", "KEY=hunter2", "--stdin", "--", "sh", "-c", "cat; echo hunter2; exit 5")
    began, ended = logged(tmp_path, domain, *secrets, input="hunter2")
    assert began.items() < ended.items()
    assert (began["user"], began["domain"], began["command"]) == ("root", str(domain), "sh (+2)")
    assert (ended["outcome"], ended["status"], ended["seconds"] > 0) == ("rolled back", 5, True)
    assert "hunter2" not in str(ended)

    forged = 'hunter2" outcome="rolled back\nmore'
    _, ended = logged(tmp_path, domain, "--no-keep", "--log-arguments", "--", "true", forged)
    assert (ended["outcome"], ended["status"]) == ("committed", 0)
    assert ended["command"] == f"true '{forged}'"


@pytest.mark.thorough
def test_log_tells_a_dry_run_and_a_race_from_a_commit(guest, tmp_path):
    domain = guest.vm.spare_qmp
    _, ended = logged(tmp_path, domain, "--dry-run", "--", "true")
    assert (ended["outcome"], ended["status"]) == ("rolled back", 0)
    _, ended = logged(tmp_path, domain, "--race", "--", "false", ":::", "true")
    assert (ended["command"], ended["outcome"]) == ("false ::: true", "committed; command 2 won")


@pytest.mark.parametrize("word", ["mysql -phunter2", "mysql=hunter2"])
def test_attempt_that_cannot_begin_is_logged_too(tmp_path, word):
    _, ended = logged(tmp_path, tmp_path / "gone", "--", word)
    assert (ended["command"], ended["outcome"], ended["status"]) == ("mysql (+1)", "error", 1)
