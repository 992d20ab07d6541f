# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm top` and `metrics`, and the completion of ids."""

import json
import os
import pty
import re
import subprocess
import termios
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from lab.host import PATIENCE, REPOSITORY, wait_for
from lab.hosts.cluster import frozen
from lab.machines.devices import Disk, create_image
from lab.machines.machine import Machine
from specvm.watch.metrics import HELP
from tests.support.guests.replicated import replicated_guest
from tests.support.guests.talker import talker_guest
from tests.support.observe import assert_held
from tests.support.specvm_command import (
    SPECVM,
    assert_fails,
    command,
    complete,
    output,
    parse_metrics,
)

pytestmark = pytest.mark.fresh(guest=talker_guest)

SOURCES = ("explicit", "disk", "replica")


@contextmanager
def holding(guest):
    service = guest.services["uart"]
    with guest.vm.speculate() as attempt:
        service.deliver("held")
        assert_held(guest.vm, "uart", service.outside)
        yield attempt
    assert service.outside.receive() == "held"


def test_top_says_what_is_held_and_shows_the_others_too(guest, tmp_path):
    socket, gone = guest.vm.spare_qmp, tmp_path / "gone"
    with holding(guest) as attempt:
        text = output("top", socket, gone, "-n1")
        lines = output("top", socket, gone, "--count=2", "--interval=0.1s", "--json").splitlines()
    # The guest may have sent a stray packet as well.
    held = sum(map(int, re.findall(rf"^{socket} +\w+ +\d+ +(\d+) B ", text, re.MULTILINE)))
    assert re.search(rf"^{socket} +1, [\d.]+ m?s +{held} B +- +off +- +-$", text, re.MULTILINE)
    assert re.search(rf"^{socket} +uart +\d +5 B +[\d.]+ m?s +explicit$", text, re.MULTILINE)
    assert f"{gone}: cannot connect" in text
    first, second = (json.loads(line)["domains"] for line in lines)
    assert first[str(socket)]["open"][0]["id"] == attempt.id
    assert first[str(socket)]["open"][0]["age-ms"] < second[str(socket)]["open"][0]["age-ms"]
    assert "cannot connect" in second[str(gone)]["error"]
    assert_fails(command("top", gone), 1, "cannot connect")


def test_top_is_live_shares_the_socket_and_restores_the_terminal(guest):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    modes = termios.tcgetattr(theirs)

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 4096)

    words = [SPECVM, "top", guest.vm.spare_qmp, "-d", "100ms"]
    environment = {"TERM": "xterm"}
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, env=environment) as process:
        try:
            read_until(b"EPOCH AGE")
            assert "open:" in output("status", guest.vm.spare_qmp)
            with holding(guest):
                read_until(b"explicit")
            os.write(ours, b"q")
            read_until(b"\x1b[?1049l")
            assert process.wait(PATIENCE) == 0
            assert termios.tcgetattr(theirs) == modes
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_metrics_are_served_anew_at_each_scrape(guest, tmp_path):
    socket, odd = guest.vm.spare_qmp, tmp_path / 'a "b", c\\'
    words = [SPECVM, "metrics", socket, odd, "--listen", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def scrape(domain=socket):
                with direct.open(url) as reply:
                    return parse_metrics(reply.read().decode(), domain)

            def held_for():
                return next(c.held_for for c in guest.vm.status().channels if c.name == "uart")

            before = scrape()
            with holding(guest):
                age = wait_for(held_for, "a ms")
                during = scrape()
            assert scrape(odd) == {"up": 0}
            assert_fails(command("metrics", socket, "--listen", url.split("/")[2]), 1, "in use")
        finally:
            server.terminate()
    assert (url.startswith("http://127.0.0.1:"), server.returncode) == (True, 0)
    assert (before["up"], before["held_bytes:uart"], before["open_speculations"]) == (1, 0, 0)
    assert (during["held_bytes:uart"], during["open_speculations"]) == (5, 1)
    assert during["source_wait_seconds:explicit"] >= during["held_age_seconds:uart"] >= age
    assert during["checkpoints_total"] == before["checkpoints_total"] + 1


def test_metrics_go_to_a_file_or_into_json(guest, tmp_path):
    socket = guest.vm.spare_qmp
    assert output("metrics", socket, "--output", tmp_path / "specvm.prom") == ""
    assert parse_metrics((tmp_path / "specvm.prom").read_text(), socket)["up"] == 1
    assert_fails(command("metrics", socket, "--output", tmp_path / "no/file"), 1, "No such file")
    up = {"name": "specvm_up", "labels": {"domain": str(socket)}, "value": 1}
    assert up in json.loads(output("metrics", socket, "--json"))["metrics"]


def test_ids_are_completed_and_every_verb_prints_json(guest):
    socket = guest.vm.spare_qmp
    id = json.loads(output("--json", "begin", socket))["id"]
    assert complete(f"specvm commit {socket} ") == [str(id)]
    assert json.loads(output("commit", socket, id, "--json")) == {}


@pytest.mark.fresh(guest=replicated_guest)
def test_age_of_the_last_epoch_is_shown(guest):
    guest.pair.start_standby()
    guest.vm.replicate(guest.pair.listen(), link_timeout=120, plain_text=True)
    guest.count()
    socket = guest.vm.spare_qmp
    assert re.search(r"epochs: +\d+, last [\d.]+ m?s ago", output("status", socket))
    assert re.search(r"\d% +protected +[\d.]+ m?s", output("top", socket, "-n1"))
    values = parse_metrics(output("metrics", socket), socket)
    assert (values["replication_state:protected"], values["replication_state:off"]) == (1, 0)
    assert values["epochs_total"] >= 1
    assert values["supervised"] == 0
    assert 0 <= values["epoch_age_seconds"] < PATIENCE
    assert values["journal_size_bytes"] == 32 << 20


@pytest.mark.fresh(guest=replicated_guest)
def test_disk_and_standby_are_not_blamed_for_the_length_of_a_speculation(guest):
    standby, socket = guest.pair.protect(), guest.vm.spare_qmp

    def waits():
        values = parse_metrics(output("metrics", socket), socket)
        return {source: values[f"source_wait_seconds:{source}"] for source in SOURCES}

    def waits_for():
        return next(each.waits_for for each in guest.vm.status().channels if each.name == "port")

    def holds_older_output():
        return any("replica" in each.waits_for for each in guest.vm.status().channels)

    with guest.vm.speculate() as attempt:
        wait_for(lambda: not holds_older_output(), "stray packets from before to leave")
        guest.vm.agent.run("dd if=/dev/zero of=/dev/vda bs=4k seek=2000 count=1 conv=fsync")
        guest.port.deliver("held")
        assert_held(guest.vm, "port", guest.port.outside)
        during = waits()
        assert (during["disk"], during["replica"], waits_for()) == (0, 0, ("explicit",))
        assert during["explicit"] > 0
        with frozen(standby):
            committed = time.monotonic()
            attempt.commit()
            wait_for(lambda: waits_for() == ("replica",), "the disk's part")
            after = waits()
            assert 0 < after["replica"] <= time.monotonic() - committed + 0.001
            assert (after["explicit"], after["disk"]) == (0, 0)
    assert guest.port.outside.receive() == "held"


@pytest.mark.thorough
def test_writing_through_is_shown_with_its_reason(launch, tmp_path):
    vm = launch(Machine(devices=[Disk("disk", create_image(tmp_path / "disk.raw", 16))]))
    socket, journal = vm.spare_qmp, Path(vm.status().journal.path)

    def assert_shown(reason, words):
        def has_reason():
            vm.agent.run("dd if=/dev/zero of=/dev/vda count=1 conv=fsync")
            return vm.status().journal.write_through == reason

        wait_for(has_reason, f"the reason {reason}")
        assert re.findall(r"writes: .*(gone)", output("status", socket)) == words
        values = parse_metrics(output("metrics", socket), socket)
        assert values["write_through:journal-missing"] == len(words)

    assert_shown(None, [])
    vm.qmp("stop")
    assert re.search(r"writes: +go through .* paused", output("status", socket))
    vm.qmp("cont")
    (tmp_path / "other").write_text("not a journal")
    (tmp_path / "other").rename(journal)
    with vm.speculate():
        vm.agent.run("dd if=/dev/zero of=/dev/vda count=1 conv=fsync")
    assert_shown("journal-missing", ["gone"])
    journal.unlink()
    assert_shown(None, [])


def test_manual_lists_the_metrics():
    page = (REPOSITORY / "docs/monitoring.md").read_text()
    assert set(re.findall(r"`specvm_(\w+)", page)) == set(HELP)


@pytest.mark.parametrize(
    "arguments",
    [["top", "-d", "0"], ["top", "-n", "0"], ["metrics", "--listen", "http"]],
    ids=" ".join,
)
def test_wrong_usage(arguments):
    assert_fails(command(*arguments), 2, "--help")
