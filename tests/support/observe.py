# SPDX-License-Identifier: GPL-2.0-or-later
"""Observations that tests of several topics make."""

import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

import specvm
from lab.host import wait_for
from lab.machines.vm import held_items
from tests.support.sentinels import assert_silent

# How long to listen for output that must not come, once it is known to have been made.
QUIET = 0.2


def assert_held(vm, name, outside):
    """Output is at the gate, and none of it has come out."""
    wait_for(lambda: held_items(vm, name) or not outside.is_silent(0), f"output on {name}")
    assert_silent(vm, outside)


def assert_waits_for(vm, source, name, outside):
    """The channel's oldest output waits for that source, so none can pass until it commits."""

    def waits():
        return any(each.name == name and source in each.waits_for for each in vm.status().channels)

    wait_for(lambda: waits() or not outside.is_silent(0), f"{name} to wait for {source}")
    assert_silent(vm, outside)


def assert_nothing_more(service):
    """Order holds within a channel, so anything stray would come before this reply."""
    assert service.outside.ask("last") == "last"


def open_ids(vm):
    return [speculation.id for speculation in vm.status().open]


def run_state(vm):
    return vm.qmp("query-status")["status"]


def event_names(vm):
    return [event.name for event in vm.events()]


def wait_until_waiting(vm, *reasons):
    wait_for(lambda: vm.status().waiting == reasons, f"the VM to wait for {reasons or 'nothing'}")


def reboot_guest(vm):
    """Returns once the agent of the next boot answers."""
    vm.agent.run("touch /tmp/old-boot")
    vm.agent.start("sh", "reboot -f")

    def is_back():
        with suppress(TimeoutError):
            return "old-boot" not in vm.agent.run("ls /tmp", timeout=2)

    wait_for(is_back, "the next boot")


def refusal(call, *arguments, **options):
    """QEMU's reason for refusing a call, without the socket's path before it."""
    with pytest.raises(specvm.CommandError) as refused:
        call(*arguments, **options)
    return str(refused.value).split(": ", 1)[1]


def journal_is_active(vm):
    return vm.qmp("query-speculation")["journal"]["state"] == "active"


def assert_kernel_is_healthy(vm):
    log = vm.agent.run("dmesg")
    for sign in ("BUG:", "Oops", "Kernel panic", "I/O error", "is not a head", "nobody cared"):
        assert sign not in log, log[-4000:]


def lag_of(agent):
    """Bounds on how far the guest's clock is behind, however long its answer takes."""
    before, seconds, after = time.time(), int(agent.run("date +%s")), time.time()
    return SimpleNamespace(least=before - seconds - 1, most=after - seconds)


def share_ram(vm):
    """That happens after ten idle seconds, or at once for a migration, even a failed one."""
    refusal(vm.qmp, "migrate", {"uri": f"file:{vm.folder}/missing/state"})
    assert not vm.status().memory.copy_on_write
