# SPDX-License-Identifier: GPL-2.0-or-later
"""A standby whose storage forgets, fails or is small."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import specvm
from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import replication, wait_state
from lab.machines.devices import Args, create_image
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from tests.support.disk_pair import MIB, Pair
from tests.support.guests.replicated import wait_link
from tests.support.observe import refusal


@pytest.mark.parametrize("format", ["raw", "qcow2"])
def test_a_synced_standby_has_its_disks_after_a_power_cut(launch, tmp_path, storage, format):
    pair = Pair(launch, tmp_path, storage, format)
    pair.replicate()
    wait_state(pair.primary, "protected")
    storage.power_off()
    pair.standby.kill()
    storage.power_on(seed=0, keep=0.0)
    launch(pair.standby_machine, booted=False).quit()
    pair.assert_images_are_equal()


def test_a_standby_is_not_synced_before_its_disks_are_durable(launch, tmp_path, storage):
    pair = Pair(launch, tmp_path, storage)
    with storage.stalled_syncs(pair.image.name):
        pair.replicate()
        storage.wait_stalled()
        assert not replication(pair.standby)["synced"]
        assert replication(pair.primary)["state"] == "syncing"
    wait_state(pair.primary, "protected")


def test_failing_storage_ends_the_link_and_keeps_the_last_epoch(launch, tmp_path, storage):
    pair = Pair(launch, tmp_path, storage)
    pair.replicate(timeout_ms=4000)
    wait_state(pair.primary, "protected")
    storage.fail_writes(errno.ENOSPC, "*-journal")
    pair.write("64k")
    wait_link(pair.standby, "lost")
    assert "No space" in replication(pair.standby)["error"]
    wait_state(pair.primary, "off")

    storage.mend()
    pair.standby.qmp("speculation-takeover")
    pair.standby.quit()
    pair.primary.quit()
    pair.assert_images_are_equal()


def test_a_standby_that_cannot_write_leaves_the_claim_to_its_primary(launch, tmp_path, storage):
    pair = Pair(launch, tmp_path, storage)
    (arbiter := tmp_path / "claims").mkdir()
    pair.replicate(timeout_ms=4000, on_loss="wait")
    wait_state(pair.primary, "protected")
    storage.fail_writes(errno.ENOSPC, "*-journal")
    pair.write("64k")
    wait_link(pair.standby, "lost")

    with specvm.connect(pair.standby.spare_qmp) as vm, ThreadPoolExecutor(1) as executor:
        supervisor = executor.submit(vm.supervise, str(arbiter))
        try:
            report = wait_for(lambda: pair.standby.status().replication.supervisor, "a report")
            assert "No space" in report.error
            pair.primary.unprotect(arbiter=str(arbiter))
            assert isinstance(supervisor.exception(PATIENCE), specvm.SupersededError)
        finally:
            pair.standby.kill()


@pytest.mark.parametrize("failing", ["*-journal", "standby.raw"])
def test_a_standby_that_cannot_write_deposes_no_live_primary(launch, tmp_path, storage, failing):
    pair = Pair(launch, tmp_path, storage)
    pair.replicate()
    wait_state(pair.primary, "protected")
    storage.fail_writes(errno.ENOSPC, failing)
    pair.write("64k")
    pair.standby.wait_event("SPECULATION_STORAGE_ERROR")
    assert "No space" in refusal(pair.standby.qmp, "speculation-takeover")
    assert replication(pair.primary)["state"] == "protected"

    storage.mend()
    wait_for(lambda: not pair.standby.status().waiting, "the standby's storage to work")
    pair.standby.qmp("speculation-takeover")
    wait_state(pair.primary, "deposed")


def test_an_epoch_larger_than_the_standbys_journal_stays_in_order(launch, tmp_path, storage):
    # More than it keeps in memory, too, so that the journal is sure to fill.
    pair = Pair(launch, tmp_path, storage, size_mib=40, **{"journal-size": MIB})
    pair.replicate()
    wait_state(pair.primary, "protected")
    before = pair.standby.qmp("query-speculation")["journal"]["direct-bytes"]
    with pair.primary.speculate():
        pair.write("40M")
    wait_for(lambda: pair.image.read_bytes() == b"\7" * 40 * MIB, "the epoch's write-back")
    assert pair.standby.qmp("query-speculation")["journal"]["direct-bytes"] == before


def test_a_temporary_journal_has_no_place_for_a_replica_file(launch, tmp_path):
    drive = f"if=virtio,format=raw,snapshot=on,file={create_image(tmp_path / 'image', 1)}"
    standby = launch(incoming(Machine(devices=[Args(["-drive", drive])])), booted=False)
    strays = set(Path("/var/tmp").glob("*.replica"))
    standby.qmp("speculation-standby", {"uri": f"unix:{standby.folder}/link"})
    assert standby.status().journal.path == ""
    assert set(Path("/var/tmp").glob("*.replica")) == strays
