# SPDX-License-Identifier: GPL-2.0-or-later
"""A far standby holds no output, and has a whole VM whatever its link does."""

import random
import socket
from contextlib import closing

import pytest

import specvm
from lab.host import wait_for
from lab.hosts.cluster import replication, wait_state
from lab.network.link import FarLink
from tests.support.guests.replicated import HELD_PAGES, counters, replicated_guest, wait_link
from tests.support.observe import assert_kernel_is_healthy, refusal
from tests.support.twins import MIB, twins

pytestmark = pytest.mark.fresh(guest=replicated_guest)


@pytest.fixture
def link(guest):
    """Of a guest that trails."""
    pair = guest.pair
    pair.start_standby()
    host, port = pair.listen().removeprefix("tcp:").split(":")
    with closing(FarLink((host, int(port)), pair.host_of(pair.primary))) as link:
        link.round_trip = 0.05
        pair.replicate(link.uri, **{"async": True})
        wait_state(guest.vm, "trailing")
        yield link


@pytest.fixture
def pair(start_guest, tmp_path):
    return start_guest(twins, tmp_path)


def catch_up(vm):
    """Until the standby has the present."""
    wait_for(lambda: replication(vm)["link"] == "up" and "sync" not in replication(vm), "a sync")
    # The next may have been cut already.
    target = counters(vm)["epochs"] + 2
    wait_for(lambda: counters(vm)["epochs"] >= target, "two epochs")


def test_guest_runs_on_without_the_link_and_the_standby_catches_up(guest, link):
    session = replication(guest.vm)["session"]
    with guest.loaded():
        link.cut()
        guest.write_note("cut")
        guest.count(3)
        lag = replication(guest.vm)["lag-ms"]
        link.drop()
        wait_link(guest.vm, "lost")
        guest.write_note("away")
        guest.count(3)
        now = replication(guest.vm)
        assert (now["state"], now["session"]) == ("trailing", session)
        assert now["lag-ms"] > lag
        sent = now["counters"]["ram-bytes"]
        link.mend()
        catch_up(guest.vm)
        assert counters(guest.vm)["ram-bytes"] - sent < sent / 2
        guest.vm.qmp("speculation-hand-over")
        guest.take_over()
    guest.assert_note("away")
    guest.assert_healthy()


def test_takeover_in_the_middle_of_a_catch_up_runs_the_last_whole_state(guest, link):
    guest.write_note("whole")
    catch_up(guest.vm)
    standby = guest.pair.standby
    link.cut()
    guest.write_note("lost")
    guest.vm.agent.call("hold", HELD_PAGES * 4096 // MIB)
    link.budget = 5 * MIB
    before = counters(standby)
    link.drop()
    link.mend()
    wait_for(lambda: counters(standby)["ram-bytes"] > before["ram-bytes"] + MIB, "some pages")
    now = counters(standby)
    assert now["raw-bytes"] - now["ram-bytes"] > before["raw-bytes"] - before["ram-bytes"]
    assert "sync" in replication(guest.vm)

    with pytest.raises(specvm.ReplicationError, match="loses the guest's last work"):
        standby.takeover()
    guest.fail_over()
    guest.assert_note("whole")
    assert_kernel_is_healthy(guest.vm)


def test_guest_that_outruns_the_link_never_waits_or_fills_the_host(pair):
    pair.protect(async_=True)
    pair.link.cut()
    for pattern in range(20):
        pair.primary.write(0, pair.size, pattern)
        assert not pair.primary.vm.status().waiting
    wait_link(pair.primary.vm, "lost")
    assert "faster than the link" in pair.primary.vm.qemu_output()
    pair.link.mend()
    pair.wait_synced()
    assert pair.end()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.thorough_cases("1", "2", "3")
def test_sync_gets_there_over_a_link_that_keeps_failing(pair, seed):
    chance = random.Random(seed)
    pair.primary.ram.dirty(2000)
    pair.listen()
    pair.link.budget = 6 * MIB
    pair.replicate(async_=True, x_verify=True)
    for _ in range(8):
        wait_link(pair.primary.vm, "up")
        pair.primary.write(512 * chance.randrange(20_000), 512 * chance.randrange(1, 4000), seed)
        pair.primary.ram.dirty(chance.randrange(1, 500), first=chance.randrange(2000))
        pair.link.budget = chance.choice([None, chance.randrange(MIB // 4, 6 * MIB)])
        pair.link.drop()
    pair.link.budget = None
    pair.link.drop()
    catch_up(pair.primary.vm)
    assert pair.standby.counter("verified")
    assert pair.end()


def test_only_its_own_primary_may_come_back(pair, start_guest, tmp_path):
    pair.protect(async_=True)
    (tmp_path / "other").mkdir()
    other = start_guest(twins, tmp_path / "other")
    other.link = pair.link
    assert "another primary" in refusal(lambda: other.replicate(async_=True))
    assert "nothing waits" in refusal(lambda: other.replicate(async_=True, on_loss="wait"))
    catch_up(pair.primary.vm)
    assert pair.end()


def test_link_that_gives_way_to_a_stray_connection_is_lost_not_closed(pair):
    pair.protect(async_=True)
    pair.link.cut()
    port = int(replication(pair.standby.vm)["uri"].rsplit(":", 1)[1])
    socket.create_connection(("127.0.0.1", port)).close()
    wait_link(pair.standby.vm, "lost")
    assert replication(pair.standby.vm)["synced"]
