# SPDX-License-Identifier: GPL-2.0-or-later
"""What operators and the guest itself do to a protected VM."""

import pytest

from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import frozen, replication
from tests.support.guests.replicated import (
    Replicated,
    replicated_guest,
    replicated_machine,
    wait_link,
)
from tests.support.observe import refusal, run_state

pytestmark = pytest.mark.fresh(guest=replicated_guest)


def test_hotplug_migration_and_savevm_are_refused_on_both_sides(guest, tmp_path):
    commands = {
        "device_add": {"driver": "virtserialport", "id": "late"},
        "device_del": {"id": "port-port"},
        "migrate": {"uri": f"file:{tmp_path / 'state'}"},
    }
    standby = guest.pair.protect()
    for command, arguments in commands.items():
        assert "replica" in refusal(guest.vm.qmp, command, arguments), command
        assert refusal(standby.qmp, command, arguments), command
    for command in ("savevm during", "loadvm during"):
        assert "replica" in guest.vm.hmp(command)
    assert replication(guest.vm)["state"] == "protected"
    guest.write_note("unharmed")
    guest.fail_over()
    guest.assert_note("unharmed")
    guest.assert_healthy()

    guest.vm.qmp("device_add", commands["device_add"])
    guest.vm.qmp("device_del", {"id": "late"})
    guest.vm.wait_event("DEVICE_DELETED")


@pytest.mark.thorough
def test_guest_reboots_and_powers_off_while_protected(launch_cluster, tmp_path):
    pair = launch_cluster(replicated_machine(tmp_path))
    pair.protect()
    pair.primary.agent.run("touch /first-boot")
    pair.primary.agent.start("sh", "reboot -f")
    pair.primary.wait_event("RESET")
    # Killed in the firmware or the kernel's start: the standby goes on booting.
    assert replication(pair.primary)["state"] == "protected"
    pair.fail_over()
    standby = pair.protect()
    pair.primary.wait_booted()
    assert "first-boot" not in pair.primary.agent.run("ls /")
    guest = Replicated(pair)
    guest.fail_over()
    guest.assert_healthy()

    standby = pair.protect()
    with frozen(standby):
        guest.vm.agent.start("sh", "echo last words >/dev/ttyS0; poweroff -f")
        wait_for(lambda: "power-event" in guest.vm.status().waiting, "the guest to power off")
        assert "last words" not in guest.vm.console()
        assert guest.vm.process.poll() is None
    assert guest.vm.process.wait(PATIENCE) == 0
    assert "last words" in guest.vm.console()
    wait_link(standby, "closed")
    assert run_state(standby) == "inmigrate"


def test_standby_that_quits_is_no_failure(guest):
    guest.pair.protect().quit()
    guest.count(3)
    assert replication(guest.vm)["state"] == "off"
