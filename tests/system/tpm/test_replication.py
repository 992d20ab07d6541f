# SPDX-License-Identifier: GPL-2.0-or-later
"""A standby has the TPM, and each side keeps its own when it starts again."""

import signal
import threading

import pytest

from lab.host import PATIENCE, wait_for
from tests.support.guests.sealing import KEY, OTHER_KEY
from tests.support.observe import refusal

ENCRYPTED = {"keys": ("--key", "--migration-key")}


def replication(guest):
    guest.guest.step(0.1)
    return guest.vm.qmp("query-speculation")["replication"]


def replicate(primary, standby, timeout=PATIENCE):
    uri = f"unix:{standby.vm.folder}/link"
    standby.vm.qmp("speculation-standby", {"uri": uri, "from-paused": True})
    options = {"uri": uri, "timeout-ms": int(timeout * 1000), "x-verify": True}
    primary.vm.qmp("speculation-replicate", options)


def protect(primary, standby, **options):
    replicate(primary, standby, **options)
    wait_for(lambda: replication(primary)["state"] == "protected", "the first sync")


@pytest.mark.parametrize(
    ("tpm", "waiting"),
    [({}, ["-S"]), (ENCRYPTED | {"model": "tpm-tis"}, ["-incoming", "defer"])],
    ids=["paused", "encrypted-incoming"],
)
def test_takeover_has_keys_and_measurements_but_no_open_speculation(make, tpm, waiting):
    primary, standby = make(tpm=tpm).boot(), make(tpm=tpm).start_with(*waiting)
    primary.tpm.seal(0, KEY)
    protect(primary, standby)
    primary.tpm.seal(1, OTHER_KEY)
    primary.tpm.measure()
    measured = primary.tpm.pcr()
    primary.tell()
    primary.vm.begin()
    primary.tpm.remove(0)
    primary.guest.step(2)
    primary.crash()

    standby.vm.qmp("speculation-takeover")
    assert (standby.tpm.pcr(), standby.keys()) == (measured, ("locked", "locked"))
    standby.crash()
    assert bool(standby.files_with(KEY)) == (not tpm)
    assert standby.boot().keys() == (KEY, OTHER_KEY)


@pytest.mark.long
def test_command_that_outlasts_the_links_timeout_does_not_lose_the_link(make):
    """An epoch waits for it, as for a new RSA key."""
    primary, standby = make().boot(), make().start_with("-S")
    protect(primary, standby, timeout=3)
    swtpm = primary.swtpm.process
    swtpm.send_signal(signal.SIGSTOP)
    threading.Timer(7, swtpm.send_signal, [signal.SIGCONT]).start()
    primary.tpm.start_measuring()
    primary.tell()
    assert primary.tpm.has_answered()
    assert replication(primary)["state"] == "protected"


@pytest.mark.parametrize("end", ["crash", "quit"])
def test_standby_that_starts_again_has_the_keys_of_its_disks(make, end):
    primary, standby = make().boot(), make().start_with("-S")
    protect(primary, standby)
    primary.tpm.seal(0, KEY)
    primary.tell()
    primary.vm.qmp("speculation-hand-over")
    primary.crash()
    if end == "quit":
        standby.vm.quit()
        assert standby.keys_in_swtpm() == (KEY, "missing")
    else:
        journal = lambda: standby.vm.qmp("query-speculation")["journal"]  # noqa: E731
        wait_for(lambda: standby.guest.step(5) or not journal()["pending-bytes"], "write-back")
        standby.crash()
        assert standby.keys_in_swtpm() == ("missing", "missing")
    standby.start().vm.qmp("speculation-unprotect")
    assert standby.tpm.start_up().unseal(0) == KEY


@pytest.mark.parametrize("waiting", [["-S"], ["-incoming", "defer"]], ids=["paused", "incoming"])
def test_former_primary_becomes_the_standby_and_takes_over_again(make, waiting):
    first, second = make(xsync=True).boot(), make().start_with("-S")
    first.tpm.seal(0, KEY)
    protect(first, second)
    first.crash()
    second.vm.qmp("speculation-takeover")
    second.tpm.remove(0)
    second.tpm.seal(1, OTHER_KEY)
    protect(second, first.start_with(*waiting))
    second.crash()
    first.vm.qmp("speculation-takeover")
    assert first.keys() == ("missing", OTHER_KEY)


@pytest.mark.parametrize(
    ("tpm", "words"),
    [({"passphrase": "another"}, "same keys"), ({"version": "1.2"}, "the TPM's version is 2.0")],
    ids=["key", "version"],
)
def test_standby_that_could_not_load_the_tpm_is_refused_and_keeps_its_own(make, tpm, words):
    same = ENCRYPTED | {"model": "tpm-tis"}
    primary, standby = make(tpm=same).boot(), make(tpm=same | tpm, rollback=False)
    if has_key := "version" not in tpm:
        with standby.without_specvm() as own:
            own.seal(1, OTHER_KEY)
    assert words in refusal(replicate, primary, standby.start_with("-S"))
    standby.vm.quit()
    assert not has_key or standby.keys_in_swtpm() == ("missing", OTHER_KEY)
