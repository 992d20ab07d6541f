# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm journal`, given what a user has at hand: it loses nothing, and its advice leads out."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import specvm.journal
from lab.machines.devices import Args, Disk, create_image
from lab.machines.machine import Machine
from lab.machines.vm import StartError, start
from lab.storage import nbd
from tests.support.disk_checks import XSYNC, stock_io, wait_for_journal_file
from tests.support.specvm_command import assert_fails, command, output

HAS_THE_WRITE = "read -P 7 0 512"


def crash(image, format, **properties):
    """Returns the journal, which alone has a write."""
    drive = Args(["-drive", f"id=disk,if=virtio,format={format},file={image}"])
    properties |= {**XSYNC, "journal-size": 1 << 20, "x-eager-commit": True}
    with start(Machine(devices=[drive], speculation=properties)) as vm:
        vm.hmp('qemu-io disk "write -P 7 0 512"')
        vm.hmp("qemu-io disk flush")
        wait_for_journal_file(vm)
        vm.kill()
    return Path(properties.get("journal", f"{image}.specvm-journal"))


def follow_advice(refused, path=""):
    advice = re.search(r"specvm (journal recover .* --disk 0=[^\s']+)", refused.stderr)
    assert advice, refused.stderr
    output(*shlex.split(advice[1].rstrip(".").replace("PATH", str(path))))


@pytest.fixture
def image(tmp_path):
    (tmp_path / "my vm").mkdir()
    return create_image(tmp_path / "my vm" / "db", 1, "qcow2")


@pytest.mark.parametrize("format", ["raw", "qcow2"])
def test_no_other_image_takes_the_replay_while_the_real_one_waits(tmp_path, format):
    image, other = (create_image(tmp_path / name, 1, format) for name in ("db", "other"))
    journal = crash(image, format)
    for wrong in (other, shutil.copy2(image, tmp_path / "copy")):
        refused = command("journal", "recover", journal, "--disk", f"0={wrong}")
        assert_fails(refused, 1, str(image), "--overwrite")
    assert specvm.journal.inspect(journal).state == "undrained"

    specvm.journal.recover(journal, {0: str(other)}, overwrite=True)
    assert stock_io(other, format, HAS_THE_WRITE) == ""
    assert os.listxattr(image)


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
def test_a_clean_journal_clears_its_flag_in_an_image_without_marker(image, copy):
    journal = crash(image, "qcow2")
    flagged = copy(image, image.with_name("flagged"))
    specvm.journal.recover(journal)
    flagged.replace(image)
    said = output("journal", "recover", journal)
    assert (stock_io(image, "qcow2", "read 0 512"), os.listxattr(image)) == ("", [])
    assert "specvm journal recover IMAGE" in said


def test_a_clean_journal_clears_its_flag_on_a_remote_disk(tmp_path):
    image, address = create_image(tmp_path / "db", 1, "qcow2"), tmp_path / "nbd"
    uri, journal = f"nbd+unix://?socket={address}", tmp_path / "journal"
    journal.touch()
    os.truncate(image, 2 << 20)  # qcow2 cannot grow on NBD
    with nbd.serve(image, address, {}):
        crash(uri, "qcow2", journal=str(journal))
        flagged = image.read_bytes()
        specvm.journal.recover(journal)
    image.write_bytes(flagged)
    assert specvm.journal.recover(journal).state == "clean"
    with nbd.serve(image, address, {}):
        assert "specvm" in stock_io(uri, "qcow2", "read 0 512")
        specvm.journal.recover(journal)
        assert stock_io(uri, "qcow2", "read 0 512") == ""


def test_an_image_is_not_discarded_while_its_journal_can_be_recovered(image, tmp_path):
    journal = crash(image, "qcow2", journal=str(tmp_path / "a\\journal"))
    copy = shutil.copy2(image, tmp_path / "copy")
    specvm.journal.discard(copy)
    assert stock_io(copy, "qcow2", "read 0 512") == ""

    assert_fails(command("journal", "discard", image), 1, "journal recover", str(journal))
    moved = image.rename(tmp_path / "moved")
    assert_fails(command("journal", "discard", moved), 1, str(journal))
    moved.rename(image)
    specvm.journal.recover(image)
    assert stock_io(image, "qcow2", HAS_THE_WRITE) == ""


def test_an_image_leads_to_the_journal_that_was_copied_with_it(image, tmp_path):
    journal = crash(image, "qcow2")
    copy = shutil.copytree(image.parent, tmp_path / "copy") / image.name
    assert "Replayed 1 records" in output("journal", "recover", copy)
    assert stock_io(copy, "qcow2", HAS_THE_WRITE) == ""
    assert specvm.journal.inspect(journal).state == "undrained"


@pytest.mark.parametrize("given", ["journal", "image"])
def test_the_advice_for_a_renamed_image_recovers_it(image, tmp_path, given):
    journal = crash(image, "qcow2")
    new = image.rename(tmp_path / "new")
    follow_advice(command("journal", "recover", journal if given == "journal" else new), new)
    assert stock_io(new, "qcow2", HAS_THE_WRITE) == ""


def test_what_leads_to_no_writes_is_told_the_way_out(image, tmp_path):
    journal = crash(image, "qcow2")
    marked, bare = shutil.copy2(image, tmp_path / "a"), shutil.copyfile(image, tmp_path / "b")
    specvm.journal.recover(journal)
    assert_fails(command("journal", "recover", marked), 1, str(journal), "journal discard")
    assert_fails(command("journal", "recover", bare), 1, "journal=", "journal discard")
    assert_fails(command("journal", "recover", "web1"), 1, "virsh dumpxml")


def test_a_remote_disk_is_told_which_journal_to_name(tmp_path):
    image, address = create_image(tmp_path / "db", 1), tmp_path / "nbd"
    machine = Machine(devices=[Disk("disk", nbd.client_options(address), "raw")], speculation={})
    with (
        nbd.serve(image, address, {}),
        pytest.raises(StartError, match="must be the journal that it had"),
        start(machine),
    ):
        pass
