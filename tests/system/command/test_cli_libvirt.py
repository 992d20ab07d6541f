# SPDX-License-Identifier: GPL-2.0-or-later
"""try, top, metrics, doctor and completion on a real libvirtd."""

import json
import shlex
import subprocess

import pytest

from lab.host import PATIENCE
from lab.hosts.libvirt_guest import commanded_domain, define_guest
from tests.support.observe import open_ids
from tests.support.specvm_command import (
    SPECVM,
    assert_fails,
    command,
    complete,
    output,
    parse_metrics,
)

NAME = 'web 1, "it\'s"'


@pytest.fixture(scope="module")
def guest(kept_libvirt):
    with commanded_domain(kept_libvirt, NAME) as guest:
        yield guest


def attempt(guest, script):
    return command("-c", guest.host.uri, "try", NAME, "--", "sh", "-c", script)


def test_try_commits_or_rolls_back(guest):
    guest.agent.run("rm -f /tmp/made")
    failed = attempt(guest, "echo a >>/tmp/made; echo out; rm -r /bin; exit 4")
    assert (failed.returncode, failed.stdout) == (4, "out\n")
    kept = attempt(guest, "echo b >>/tmp/made; head -c 600000 /dev/zero")
    assert (kept.returncode, kept.stdout) == (0, "\0" * 600_000)
    assert guest.agent.run("cat /tmp/made") == "b"


@pytest.mark.thorough
def test_try_notices_a_rollback_and_a_power_off(guest):
    words = [SPECVM, "try", NAME, "-c", guest.host.uri, "--", "sh", "-c", "echo; sleep 600"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, text=True, **pipes) as process, guest.connect() as vm:
        process.stdout.readline()
        vm.fail(*open_ids(vm))
        assert "rolled back while the command ran" in process.communicate(timeout=PATIENCE)[1]
    assert_fails(attempt(guest, "poweroff -f"), 1, "Nothing was kept")
    assert guest.state() == "running"
    assert attempt(guest, "true").returncode == 0


def test_speculative_domains_are_found_and_others_left_alone(guest):
    uri, plain = guest.host.uri, define_guest(guest.host, "web 2")
    try:
        plain.virsh("start", "--paused")
        watched = json.loads(output("top", "-c", uri, "-n1", "--json"))["domains"]
        assert (NAME in watched, plain.name in watched) == (True, False)
        assert parse_metrics(output("metrics", "-c", uri), NAME)["up"] == 1
        assert "monitor" not in plain.virsh("dominfo")
        offers = complete(f"specvm -c {shlex.quote(uri)} status web\\ ")
        assert [shlex.split(offer) for offer in offers] == [[NAME], [plain.name]]

        guest.host.specvm("enable", plain.name)
        text = guest.host.specvm("doctor")
        assert "ok       sandbox:" in text
        assert "web 2 is enabled, but still runs in the system's QEMU" in text
    finally:
        plain.remove()


def test_doctor_finds_an_emulator_that_qemus_user_cannot_reach(guest):
    guest.host.run("sh", "-c", "mkdir -pm 700 /run/mine; ln -sf $SPECVM_QEMU /run/mine/qemu")
    done = guest.host.attempt("env", "SPECVM_QEMU=/run/mine/qemu", "specvm", "doctor")
    assert done.returncode == 1
    assert (
        "error    sandbox:      libvirt cannot run /run/mine/qemu: /run/mine is closed"
        in done.stdout
    )


def test_metrics_say_when_libvirt_is_away(tmp_path):
    uri = f"qemu+unix:///system?socket={tmp_path}/none"
    assert "\nspecvm_libvirt_up 0.0" in output("metrics", "-c", uri)
    assert_fails(command("top", "-c", uri), 1, "cannot connect")
