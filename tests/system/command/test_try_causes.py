# SPDX-License-Identifier: GPL-2.0-or-later
"""A `try` that cannot go on names the real cause, and its fix."""

import errno
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import specvm
from lab.hosts.cluster import frozen
from lab.machines.booted import restore
from lab.machines.devices import GUEST_ADDRESS, Disk, create_image
from lab.storage import powercut
from tests.support.guests.commanded import WITNESS, commanded_machine, take_command
from tests.support.observe import open_ids, refusal, wait_until_waiting
from tests.support.specvm_command import assert_fails, command

WRITE = "dd if=/dev/urandom of=/dev/vda bs=1M count=8 oflag=direct 2>/dev/null"
TALK = "yes >/dev/ttyS0"


@contextmanager
def cramped_guest():
    with (
        tempfile.TemporaryDirectory() as folder,
        powercut.mount(Path(folder) / "storage") as storage,
    ):
        devices = [Disk("disk", create_image(storage.path / "disk.raw", 16)), storage]
        limits = {"journal-size": 2 << 20, "held-limit": 64 << 10, "layer-limit": 8 << 20}
        with restore(commanded_machine(devices=devices, **limits)) as vm:
            guest = take_command(vm)
            guest.storage = storage
            yield guest


pytestmark = pytest.mark.fresh(guest=cramped_guest)


def attempt(vm, script):
    return command("try", vm.spare_qmp, "--", "sh", "-c", script)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (WRITE, ("journal-full", "2.0 MiB, a size that was set", "--journal-size")),
        (TALK, ("held-limit", "console", "--held-limit")),
    ],
    ids=["journal-full", "held-limit"],
)
@pytest.mark.thorough_cases("held-limit")
def test_limit_that_the_command_runs_into_is_named(guest, script, words):
    assert_fails(attempt(guest.vm, script), 1, *words, "Nothing was kept")
    assert (open_ids(guest.vm), guest.vm.status().waiting) == ([], ())
    assert guest.vm.run(["true"]).returncode == 0


@pytest.mark.thorough
def test_vm_that_waits_before_the_start_is_named(guest):
    with guest.vm.speculate() as outer:
        guest.vm.agent.run("head -c 16000000 /dev/zero >/tmp/large")
        assert_fails(attempt(guest.vm, WITNESS), 1, "layer-limit", "was not started")
        guest.vm.begin()
        wait_until_waiting(guest.vm, "layer-limit")
        assert_fails(attempt(guest.vm, WITNESS), 1, "layer-limit", f"speculation {outer.id}")
        outer.fail()
    assert guest.runs() == 0


@pytest.mark.thorough
def test_storage_error_is_named(guest):
    guest.storage.fail_writes(errno.EIO)
    done = attempt(guest.vm, f"{WRITE} bs=4k count=1; sleep 600")
    guest.storage.mend()
    assert_fails(done, 1, "storage-error", str(guest.storage.path))
    wait_until_waiting(guest.vm)


def test_wait_that_ends_does_not_end_the_command(guest):
    def commit_once_full(_):
        guest.vm.agent.start("sh", "touch /tmp/go")
        wait_until_waiting(guest.vm, "journal-full")
        speculation.commit()

    with specvm.connect(guest.vm.spare_qmp) as vm:
        speculation = guest.vm.begin()
        script = f"echo; until [ -e /tmp/go ]; do sleep 0.02; done; {WRITE}"
        done = vm.run(["sh", "-c", script], on_stdout=commit_once_full)
    assert done.returncode == 0


@pytest.mark.thorough
def test_standby_and_a_primary_that_waits_for_it_are_named(launch_cluster, monkeypatch):
    pair = launch_cluster(commanded_machine())
    vm, standby = take_command(pair.primary).vm, pair.start_standby()
    vm.replicate(pair.listen(), link_timeout=3600, plain_text=True)
    assert_fails(attempt(standby, "true"), 1, "is a standby", "primary")
    assert "on the primary" in refusal(standby.begin)
    monkeypatch.setattr("specvm.guest.agent.PATIENCE", 1)
    with frozen(standby), pytest.raises(specvm.GuestError, match="held for 'replica'"):
        vm.check_agent()


@pytest.mark.parametrize("known", [True, False], ids=["known neighbour", "unknown neighbour"])
def test_without_any_rule_it_says_where_the_guest_tried_to_go(guest, known):
    address = "10.0.2.77" if known else "10.0.2.78"
    guest.vm.agent.run(f"ip address replace {GUEST_ADDRESS}/24 dev net")
    guest.vm.agent.run("arp -s 10.0.2.77 52:55:00:00:00:77")
    waits = "kill -0 $! 2>&- && ! netstat -tn | grep -q SYN_SENT"
    done = attempt(guest.vm, f"nc {address} 443 & while {waits}; do usleep 10000; done; exit 1")
    assert done.returncode == 1
    assert f"no rule let the guest reach {address}{':443' * known}. " in done.stderr
    assert "--allow" in done.stderr
    assert "no rule" not in attempt(guest.vm, "false").stderr
