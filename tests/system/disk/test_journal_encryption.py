# SPDX-License-Identifier: GPL-2.0-or-later
"""The journal shows no more of an encrypted disk than its image does."""

import json

import pytest

from lab.host import wait_for
from lab.machines.devices import Args, Disk, create_image
from lab.machines.machine import Machine
from lab.machines.vm import StartError
from lab.storage.luks import create_encrypted_image, secret_object
from tests.support.disk_checks import MIB, XSYNC
from tests.support.specvm_command import output

PASSPHRASE = "open sesame"
LUKS = {"key-secret": "key"}
NODES = {"raw": {}, "luks": LUKS, "qcow2": {"encrypt": {"format": "luks", **LUKS}}}
# Odd places and lengths, so that no piece starts at a block of the cipher.
WRITTEN = ["0x41 1001 30000", "0x42 5003 77"]
EXPECTED = ["0x41 1001 4002", "0x42 5003 77", "0x41 5080 25921"]


class Encrypted:
    def __init__(self, launch, folder, format):
        self.launch, self.format, self.passphrase = launch, format, PASSPHRASE
        self.image, self.journal = folder / "image", folder / "image.specvm-journal"
        if format == "raw":
            create_image(self.image, 1)
        else:
            create_encrypted_image(self.image, 1, format, PASSPHRASE)

    def start(self):
        disk = Disk("disk", self.image, self.format, node=NODES[self.format])
        properties = {**XSYNC, "journal-size": 2 * MIB}
        devices = [Args([*secret_object(self.passphrase), "-S"]), disk]
        self.vm = self.launch(Machine(devices=devices, speculation=properties), booted=False)

    def io(self, command):
        self.vm.hmp(f'qemu-io -d disk-device/virtio-backend "{command}"')

    def write(self):
        for write in WRITTEN:
            self.io(f"write -P {write}")
        self.io("flush")
        wait_for(lambda: not self.vm.qmp("query-speculation")["journal"]["pending-bytes"], "a sync")

    def holds(self, reads):
        """qemu-io reports on QEMU's own output, which is buffered until its end."""
        for read in reads:
            self.io(f"read -P {read}")
        self.vm.quit()
        log = self.vm.qemu_output()
        assert log.count("read ") >= len(reads)
        return "verification failed" not in log


@pytest.mark.parametrize(("format", "plain"), [("luks", False), ("qcow2", False), ("raw", True)])
def test_the_journal_holds_no_plain_text_and_recovers(launch, tmp_path, format, plain):
    disk = Encrypted(launch, tmp_path, format)
    disk.start()
    disk.write()
    disk.vm.kill()
    assert (b"A" * 16 in disk.journal.read_bytes()) == plain
    (listed,) = json.loads(output("journal", "inspect", disk.journal, "--json"))["disks"]
    assert (listed["records"], listed["encrypted"]) == (2, not plain)

    disk.start()
    assert disk.holds(EXPECTED)
    disk.start()
    assert not disk.holds(["0x41 5003 77"])


def test_reads_and_write_back_see_through_the_encryption(launch, tmp_path):
    disk = Encrypted(launch, tmp_path, "luks")
    disk.start()
    disk.write()
    assert disk.holds(EXPECTED)
    disk.start()
    assert disk.holds(EXPECTED)


def test_the_same_data_never_looks_the_same(launch, tmp_path):
    disk = Encrypted(launch, tmp_path, "luks")
    blocks = []
    for _ in range(2):
        disk.start()
        disk.write()
        data = disk.journal.read_bytes()[257 << 10 :][:16384]
        blocks += [data[at : at + 16] for at in range(0, len(data), 16)]
        disk.vm.quit()
    assert len(set(blocks)) == len(blocks)


def test_plain_text_that_an_earlier_session_left_is_dropped(launch, tmp_path):
    plain = Encrypted(launch, tmp_path, "raw")
    plain.start()
    plain.write()
    plain.vm.quit()
    assert b"A" * 16 in plain.journal.read_bytes()
    Encrypted(launch, tmp_path, "luks").start()
    assert b"A" * 16 not in plain.journal.read_bytes()


def test_an_image_with_another_key_is_refused(launch, tmp_path):
    disk = Encrypted(launch, tmp_path, "luks")
    disk.start()
    disk.write()
    disk.vm.kill()
    disk.passphrase = "another"
    create_encrypted_image(tmp_path / "other", 1, "luks", disk.passphrase).replace(disk.image)
    with pytest.raises(StartError, match="another key"):
        disk.start()
