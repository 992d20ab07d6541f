# SPDX-License-Identifier: GPL-2.0-or-later
"""Services that the host has opted in run ahead of speculations and standbys."""

import threading
from contextlib import suppress

import pytest

from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import frozen, wait_state
from lab.machines.vm import held_items
from tests.support.guests.hinted import ADDRESSES, BYSTANDER, EARLY, EARLY_WRITER, hinted_guest
from tests.support.observe import assert_kernel_is_healthy
from tests.support.sentinels import settle

pytestmark = pytest.mark.fresh(guest=hinted_guest)


def assert_reset(lines):
    """Without a word from the client."""
    with pytest.raises(ConnectionResetError):
        lines.receive()


def wait_forgotten(guest, port):
    """The guest has closed its end of the connection from this port."""
    table = "cat /proc/net/tcp6"
    wait_for(lambda: f":{port:04X} " not in guest.vm.agent.run(table), "the guest's socket to go")


def test_only_the_opted_in_service_answers_during_a_speculation(guest):
    early, other = guest.talking(EARLY), guest.talking(BYSTANDER)
    with guest.vm.speculate():
        assert early.ask("add") == "1"
        assert guest.connect(EARLY).ask("add") == "1"
        guest.assert_waits(other)
    assert other.receive() == "wait"
    assert early.ask("add") == "2"


def test_speculative_file_data_is_never_shown(guest):
    writer, reader = guest.talking(EARLY_WRITER), guest.talking(EARLY)
    value = reader.ask("get")
    with guest.vm.speculate() as attempt:
        assert reader.ask("get") == value
        guest.vm.agent.run("echo 1234567 | dd of=/mnt/counter conv=notrunc 2>&-")
        reader.send("get")
        writer.send("put")
        guest.assert_waits(reader)
        guest.assert_waits(writer)
        attempt.fail(input="drop")
    assert_reset(reader)
    assert guest.talking(EARLY).ask("get") in (value, str(int(value) + 1))


@pytest.mark.parametrize("family", ADDRESSES)
@pytest.mark.parametrize("input", ["replay", "drop"])
@pytest.mark.thorough_cases("replay-ipv6", "drop-ipv4")
def test_a_rollback_resets_just_the_connections_that_ran_ahead(guest, family, input):
    address = ADDRESSES[family]
    ahead, idle = guest.talking(EARLY, address), guest.talking(EARLY, address)
    other = guest.talking(BYSTANDER, address)
    port = ahead.socket.getsockname()[1]
    before = guest.hints.reset_connections

    with guest.vm.speculate() as attempt:
        assert [ahead.ask("add"), ahead.ask("add")] == ["1", "2"]
        new = guest.talking(EARLY, address)
        guest.assert_waits(other)
        attempt.fail(input=input)

    assert guest.hints.reset_connections >= before + 2
    assert_reset(ahead)
    assert_reset(new)
    assert idle.ask("add") == "1"
    assert other.receive() == "wait"
    wait_forgotten(guest, port)
    ahead.close()
    assert guest.connect(EARLY, address, source_port=port).ask("add") == "1"


@pytest.mark.parametrize("family", ADDRESSES)
def test_a_client_can_still_find_the_guest(guest, family):
    guest.talking(EARLY, ADDRESSES[family])
    with guest.vm.speculate():
        guest.client.ip(f"neighbour delete {ADDRESSES[family]} dev lan")
        assert guest.connect(EARLY, ADDRESSES[family]).ask("add") == "1"


def test_a_speculative_address_is_not_shown(guest):
    with guest.vm.speculate() as attempt:
        guest.vm.agent.run("ip address add 10.0.2.16/24 dev lan")
        with guest.client.socket() as connection:
            connection.setblocking(False)
            connection.connect_ex(("10.0.2.16", EARLY))
            wait_for(lambda: held_items(guest.vm, "lan"), "the guest's answer to ARP")
            settle(guest.vm)
            with pytest.raises(OSError, match="not connected"):
                connection.getpeername()
        assert "lladdr" not in guest.client.run("ip", "neighbour", "show", "10.0.2.16")
        attempt.fail(input="drop")


@pytest.mark.guest
def test_a_takeover_resets_just_the_connections_that_ran_ahead():
    with hinted_guest() as guest:
        guest.pair.protect(relay=True)
        writer, other = guest.talking(EARLY_WRITER), guest.talking(BYSTANDER)
        value = writer.ask("put")
        ahead = [guest.talking(EARLY, address) for address in ADDRESSES.values()]
        assert other.ask("add") == "1"

        guest.pair.link.cut()
        for each in ahead:
            assert [each.ask("add") for _ in range(3)] == ["1", "2", "3"]
        writer.send("put")
        guest.assert_waits(writer)
        guest.assert_waits(other)
        guest.pair.fail_over()

        for each in (*ahead, writer):
            assert_reset(each)
        assert other.receive() == "wait"
        assert other.ask("add") == "2"
        assert guest.talking(EARLY).ask("get") == value

        # The marks of this QEMU are lower than those that the guest remembers.
        assert guest.hints.state == "active"
        standby = guest.pair.protect(on_loss="wait")
        early, writer = guest.talking(EARLY), guest.talking(EARLY_WRITER)
        with frozen(standby):
            assert early.ask("add") == "1"
            writer.send("put")
            guest.assert_waits(writer)

        # With the link lost, the standby may be serving the same clients.
        standby.kill()
        wait_state(guest.vm, "lost")
        guest.assert_waits(early)
        guest.vm.unprotect()
        assert_kernel_is_healthy(guest.vm)


@pytest.mark.guest
def test_a_service_runs_ahead_of_a_speculation_and_the_standby_at_once():
    with hinted_guest() as guest:
        guest.pair.protect(x_verify=True)
        early, other = guest.talking(EARLY), guest.talking(BYSTANDER)
        guest.vm.begin()
        assert early.ask("add") == "1"
        guest.assert_waits(other)
        guest.pair.fail_over()
        assert_reset(early)
        assert other.receive() == "wait"


@pytest.mark.parametrize("rounds", [2, pytest.param(12, marks=pytest.mark.long)])
@pytest.mark.guest
@pytest.mark.thorough
def test_failover_under_load_loses_no_acknowledged_write(rounds):
    def work(lines, verb, answers):
        with suppress(ConnectionResetError, BrokenPipeError):
            while True:
                answers.append(int(lines.ask(verb)))

    with hinted_guest() as guest:
        for round in range(rounds):
            guest.pair.protect()
            verbs = {"put": EARLY_WRITER, "get": EARLY, "add": EARLY}
            answers = {verb: [] for verb in verbs}
            clients = [
                threading.Thread(target=work, args=(guest.talking(port), verb, answers[verb]))
                for verb, port in verbs.items()
            ]
            early = guest.hints.early_packets
            for each in clients:
                each.start()
            wait_for(
                lambda: min(map(len, answers.values())) > 3 + round,  # noqa: B023
                "answers to all clients",
            )
            assert guest.hints.early_packets > early

            guest.pair.fail_over()
            for each in clients:
                each.join(PATIENCE)
                assert not each.is_alive()
            assert int(guest.talking(EARLY).ask("get")) >= max(answers["put"] + answers["get"])
            assert answers["add"] == list(range(1, len(answers["add"]) + 1))
