# SPDX-License-Identifier: GPL-2.0-or-later
"""Rules for flows: what they let out, what stays held, and what a rollback does."""

import socket
import sys
from contextlib import suppress

import pytest

from lab.host import REPOSITORY, wait_for
from lab.network.mirror import ADDRESS_6, CDN_ADDRESSES, OTHER_ADDRESS
from specvm import allow, block, defer
from tests.support.guests.ruled import (
    BYSTANDER,
    CHECKSUM,
    HELD_LIMIT,
    OPEN,
    SHELL,
    as_guest_sees,
    ruled_guest,
    run_on,
)
from tests.support.observe import (
    assert_held,
    refusal,
)
from tests.support.sentinels import assert_silent, settle
from tests.support.specvm_command import SPECVM

pytestmark = pytest.mark.fresh(guest=ruled_guest)

ALLOW_OPEN, ALLOW_SHELL = allow(f"guest-port={OPEN}"), allow(f"guest-port={SHELL}")


def assert_is_reset(lines):
    with pytest.raises(ConnectionResetError):
        lines.receive()


def assert_answer_is_held(guest, lines):
    before = guest.vm.status().held_bytes
    lines.send("held" + 500 * " ")
    wait_for(lambda: guest.vm.status().held_bytes >= before + 500 or not lines.is_silent(0), "it")
    assert_silent(guest.vm, lines)


def wait_unmatched(guest, what):
    wait_for(lambda: what in guest.policy.unmatched, f"the guest to try {what}")
    settle(guest.vm)


def frames_from_guest(sniffer):
    sniffer.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            if (frame := sniffer.recv(1 << 16))[6:9] == bytes.fromhex("525400"):
                yield frame


@pytest.mark.parametrize(
    ("host", "addresses"),
    [
        pytest.param("mirror.test", CDN_ADDRESSES, marks=pytest.mark.quick),
        ("six.test", (ADDRESS_6,)),
        (OTHER_ADDRESS, ()),
        (f"[{ADDRESS_6}]", ()),
    ],
)
def test_download_passes_while_all_other_output_is_held(guest, host, addresses):
    bystander = guest.talking(BYSTANDER)
    with guest.vm.speculate(rules=as_guest_sees(allow(f"{host}:80"))) as attempt:
        assert_answer_is_held(guest, bystander)
        guest.forget_neighbours()
        assert guest.download(host) == CHECKSUM
        assert_silent(guest.vm, bystander)
        assert sorted(guest.policy.rules[attempt.id][0].addresses) == sorted(addresses)
        assert guest.vm.status().input_bytes < 30_000
    assert bystander.receive().strip() == "held"
    assert guest.mirror.requests == ["/file"]


def test_without_a_rule_the_download_waits_until_one_is_set(guest):
    with guest.vm.speculate(rules=[ALLOW_OPEN]) as attempt:
        guest.start_download("mirror.test")
        wait_unmatched(guest, "mirror.test")
        assert (guest.mirror.lookups(), guest.mirror.requests) == ([], [])
        attempt.set_rules(as_guest_sees(allow("mirror.test:80")))
        wait_for(lambda: guest.mirror.requests == ["/file"], "the request")
        attempt.fail()


def test_other_names_addresses_ports_and_protocols_never_show(guest):
    cdn, new = CDN_ADDRESSES[0], "10.0.2.66"
    with guest.client.sniff() as sniffer:
        with guest.vm.speculate(rules=as_guest_sees(allow("http://mirror.test"))) as attempt:
            assert guest.download("MIRROR.test") == CHECKSUM
            assert any(b"GET /file" in frame for frame in list(frames_from_guest(sniffer)))
            for host in ("secret.mirror.test", OTHER_ADDRESS, f"{cdn}:81"):
                guest.start_download(host)
            guest.in_background(f"nslookup -type=txt mirror.test & tftp -g -r secret {cdn} 80")
            guest.vm.agent.run(f"ip address add {new}/24 dev lan")
            guest.vm.agent.run(f"arping -U -c 1 -I lan {new} & ping -c 1 -W 1 -s 3000 {cdn}; wait")
            with guest.client.socket(type=socket.SOCK_DGRAM) as neighbour:
                neighbour.sendto(b"who has it?", (new, 9))
            guest.start_download(f"[{ADDRESS_6}]")
            for what in ("secret.mirror.test", f"{OTHER_ADDRESS}:80", f"{cdn}:81"):
                wait_unmatched(guest, what)
            attempt.fail()
        # Whatever the rollback had let out would come before this.
        assert guest.download(cdn) == CHECKSUM
        for frame in frames_from_guest(sniffer):
            assert socket.inet_aton(new) not in frame
            if frame[12:14] == b"\x86\xdd":
                assert frame[20] != socket.IPPROTO_TCP
            elif frame[12:14] == b"\x08\x00":
                assert (frame[23], frame[36:38]) == (socket.IPPROTO_TCP, (80).to_bytes(2))
                assert socket.inet_ntoa(frame[30:34]) in CDN_ADDRESSES
    assert set(guest.mirror.lookups()) == {"MIRROR.test"}


@pytest.mark.parametrize(("rules", "runs_again"), [([ALLOW_SHELL], False), ([ALLOW_OPEN], True)])
def test_rollback_resets_what_was_allowed_and_replays_the_rest(guest, rules, runs_again):
    # Once the others talk, the guest has had the idle one's last ACK, and repeats nothing on it.
    idle, shell, bystander = (guest.talking(port) for port in (OPEN, SHELL, BYSTANDER))
    with guest.vm.speculate(rules=rules) as attempt:
        shell.send("touch /tmp/made; echo done")
        wait_for(lambda: guest.has("/tmp/made"), "the command")
        assert_answer_is_held(guest, bystander)
        assert shell.is_silent(0) if runs_again else shell.receive() == "done"
        attempt.fail()
    if runs_again:
        assert shell.receive() == "done"
    else:
        assert_is_reset(shell)
        port = f":{SHELL} "  # clients of different ports may share theirs
        wait_for(lambda: port not in guest.vm.agent.run("netstat -tn"), "the guest's end to go")
    assert bystander.receive().strip() == "held"
    assert idle.ask("alive") == "alive"
    assert guest.has("/tmp/made") == runs_again


def test_connection_from_within_is_reset_by_a_rollback_and_outlasts_a_commit(guest):
    listener = guest.listen(9000)
    for ending in ("fail", "commit"):
        attempt = guest.vm.begin(rules=[allow(f"{guest.client.address}:9000")])
        shell = guest.call_out(listener)
        assert shell.ask("echo early") == "early"
        getattr(attempt, ending)()
        if ending == "fail":
            assert_is_reset(shell)
    with guest.vm.speculate():
        shell.send("echo late")
        assert_held(guest.vm, "lan", shell)
    assert shell.receive() == "late"


def test_many_connections_are_all_reset(guest):
    resets = guest.policy.reset_connections
    with guest.vm.speculate(rules=[ALLOW_OPEN]) as attempt:
        many = [guest.talking(OPEN) for _ in range(200)]
        attempt.fail()
    for lines in many:
        assert_is_reset(lines)
    assert guest.policy.reset_connections >= resets + len(many)


def test_download_may_be_larger_than_the_input_that_is_kept(guest):
    (guest.mirror.folder / "large").write_bytes(bytes(2 * HELD_LIMIT))
    with guest.vm.speculate(rules=[allow(f"{OTHER_ADDRESS}:80")]) as attempt:
        size = guest.vm.agent.run(f"wget -q -O - http://{OTHER_ADDRESS}/large | wc -c")
        attempt.fail()
    assert int(size) == 2 * HELD_LIMIT


def test_inner_rule_lets_out_no_flow_that_the_outer_speculation_holds(guest):
    lines = guest.talking(OPEN)
    outer = guest.vm.begin()
    with guest.vm.speculate(rules=[ALLOW_OPEN]):
        assert_answer_is_held(guest, lines)
        outer.commit()
        assert lines.receive().strip() == "held"
        assert lines.ask("free") == "free"


def test_first_rule_counts_and_an_allowed_nic_resets_its_connections(guest):
    held, free = guest.talking(BYSTANDER), guest.talking(OPEN)
    with guest.vm.speculate(rules=[defer(f"guest-port={BYSTANDER}"), allow("lan")]) as attempt:
        assert_answer_is_held(guest, held)
        assert free.ask("free") == "free"
        attempt.fail()
    assert_is_reset(free)
    assert held.receive().strip() == "held"


def test_blocked_connection_piles_up_no_repeats_and_others_go_on(guest):
    blocked, free = guest.talking(SHELL), guest.talking(OPEN)
    sent_again = "awk '/^Tcp: [0-9]/ { print $13 }' /proc/net/snmp"
    # One segment. The guest's announcements after earlier rollbacks can add up to another.
    answer, repeats = 1400 * "x", 3

    def copies():
        lan = next(each for each in guest.vm.status().channels if each.name == "lan")
        return lan.held_bytes // len(answer)

    with guest.vm.speculate(rules=[ALLOW_SHELL]) as attempt:
        wait = "until [ -e /tmp/made ]; do usleep 20000; done"
        assert blocked.ask(f"echo {answer} >/tmp/x; echo on; {wait}; cat /tmp/x") == "on"
        attempt.set_rules([ALLOW_OPEN, block(f"guest-port={SHELL}")])
        guest.vm.agent.run("touch /tmp/made")
        wait_for(copies, "the answer")
        goal = int(guest.vm.agent.run(sent_again)) + repeats
        wait_for(lambda: int(guest.vm.agent.run(sent_again)) >= goal, "retransmissions")
        kept = copies()
        assert kept < repeats
        assert blocked.is_silent(0)
        assert free.ask("free") == "free"
        attempt.set_rules([ALLOW_OPEN])
        wait_for(lambda: copies() > kept, "a deferred retransmission")
    assert blocked.receive() == answer


def test_allowed_flow_does_not_wait_for_xsync_until_its_speculation_ends(guest):
    lines = guest.talking(OPEN)
    with guest.storage.stalled_syncs():
        guest.vm.agent.start("sh", "echo data | dd of=/dev/vda conv=fsync")
        # The write alone can make the journal sync.
        wait_for(
            lambda: (disk := guest.vm.status().marks["disk"]).current > disk.committed, "the flush"
        )
        with guest.vm.speculate(rules=[ALLOW_OPEN]):
            assert lines.ask("early") == "early"
        assert_answer_is_held(guest, lines)
    assert lines.receive().strip() == "held"


def test_try_downloads_and_names_what_it_has_held(guest):
    # The resolver's time begins only once it has sent its query.
    other = "RES_OPTIONS='timeout:1 attempts:1' wget http://other.test/"
    script = f"wget -q -O /tmp/file http://mirror.test/file && {other}"
    words = [SPECVM, "try", guest.vm.spare_qmp, "--allow", " Mirror.Test : 80 ", "sh", "-c", script]
    done = run_on(guest.client, *words)
    assert "no rule let the guest reach other.test" in done.stderr
    assert done.stderr.endswith("rolled back\n")
    assert (guest.mirror.requests, guest.has("/tmp/file")) == (["/file"], False)


@pytest.mark.parametrize(("checksum", "kept"), [(CHECKSUM, True), ("0" * 64, False)])
def test_example_keeps_only_the_right_file(guest, checksum, kept):
    example = [sys.executable, REPOSITORY / "examples/download.py", guest.vm.spare_qmp]
    done = run_on(guest.client, *example, "http://mirror.test/file", "/tmp/file", checksum)
    assert (done.returncode == 0, guest.has("/tmp/file")) == (kept, kept), done.stderr
    assert guest.mirror.requests == ["/file"]


def test_migration_waits_for_the_resets_of_a_paused_guest(guest):
    lines = guest.talking(OPEN)
    with guest.vm.speculate(rules=[ALLOW_OPEN]) as attempt:
        assert lines.ask("early") == "early"
        guest.vm.qmp("stop")
        attempt.fail()
    uri = {"uri": f"file:{guest.vm.folder / 'state'}"}
    assert "connections to reset" in refusal(guest.vm.qmp, "migrate", uri)
    guest.vm.qmp("cont")
    assert_is_reset(lines)


@pytest.mark.thorough
def test_with_a_standby_only_new_connections_run_ahead():
    with ruled_guest() as guest:
        old = guest.talking(OPEN)
        guest.pair.protect(on_loss="wait")
        guest.vm.begin(rules=[*as_guest_sees(allow("mirror.test:80")), ALLOW_OPEN])
        assert guest.download("mirror.test") == CHECKSUM
        new = guest.talking(OPEN)
        assert_answer_is_held(guest, old)
        with guest.vm.speculate(rules=[ALLOW_OPEN]):
            assert_answer_is_held(guest, new)
        assert new.receive().strip() == "held"

        guest.pair.fail_over()
        assert old.receive().strip() == "held"
        new.send("anyone?")
        assert_is_reset(new)
