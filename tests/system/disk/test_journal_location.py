# SPDX-License-Identifier: GPL-2.0-or-later
"""Where the journal is, and how it and the images find each other."""

import shutil

import pytest

from lab.host import wait_for
from lab.machines.devices import Args, Disk, create_image, escape
from lab.machines.machine import Machine
from lab.machines.vm import StartError, start
from lab.storage.disk_rig import Drive
from tests.support.disk_checks import XSYNC, assert_same, crash

AWKWARD = "a, b=c 'd\" %s\\ é"


def test_the_journal_defaults_to_a_file_beside_the_first_writable_image(launch, tmp_path):
    images = [create_image(tmp_path / name, 1) for name in ("read-only", "first", "second")]
    disks = [Disk(path.name, path, node={"read-only": path == images[0]}) for path in images]
    vm = launch(Machine(devices=[*disks, Args(["-S"])]), booted=False)
    assert vm.status().journal.path == str(tmp_path / "first.specvm-journal")
    assert sorted(path.name for path in tmp_path.glob("*.specvm-*")) == [
        "first.specvm-journal",
        "first.specvm-marker",
        "second.specvm-marker",
    ]


def test_a_vm_without_writable_disks_needs_no_journal(launch, tmp_path):
    image = create_image(tmp_path / "image", 1)
    disk = Disk("disk", image, node={"read-only": True})
    vm = launch(Machine(devices=[disk], speculation=XSYNC), booted=False)
    vm.begin().fail()
    vm.begin().commit()
    assert vm.status().journal is None
    assert list(tmp_path.iterdir()) == [image]


def test_a_vm_with_only_remote_disks_is_told_to_name_a_journal(make_rig):
    rig = make_rig(Drive("nbd"), Drive("nbd"))
    rig.journal = None
    with pytest.raises(StartError, match="journal="), rig.run({}):
        pass


def test_drive_options_with_awkward_paths_are_covered(launch, tmp_path):
    image, journal = create_image(tmp_path / AWKWARD, 1), tmp_path / f"journal {AWKWARD}"
    drive = ["-drive", f"id=disk,if=virtio,format=raw,file={escape(image)}"]
    speculation = ["-object", f"speculation,id=spec,journal={escape(journal)}"]
    machine = Machine(devices=[Args([*drive, *speculation, "-S"])], speculation=None)
    vm = launch(machine, booted=False)
    assert vm.status().journal.path == str(journal)
    for pattern, outcome in [(1, "commit"), (2, "fail")]:
        attempt = vm.begin()
        vm.hmp(f'qemu-io disk "write -P {pattern} 0 512"')
        getattr(attempt, outcome)()
    vm.quit()
    assert image.read_bytes()[:513] == b"\1" * 512 + b"\0"


@pytest.mark.parametrize("by", ["start-up", "command"])
@pytest.mark.parametrize("transport", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_a_folder_can_be_moved_or_copied_after_a_crash(make_rig, transport, by):
    rig = make_rig(folder=AWKWARD)
    history = crash(rig)
    original = rig.folder
    rig.folder = original.with_name(f"elsewhere {AWKWARD}")
    transport(original, rig.folder)

    if by == "command":
        rig.recover()
        assert_same(rig.images(), history.state())
    else:
        assert_same(rig.disks_after_restart(), history.state())
    if original.exists():
        rig.folder = original
        assert_same(rig.images(), history.start)


def test_a_hot_plugged_disk_is_journalled_too(rig, storage):
    image = create_image(rig.folder / "late.img", 1)
    storage.settle()
    with start(rig.machine({}, Args(["-device", "virtio-scsi-pci", "-S"]))) as vm:
        vm.qmp("blockdev-add", {"driver": "file", "node-name": "late", "filename": str(image)})
        vm.qmp("device_add", {"driver": "scsi-hd", "id": "late-device", "drive": "late"})
        for pattern, outcome in [(1, "commit"), (2, "fail")]:
            attempt = vm.begin()
            vm.hmp(f'qemu-io -d late-device "write -P {pattern} 0 512"')
            getattr(attempt, outcome)()
        vm.qmp("device_del", {"id": "late-device"})
        vm.wait_event("DEVICE_DELETED")
        wait_for(lambda: image.read_bytes()[:512] == b"\1" * 512, "the write to reach the image")
        vm.quit()
    assert image.read_bytes()[:513] == b"\1" * 512 + b"\0"
