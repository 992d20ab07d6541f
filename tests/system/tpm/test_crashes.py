# SPDX-License-Identifier: GPL-2.0-or-later
"""Whatever ends the VM, its TPM is afterwards at the same point as its disks."""

import errno
import random
import time
import uuid
from contextlib import suppress

import pytest

import specvm.journal
from lab.host import LabError, run
from lab.machines.vm import StartError
from lab.qtest.tpm import TpmError
from tests.support.guests.sealing import KEY, OTHER_KEY
from tests.support.specvm_command import assert_fails, command, output

BEFORE, SPECULATIVE = (KEY, "missing"), ("missing", OTHER_KEY)


def change_key_in_a_speculation(guest):
    guest.tpm.seal(0, KEY)
    guest.tell()
    guest.vm.begin()
    guest.tpm.remove(0)
    guest.tpm.seal(1, OTHER_KEY)


@pytest.fixture
def crashed(guest):
    change_key_in_a_speculation(guest)
    guest.crash()
    return guest


def test_crash_drops_what_swtpm_has_of_an_open_speculation(crashed, tmp_path):
    assert crashed.keys_in_swtpm() == SPECULATIVE
    assert crashed.boot().keys() == BEFORE

    crashed.vm.quit()
    control = crashed.swtpm.start(tmp_path)
    for words in (["--load", "permanent", f"{crashed.journal}.tpm-replaced"], ["-i"], ["-s"]):
        run("swtpm_ioctl", "--unix", control, *words)
    assert crashed.keys_in_swtpm() == SPECULATIVE


def test_exit_leaves_what_has_committed_and_lets_others_use_the_tpm(guest):
    change_key_in_a_speculation(guest)
    guest.vm.quit()
    assert guest.keys_in_swtpm() == BEFORE
    with guest.without_specvm() as tpm:
        tpm.seal(1, OTHER_KEY)
    assert guest.boot().keys() == (KEY, OTHER_KEY)


def test_disabled_vm_leaves_the_tpm_to_swtpm(guest):
    guest.tpm.seal(0, KEY)
    guest.vm.qmp("speculation-disable")
    guest.tpm.remove(0)
    guest.crash()
    with guest.without_specvm() as tpm:
        tpm.seal(1, OTHER_KEY)
    assert guest.boot().keys() == ("missing", OTHER_KEY)


def test_recover_hands_the_state_to_swtpm_and_the_restore_points_stay(guest, tmp_path):
    guest.vm.keep("blank")
    change_key_in_a_speculation(guest)
    guest.crash()
    assert "--tpm SOCKET" in output("journal", "recover", guest.journal)
    assert "TPM:" in output("journal", "inspect", guest.journal)
    assert_fails(command("journal", "recover", guest.journal, "--tpm", tmp_path / "no"), 1, "swtpm")
    said = output("journal", "recover", guest.journal, "--tpm", guest.swtpm.start(tmp_path))
    assert "swtpm has the TPM's state" in said
    assert guest.keys_in_swtpm() == BEFORE
    guest.boot().vm.rewind("blank")
    assert guest.keys() == ("missing", "missing")


@pytest.mark.parametrize("recovered", [True, False])
def test_discard_keeps_what_swtpm_has_and_what_the_disks_have_recovered(make, recovered):
    guest = make(xsync=True).boot()
    guest.write(0, 0, b"paid")
    guest.guest.disks["qcow2"].flush()
    change_key_in_a_speculation(guest)
    guest.crash()
    if recovered:
        specvm.journal.recover(guest.journal)
    specvm.journal.discard(guest.journal)
    assert guest.boot().keys() == SPECULATIVE
    assert not recovered or guest.guest.disks["qcow2"].read(0).startswith(b"paid")


def test_state_goes_to_no_other_vm(crashed):
    with pytest.raises(StartError, match="another UUID"):
        crashed.start_with("-uuid", str(uuid.uuid4()))
    assert crashed.boot().keys() == BEFORE


@pytest.mark.parametrize("xsync", [False, True])
def test_power_cut_loses_no_key_that_was_announced(make, storage, xsync):
    guest = make(on=storage, xsync=xsync).boot()
    storage.settle()
    guest.tpm.seal(0, KEY)
    guest.tell()
    storage.power_off()
    guest.crash()
    storage.power_on(seed=0, keep=0)
    assert guest.files_with(KEY).count("tpm2-00.permall") == 0
    assert guest.boot().keys() == BEFORE


def test_output_waits_until_the_key_is_durable(make, storage):
    guest = make(on=storage).boot()
    guest.tell()
    uart = guest.guest.ports["uart"]
    with storage.stalled_syncs():
        guest.tpm.seal(0, KEY)
        uart.say("sealed")
        guest.guest.bus.settle()
        assert uart.outside.is_silent(0)
    assert uart.outside.receive() == "sealed"


@pytest.mark.thorough
def test_monitor_answers_while_a_reset_finds_a_command_waiting_for_storage(make, storage):
    guest = make(on=storage).boot()
    guest.tell()
    with storage.stalled_syncs("*.tpm"):
        with guest.vm.speculate():
            guest.tpm.seal(0, KEY)
            guest.tpm.seal(1, OTHER_KEY)
        guest.tell()
        time.sleep(2.5)  # after 2 s without a speculation, a write waits for write-back
        guest.tpm.start_removing(0)
        storage.wait_stalled()
        assert not guest.tpm.has_answered()
        guest.vm.qmp("system_reset")
        guest.vm.wait_event("RESET")
    assert guest.tpm.start_up().unseal(1) == OTHER_KEY


@pytest.mark.parametrize("xsync", [False, True])
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.thorough] * (seed > 0)) for seed in range(12)]
)
def test_disk_and_tpm_are_at_one_point_after_a_power_cut(make, storage, xsync, seed):
    """The guest changes its volume's key as BitLocker does: seal, rewrite the header, remove."""
    guest, chance = make(on=storage, xsync=xsync).boot(), random.Random(seed)
    disk, announced = guest.guest.disks["qcow2"], 0

    def key(turn):
        return b"key-%d" % turn

    def change_key(turn):
        guest.tpm.seal(turn % 2, key(turn))
        disk.write(0, bytes([turn]))
        disk.flush()
        if turn:
            guest.tpm.remove((turn - 1) % 2)

    change_key(0)
    guest.tell()
    storage.power_off_at(chance.randrange(1, 120))
    with suppress(LabError, specvm.Error):
        for turn in range(1, 100):
            if chance.random() < 0.3:
                with guest.vm.speculate() as attempt:
                    change_key(turn)
                    attempt.fail()
            change_key(turn)
            if chance.random() < 0.5 and guest.tell(lambda: not storage.powered):
                announced = turn
    assert not storage.powered
    guest.crash()
    storage.power_on(seed)

    turn = guest.boot().guest.disks["qcow2"].read(0)[0]
    assert turn >= announced
    assert guest.tpm.unseal(turn % 2) == key(turn)
    assert guest.tpm.unseal(1 - turn % 2) in ("missing", key(turn - 1), key(turn + 1))


def test_command_fails_while_its_result_cannot_be_kept(make, storage):
    guest = make(on=storage).boot()
    guest.tell()
    storage.fail_writes(errno.ENOSPC, "*.tpm")
    with pytest.raises(TpmError):
        guest.tpm.seal(0, KEY)
    storage.mend()
    guest.tpm.seal(1, OTHER_KEY)
    guest.tell()
    guest.crash()
    assert guest.boot().tpm.unseal(1) == OTHER_KEY


@pytest.mark.parametrize(
    "keys",
    [(), ("--key",), ("--key", "--migration-key")],
    ids=["control", "state-key", "both-keys"],
)
@pytest.mark.thorough_cases("both-keys")
def test_encrypted_state_is_in_no_file_in_plain_text(make, keys):
    guest = make(tpm={"keys": keys}, xsync=True).boot()
    change_key_in_a_speculation(guest)
    guest.crash()
    assert guest.boot().keys() == BEFORE
    guest.vm.keep("sealed")
    guest.tpm.remove(0)
    guest.vm.rewind("sealed")
    assert guest.keys() == BEFORE
    guest.crash()
    assert bool(guest.files_with(KEY) + guest.files_with(OTHER_KEY)) == (not keys)
    if keys:
        guest.swtpm.passphrase = "another"
        with pytest.raises(StartError, match="give swtpm the same keys"):
            guest.start()
