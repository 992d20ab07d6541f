# SPDX-License-Identifier: GPL-2.0-or-later
"""A standby goes on where its primary was last seen."""

import subprocess

import pytest

from lab.guests.agent import tcp_service
from lab.guests.database_guest import create_data_image, data_disk, database_machine, enter_debian
from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import replication, wait_state
from lab.network import clients
from lab.network.lan import LanNic
from lab.network.lines import RARP
from tests.support.guests.crowded import Crowded, crowded_machine
from tests.support.guests.replicated import (
    LAN_MAC,
    assert_takeover_is_refused,
    replicated_guest,
)
from tests.support.observe import assert_kernel_is_healthy, refusal, run_state

pytestmark = pytest.mark.fresh(guest=replicated_guest)

STREAM_PORT = 7001


@pytest.mark.quick
def test_client_counts_on_through_a_chain_of_killed_primaries(guest):
    with guest.loaded():
        for _ in range(3):
            guest.pair.protect()
            guest.count(10)
            guest.request()
            guest.fail_over()
            guest.expect_reply()
            assert (run_state(guest.vm), replication(guest.vm)["state"]) == ("running", "off")
    guest.assert_healthy()


def test_numbered_stream_has_no_gap_or_repeat(guest):
    # Each line has a random number, and the one before it. TCP would hide a line that
    # was sent twice, but not that the guest has since drawn another number.
    guest.vm.agent.run(
        "cat >/tmp/stream <<'END'\n"
        "n=0 last=0\n"
        "while read new </proc/sys/kernel/random/uuid; do\n"
        "    echo $((n += 1)) $last $new || exit; last=$new; usleep 1000\n"
        "done\n"
        "END\n" + tcp_service(STREAM_PORT, "sh /tmp/stream", once=True)
    )
    stream = guest.pair.connect(STREAM_PORT)
    number, last = 0, "0"

    def read_past_what_has_come():
        nonlocal number, last
        lines = [*iter(lambda: stream.receive(0), None), *(stream.receive() for _ in range(50))]
        for line in lines:
            number += 1
            assert line.split()[:2] == [str(number), last]
            last = line.split()[2]

    for _ in range(2):
        guest.pair.protect()
        read_past_what_has_come()
        guest.fail_over()
        read_past_what_has_come()
    stream.close()


def test_what_was_seen_is_lost_only_if_the_primary_went_on_alone(guest):
    def lost_by_takeover(alone):
        guest.pair.protect(relay=True)
        if alone:
            guest.pair.link.close()
            wait_state(guest.vm, "off")
        seen = [int(guest.frames.outside.ask("add")) for _ in range(5)]
        guest.fail_over()
        return seen[-1] - int(guest.frames.outside.ask("get"))

    assert lost_by_takeover(alone=False) == 0
    assert lost_by_takeover(alone=True) == 5


def test_takeover_announces_the_nics(guest):
    network = guest.pair.network
    standby = guest.pair.protect()
    guest.count()
    assert network.port_of(LAN_MAC) == guest.pair.host_of(guest.vm).name
    source = bytes.fromhex(LAN_MAC.replace(":", ""))
    with network.client.sniff() as packets:
        packets.settimeout(PATIENCE)
        guest.fail_over()
        while (frame := packets.recv(2048))[6:14] != source + RARP:
            pass
    assert frame[:6] == b"\xff" * 6
    assert network.port_of(LAN_MAC) == guest.pair.host_of(standby).name


def test_standby_sends_nothing_and_does_not_run(guest):
    standby = guest.pair.protect()
    guest.assert_healthy()
    standby.channel("net").send("add")
    # Each of these replies has waited for the standby.
    guest.count(3)
    for name in ("net", "port", "agent"):
        assert standby.channel(name).is_silent(0)
    assert refusal(standby.begin)
    try:
        standby.qmp("cont")
    finally:
        assert run_state(standby) == "inmigrate"
    guest.count()


def test_takeover_is_refused_before_the_first_whole_sync(guest):
    standby = guest.pair.start_standby()
    assert refusal(standby.qmp, "speculation-takeover")
    uri = guest.pair.listen(relay=True)
    assert_takeover_is_refused(standby)
    guest.pair.link.to_standby.cut(1 << 20)
    guest.pair.replicate(uri)
    guest.pair.link.to_standby.wait_struck()
    assert_takeover_is_refused(standby)
    assert refusal(guest.vm.qmp, "speculation-takeover")

    guest.pair.link.mend()
    guest.pair.wait_protected()
    guest.fail_over()
    guest.count()


@pytest.mark.parametrize("on_loss", ["continue", "wait"])
def test_manual_takeover_deposes_a_live_primary(guest, on_loss):
    guest.pair.protect(on_loss=on_loss)
    guest.count(3)
    old = guest.take_over()
    wait_state(old, "deposed")
    old.channel("net").send("anyone there?")
    old.agent.start("echo")
    guest.count(3)
    assert "deposed" in refusal(old.qmp, "speculation-unprotect")
    assert old.status().waiting
    assert old.channel("agent").is_silent(0)
    assert old.channel("net").is_silent(0)
    old.quit()
    guest.assert_healthy()


def test_stopped_vm_can_be_protected_and_taken_over(guest):
    guest.write_note("stopped")
    guest.vm.qmp("stop")
    guest.pair.protect()
    assert run_state(guest.vm) == "paused"
    guest.fail_over()
    guest.vm.qmp("cont")
    guest.assert_note("stopped")
    guest.assert_healthy()


@pytest.mark.parametrize("kind", ["q35", "pc"])
@pytest.mark.thorough_cases("pc")
def test_every_device_of_a_crowded_machine_works_after_a_takeover(launch_cluster, tmp_path, kind):
    pair = launch_cluster(crowded_machine(kind, tmp_path))
    crowded = Crowded(pair.primary, pair.machine)
    for _ in range(2):
        pair.protect()
        crowded.assert_devices_work()
        disks = crowded.disk_digests()
        pair.fail_over()
        crowded.follow(pair.primary)
        assert crowded.disk_digests() == disks
    crowded.assert_devices_work()
    assert_kernel_is_healthy(pair.primary)


@pytest.mark.thorough
def test_ssh_and_pgbench_go_through_a_killed_primary(launch_cluster, tmp_path):
    data = data_disk(create_data_image(tmp_path / "data.img", pgbench_scale=1))
    pair = launch_cluster(database_machine(data, {}, LanNic("lan")))
    debian, client = enter_debian(pair.primary), pair.network.client
    debian.mount()
    debian.postgres("start")
    debian.start_sshd()
    load = ["--client=4", "--transactions=50"]
    with (
        clients.ssh(pair.primary, client) as shell,
        clients.psql(pair.primary, "postgres", client) as psql,
    ):

        def commits():
            return int(psql.ask("SELECT count(*) FROM pgbench_history;"))

        assert commits() == 0
        pair.protect()
        secret = shell.ask("secret=$(cat /proc/sys/kernel/random/uuid); echo $secret")
        with subprocess.Popen(
            clients.pgbench_command(pair.primary, *load, on=client),
            env=clients.clean_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as pgbench:
            try:
                wait_for(lambda: commits() >= 40, "the first commits")
                shell.send("seq 1000")
                pair.primary.kill()
                assert pgbench.poll() is None
                pair.fail_over()
                report, _ = pgbench.communicate(timeout=3 * PATIENCE)
            finally:
                pgbench.kill()

        assert pgbench.returncode == 0, report
        assert "actually processed: 200/200" in report
        assert commits() == 200
        assert [shell.receive() for _ in range(1000)] == [str(n) for n in range(1, 1001)]
        assert shell.ask("echo $secret") == secret

    # From the disk alone: PostgreSQL recovers from its log, with no cache to help.
    debian.vm = pair.primary
    debian.postgres("stop -m immediate")
    debian.run("umount /srv; e2fsck -fn /dev/vdb")
    debian.mount()
    debian.postgres("start")
    balanced = "sum(delta) = (SELECT sum(bbalance) FROM pgbench_branches)"
    assert debian.run(f"psql -At -c 'SELECT count(*), {balanced} FROM pgbench_history'") == "200|t"
