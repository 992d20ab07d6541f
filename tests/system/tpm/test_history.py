# SPDX-License-Identifier: GPL-2.0-or-later
"""Restore points have the TPM, and each fork has one of its own."""

import os
import signal
from pathlib import Path

import pytest

import specvm
from lab.host import wait_for
from tests.support.guests.sealing import KEY, OTHER_KEY, keys_of


def users_of(folder):
    """The processes that work in it."""
    links = Path("/proc").glob("[0-9]*/cwd")
    return [link for link in links if os.path.realpath(link).startswith(str(folder))]


def test_rewind_brings_the_key_back_for_good(guest, tmp_path):
    guest.tpm.seal(0, KEY)
    guest.vm.keep("first")
    guest.tpm.remove(0)
    guest.tpm.seal(1, OTHER_KEY)
    guest.tpm.measure()
    guest.vm.rewind("first")
    assert guest.keys() == (KEY, "missing")
    guest.vm.undo()
    assert guest.keys() == ("missing", "locked")

    guest.restart()
    guest.vm.rewind("first")
    guest.crash()
    assert guest.boot().keys() == (KEY, "missing")
    guest.vm.export("first", tmp_path / "the-only-disk.qcow2")


def test_each_fork_has_its_own_tpm_which_ends_with_it(guest):
    guest.tpm.seal(0, KEY)
    guest.vm.keep("sealed")
    first, second = (guest.fork(guest, "sealed") for _ in range(2))
    assert len({guest.tpm_of(each).random() for each in (guest, first, second)}) == 3
    guest.tpm_of(first).remove(0)
    guest.tpm_of(second).seal(1, OTHER_KEY)
    found = [keys_of(guest.tpm_of(each)) for each in (guest, first, second)]
    assert found == [(KEY, "missing"), ("missing", "missing"), (KEY, OTHER_KEY)]

    folder = Path(first.vm.name).parent
    assert users_of(folder)
    os.kill(first.pid, signal.SIGKILL)
    wait_for(lambda: not users_of(folder), "the fork's swtpm to end")


def test_vm_has_the_tpm_of_a_races_winner(guest):
    guest.tpm.seal(0, KEY)
    with guest.vm.racing(2) as racers:
        loser, winner = (guest.follow(each) for each in racers.forks)
        guest.tpm_of(loser).remove(0)
        guest.tpm_of(winner).seal(1, OTHER_KEY)
        racers.adopt(1)
    assert guest.keys() == (KEY, OTHER_KEY)
    guest.crash()
    assert guest.boot().keys() == (KEY, OTHER_KEY)


def test_encrypted_tpm_is_not_forked_into_plain_text(make):
    guest = make(tpm={"keys": ["--key"]}).boot()
    with pytest.raises(specvm.Error, match="its TPM is encrypted"):
        guest.vm.fork()
