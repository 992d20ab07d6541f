# SPDX-License-Identifier: GPL-2.0-or-later
"""A TPM goes back with a rollback, and along with a saved VM."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import specvm
from lab.host import wait_for
from lab.machines.devices import Args
from lab.machines.vm import StartError
from lab.qtest.bus import DRIVERS_END
from lab.qtest.tpm import CLEAR_RAM_AT_RESET, TpmError
from tests.support.guests.sealing import KEY, OTHER_KEY

MODELS = ["tpm-crb", "tpm-tis"]


@pytest.mark.parametrize("model", MODELS)
def test_sealed_keys_and_measurements_go_back(make, model):
    guest = make(tpm={"model": model}).boot()
    guest.tpm.seal(0, KEY)
    outer = guest.vm.begin()
    guest.tpm.remove(0)
    guest.tpm.seal(1, OTHER_KEY)
    inner = guest.vm.begin()
    guest.tpm.measure()
    assert guest.keys() == ("missing", "locked")
    inner.fail()
    assert guest.keys() == ("missing", OTHER_KEY)
    outer.fail()
    assert guest.keys() == (KEY, "missing")

    with guest.vm.speculate():
        guest.tpm.seal(1, OTHER_KEY)
    assert guest.keys() == (KEY, OTHER_KEY)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.thorough_cases("tpm-tis")
def test_reboot_is_undone_and_a_rollback_clears_no_ram(make, model):
    guest = make(tpm={"model": model}).boot()
    bus = guest.guest.bus
    guest.tpm.seal(0, KEY)
    guest.tpm.measure()
    bus.store(DRIVERS_END, 7)
    with guest.vm.speculate() as attempt:
        bus.store(CLEAR_RAM_AT_RESET, 1, 1)
        guest.guest.bus.port_out(0xCF9, 6)
        wait_for(lambda: not bus.load(DRIVERS_END), "the reset to clear RAM")
        assert guest.tpm.start_up().unseal(0) == KEY
        assert bus.load(CLEAR_RAM_AT_RESET, 1) == 1
        attempt.fail()
    assert guest.tpm.unseal(0) == "locked"
    assert (bus.load(DRIVERS_END), bus.load(CLEAR_RAM_AT_RESET, 1)) == (7, 0)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.thorough_cases("tpm-tis")
def test_command_in_flight_runs_once_for_a_checkpoint_and_never_for_a_rollback(make, model):
    guest = make(tpm={"model": model}).boot()
    with guest.vm.speculate() as attempt:
        guest.tpm.measure()
        once = guest.tpm.pcr()
        attempt.fail()
    assert guest.tpm.pcr() != once

    def while_measuring(action):
        guest.swtpm.process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            try:
                guest.tpm.start_measuring()
                assert not guest.tpm.has_answered()
                done = pool.submit(action)
                assert not wait([done], timeout=0.1).done
            finally:
                guest.swtpm.process.send_signal(signal.SIGCONT)
        return done.result()

    attempt = while_measuring(guest.vm.begin)
    guest.tpm.receive()
    while_measuring(attempt.fail)
    guest.tpm.receive()
    assert guest.tpm.pcr() == once


def test_random_numbers_do_not_repeat(guest):
    drawn = set()
    for _ in range(3):
        with guest.vm.speculate() as attempt:
            drawn.add(guest.tpm.random())
            attempt.fail()
    assert len(drawn) == 3


def test_idle_tpm_costs_a_checkpoint_nothing(make):
    guest = make(Args(["-trace", "speculation_tpm_*"])).boot()

    def traffic():
        return [guest.vm.qemu_output().count(f"speculation_tpm_{x}") for x in ("fetch", "load")]

    guest.vm.begin().commit()
    before = traffic()
    for _ in range(3):
        guest.vm.begin().commit()
        guest.vm.begin().fail()
    assert traffic() == before
    with guest.vm.speculate() as attempt:
        guest.tpm.measure()
        attempt.fail()
    assert traffic() == [before[0] + 2, before[1] + 1]


def test_version_1_2_goes_back_too(make):
    guest = make(tpm={"model": "tpm-tis", "version": "1.2"}).start()

    def run(code, body):
        guest.tpm.send(0xC1, code, body)
        return guest.tpm.receive()

    start_up, extend, read, pcr = 0x99, 0x14, 0x15, (10).to_bytes(4, "big")
    run(start_up, b"\0\1")
    kept = run(extend, pcr + bytes(20))
    with guest.vm.speculate() as attempt:
        assert run(extend, pcr + bytes(20)) != kept
        attempt.fail()
    assert run(read, pcr) == kept
    guest.crash()
    guest.start()
    run(start_up, b"\0\1")
    assert run(read, pcr) == bytes(20)


def test_vm_outlives_its_swtpm(guest):
    attempt = guest.vm.begin()
    guest.tpm.measure()
    guest.swtpm.end()
    with pytest.raises(TpmError):
        guest.tpm.pcr()
    attempt.fail()
    with pytest.raises(TpmError):
        guest.tpm.pcr()
    guest.tell()
    assert "swtpm has gone" in guest.vm.qemu_output()


def test_state_travels_with_a_saved_vm(make, tmp_path):
    source, saved = make().boot(), f"file:{tmp_path}/saved"
    source.tpm.seal(0, KEY)
    source.tpm.measure()
    source.vm.qmp("migrate", {"uri": saved})
    wait_for(lambda: source.vm.qmp("query-migrate")["status"] == "completed", "the migration")
    source.vm.quit()

    target = make().start_with("-incoming", "defer")
    target.vm.qmp("migrate-incoming", {"uri": saved})
    target.vm.wait_event("RESUME")
    assert target.keys() == ("locked", "missing")
    target.vm.begin()
    target.tpm.remove(0)
    target.crash()
    assert target.boot().keys() == (KEY, "missing")


def test_internal_snapshot_has_the_tpm(guest):
    guest.tpm.seal(0, KEY)
    assert guest.vm.hmp("savevm before") == ""
    guest.tpm.remove(0)
    assert guest.vm.hmp("loadvm before") == ""
    guest.vm.begin()
    guest.tpm.remove(0)
    guest.crash()
    assert guest.boot().keys() == (KEY, "missing")


def test_tpm_needs_a_journal(make, tmp_path):
    with pytest.raises(StartError, match=r"a TPM needs a journal.*journal=PATH"):
        make(formats=()).start()
    make(formats=(), journal=str(tmp_path / "journal")).boot().vm.begin().fail()


@pytest.mark.parametrize("backend", ["emulator", "passthrough"])
def test_check_names_only_the_hosts_tpm(tmp_path, backend):
    path, tpm = tmp_path / "domain.xml", f"<tpm><backend type='{backend}'/></tpm>"
    path.write_text(f"<domain type='kvm'><devices>{tpm}</devices></domain>")
    found = [each.device for each in specvm.check(path) if each.blocking]
    assert found == ["tpm: backend type 'passthrough'"] * (backend == "passthrough")
