# SPDX-License-Identifier: GPL-2.0-or-later
"""Replication at the bounds of its options, its waits and its epochs."""

import pytest

from lab.host import PATIENCE
from lab.hosts.cluster import frozen, replication
from lab.machines.devices import Disk, create_image
from lab.machines.machine import Machine
from tests.support.guests.replicated import MIB, replicated_guest
from tests.support.observe import refusal

pytestmark = pytest.mark.fresh(guest=replicated_guest)


@pytest.mark.parametrize("key_bytes", [16, 64])
def test_shortest_and_longest_key_make_a_link(guest, key_bytes):
    pair, key = guest.pair, "5e" * key_bytes
    pair.start_standby()
    beyond = key[2:] if key_bytes == 16 else key + "5e"
    assert "hexadecimal" in refusal(pair.listen, tls_key=beyond)
    pair.replicate(pair.listen(tls_key=key), tls_key=key)
    pair.wait_protected()
    guest.count()


def test_longest_timeout_makes_a_link(guest):
    pair = guest.pair
    pair.start_standby()
    uri = pair.listen()
    assert "timeout-ms" in refusal(pair.replicate, uri, timeout_ms=3_600_001)
    pair.replicate(uri, timeout_ms=3_600_000)
    pair.wait_protected()
    guest.count()


@pytest.mark.long
def test_tls_handshake_that_gets_no_answer_is_given_up(guest):
    pair, key = guest.pair, "5eed" * 8
    standby = pair.start_standby()
    uri = pair.listen(tls_key=key)
    with frozen(standby):
        assert "no TLS handshake within 5 s" in refusal(pair.replicate, uri, tls_key=key)
    guest.count()


@pytest.mark.long
def test_goodbye_is_given_up_long_before_the_link_would_be(guest):
    with frozen(guest.pair.protect(timeout_ms=3_600_000, on_loss="wait")):
        assert "did not confirm" in refusal(guest.vm.qmp, "speculation-unprotect")
        assert replication(guest.vm)["link"] == "lost"
        guest.vm.qmp("speculation-unprotect")
    guest.count()


@pytest.mark.long
def test_epoch_with_most_of_ram_and_a_whole_journal_reaches_the_standby(launch_cluster, tmp_path):
    """Random pages, far more than the cache for deltas holds, and then small changes to them."""
    disk = Disk("disk", create_image(tmp_path / "disk.raw", 64))
    pair = launch_cluster(
        Machine(memory_mib=384, devices=[disk], speculation={"journal-size": 64 * MIB})
    )
    pair.protect()
    vm = pair.primary
    with vm.speculate(deadline=3600):
        vm.agent.call("hold", 280, timeout=5 * PATIENCE)
        vm.agent.run("dd if=/dev/urandom of=/dev/vda bs=1M count=56 oflag=direct", 5 * PATIENCE)
    vm.agent.call("dirty", 20_000)

    def contents():
        agent = pair.primary.agent
        return agent.call("digest"), agent.run("dd if=/dev/vda bs=1M iflag=direct 2>&- | md5sum")

    written = contents()
    pair.fail_over()
    assert contents() == written
