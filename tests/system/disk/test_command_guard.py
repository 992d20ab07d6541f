# SPDX-License-Identifier: GPL-2.0-or-later
"""A monitor command that is not listed as harmless needs whole images."""

import re

import pytest

from lab.host import REPOSITORY
from lab.machines.devices import Args
from lab.machines.machine import Machine
from tests.support.observe import refusal

pytestmark = pytest.mark.quick

SOURCE = REPOSITORY / "qemu-patches/speculation/state/disk/commands.c"
REFUSED = "is open. Commit or fail it first"

# A command that a new QEMU brings belongs here, or in the lists of commands.c.
GUARDED_QMP = """
    block-commit block-dirty-bitmap-add block-dirty-bitmap-clear block-dirty-bitmap-disable
    block-dirty-bitmap-enable block-dirty-bitmap-merge block-dirty-bitmap-remove block-export-add
    block-stream block_resize blockdev-backup blockdev-change-medium blockdev-close-tray
    blockdev-insert-medium blockdev-mirror blockdev-open-tray blockdev-remove-medium
    blockdev-reopen blockdev-set-active blockdev-snapshot blockdev-snapshot-delete-internal-sync
    blockdev-snapshot-internal-sync blockdev-snapshot-sync change-backing-file drive-backup
    drive-mirror eject nbd-server-add transaction x-blockdev-amend x-blockdev-change
    x-blockdev-set-iothread
    cxl-add-dynamic-capacity cxl-inject-correctable-error cxl-inject-dram-event
    cxl-inject-general-media-event cxl-inject-memory-module-event cxl-inject-poison
    cxl-inject-uncorrectable-errors cxl-release-dynamic-capacity
    replay-break replay-delete-break replay-seek sev-inject-launch-secret
    xen-event-inject xen-event-list xen-load-devices-state xen-set-global-dirty-log
"""
GUARDED_HMP = """
    block_resize block_stream change commit drive_backup drive_del drive_mirror eject
    nbd_server_add nbd_server_start snapshot_blkdev snapshot_blkdev_internal
    snapshot_delete_blkdev_internal
    replay_break replay_delete_break replay_seek
    xen-event-inject xen-event-list
"""


def listed(table):
    body = SOURCE.read_text().split(f" {table}[] = {{")[1].split("};")[0]
    return set(re.findall(r'"([^"]+)"', body))


@pytest.fixture
def vm(launch):
    return launch(Machine(devices=[Args(["-S"])]), booted=False)


def test_a_qmp_command_that_nobody_listed_is_refused_in_a_speculation(vm):
    command, arguments = "xen-load-devices-state", {"filename": "/dev/null/state"}
    assert command not in SOURCE.read_text()
    with vm.speculate():
        assert REFUSED in refusal(vm.qmp, command, arguments)
    assert "/dev/null/state" in refusal(vm.qmp, command, arguments)


def test_an_hmp_command_that_nobody_listed_is_refused_in_a_speculation(vm):
    assert "replay_seek" not in SOURCE.read_text()
    with vm.speculate():
        assert REFUSED in vm.hmp("replay_seek 1")
        assert REFUSED not in vm.hmp("info replay")
    assert "replay must be enabled" in vm.hmp("replay_seek 1")


def test_every_qmp_command_is_known_to_be_harmless_or_guarded(vm):
    commands = {command["name"] for command in vm.qmp("query-commands")}
    assert listed("harmless_qmp") - commands == set()
    # The guard comes before the check of arguments, so none of these runs.
    with vm.speculate():
        guarded = {name for name in commands if REFUSED in refusal(vm.qmp, name, {"unknown": 1})}
    assert guarded == set(GUARDED_QMP.split())


def test_every_hmp_command_is_known_to_be_harmless_or_guarded(vm):
    commands = set(re.findall(r"^([a-z]\S*) (?:.*\n\[)*.*-- ", vm.hmp("help"), re.MULTILINE))
    assert commands ^ listed("harmless_hmp") == set(GUARDED_HMP.split())
