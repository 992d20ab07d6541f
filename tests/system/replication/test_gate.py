# SPDX-License-Identifier: GPL-2.0-or-later
"""A primary's output waits for its standby, and for nothing else."""

import pytest

from lab.host import wait_for
from lab.hosts.cluster import frozen, replication, wait_state
from lab.machines.memory import host_memory
from lab.machines.vm import held_items
from tests.support.guests.replicated import (
    DISKS,
    MIB,
    replicated_guest,
    wait_link,
)
from tests.support.observe import assert_waits_for, refusal, run_state, wait_until_waiting

pytestmark = pytest.mark.fresh(guest=replicated_guest)


@pytest.mark.quick
def test_no_reply_leaves_while_the_standby_is_frozen(guest):
    standby = guest.pair.protect()
    guest.count(3)
    raw = {"net": guest.frames.outside, "port": guest.port.outside}
    with frozen(standby):
        guest.request_held_reply()
        for name, outside in raw.items():
            outside.send("held")
            assert_waits_for(guest.vm, "replica", name, outside)
        waits = {each.name: each.waits_for for each in guest.vm.status().channels}
        assert {waits[name] for name in ("lan", *raw)} == {("replica",)}
        assert guest.client.is_silent(0)
    guest.expect_reply()
    assert [outside.receive() for outside in raw.values()] == ["held", "held"]


def test_replies_leave_past_a_frozen_standby_once_unprotected(guest):
    standby = guest.pair.protect()
    guest.vm.unprotect()
    with frozen(standby):
        guest.count(3)
        assert replication(guest.vm)["state"] == "off"


def test_unprotect_tells_the_standby_that_it_is_no_failure(guest):
    standby = guest.pair.protect()
    other = {"session": "00000000-0000-4000-8000-000000000000"}
    assert "session" in refusal(guest.vm.qmp, "speculation-unprotect", other)
    assert "session" in refusal(standby.qmp, "speculation-takeover", other)
    assert "standby" in refusal(standby.qmp, "speculation-unprotect")
    assert replication(guest.vm)["state"] == "protected"

    guest.vm.qmp("speculation-unprotect", {"session": replication(standby)["session"]})
    wait_link(standby, "closed")
    wait_link(guest.vm, "closed")
    assert run_state(standby) == "inmigrate"
    guest.count(3)


def test_guest_runs_on_while_its_output_waits(guest):
    standby = guest.pair.protect()
    with frozen(standby):
        for before in range(5):
            guest.frames.outside.send("more")
            wait_for(lambda before=before: held_items(guest.vm, "net") > before, "more output")
        assert guest.vm.status().waiting == ()
    assert [guest.frames.outside.receive() for _ in range(5)] == ["more"] * 5


@pytest.mark.quick
def test_standbys_death_causes_no_error_in_the_guest(guest):
    standby = guest.pair.protect()
    with guest.loaded():
        guest.count(3)
        with frozen(standby):
            guest.request_held_reply()
            standby.kill()
        guest.expect_reply()
        guest.count(3)
    info = replication(guest.vm)
    assert (info["state"], info["link"]) == ("off", "lost")
    assert info["error"]
    assert not {"STOP", "BLOCK_IO_ERROR"} & {event.name for event in guest.vm.events()}
    guest.assert_healthy()


def test_silent_standby_is_given_up_after_the_timeout(guest):
    standby = guest.pair.protect(timeout_ms=3000)
    with frozen(standby):
        guest.count()
        assert replication(guest.vm)["link"] == "lost"
        assert "silent" in replication(guest.vm)["error"]


def test_primary_that_must_wait_holds_output_until_it_is_told(guest):
    guest.pair.protect(on_loss="wait").kill()
    wait_state(guest.vm, "lost")
    guest.request_held_reply()
    guest.vm.qmp("speculation-unprotect")
    guest.expect_reply()


@pytest.mark.parametrize("work", ["memory", "disk"])
@pytest.mark.thorough_cases("disk")
def test_slow_link_slows_the_guest_within_capped_memory(guest, work):
    guest.pair.protect(relay=True)
    vm, link = guest.vm, guest.pair.link
    before = host_memory(vm)
    link.to_standby.rate = 100_000
    if work == "memory":
        script = "agent hold 68"
    else:
        script = f"dd if=/bin/busybox of={DISKS[0]} bs=512k count=2 seek=16 oflag=direct"
    process = vm.agent.start("sh", f"while [ ! -e /tmp/enough ]; do {script}; done 2>&-")

    def rises():
        # Each request for a reply asks for an epoch.
        guest.frames.outside.send("prod")
        prods.append("prod")
        assert host_memory(vm) - before < 512 * MIB
        return "replica-behind" in vm.status().waiting

    def levels_off():
        # The guest may also wait before the last epoch that there is room for is cut.
        level, passed = host_memory(vm), link.to_standby.passed
        wait_for(lambda: link.to_standby.passed > passed + 200_000, "the link to carry more")
        return rises() and host_memory(vm) - level < 16 * MIB

    prods = []
    wait_for(rises, "the guest to wait for its standby")
    wait_for(levels_off, "the host's memory to level off")
    assert replication(vm)["state"] == "protected"

    link.to_standby.rate = None
    vm.agent.run("touch /tmp/enough")
    vm.agent.result(process)
    wait_until_waiting(vm)
    assert [guest.frames.outside.receive() for _ in prods] == prods
    guest.write_note(work)
    guest.fail_over()
    guest.assert_note(work)


def test_unprotect_behind_a_backlog_on_a_slow_link_is_no_failure(guest):
    # The relay stands for a wire, which holds little. The primary's own buffer stays large.
    buffers = "echo 4096 131072 262144 >/proc/sys/net/ipv4/tcp_rmem"
    guest.pair.host_of(guest.vm).run("sh", "-ec", buffers)
    standby = guest.pair.protect(relay=True, on_loss="wait")
    guest.start_large_epoch()
    guest.pair.link.to_standby.rate = 500_000
    guest.pair.link.mend()
    guest.vm.unprotect()
    wait_link(standby, "closed")
    guest.count()
