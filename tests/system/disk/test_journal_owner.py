# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm journal`, run by root, has the rights of the journal's owner and no others."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from lab.machines.devices import Args, create_image
from lab.machines.machine import Machine
from lab.machines.vm import qemu_binary, start
from specvm.ownership import only_root_can_change
from tests.support.disk_checks import wait_for_journal_file
from tests.support.specvm_command import assert_fails, command, output

pytestmark = pytest.mark.root

OWNER, STRANGER = 64060, 64061
WRITTEN, BLANK = b"\7" * 512, bytes(512)


class Crashed:
    """OWNER's folder with a journal, which has a write for an image in a folder of root's."""

    def __init__(self, top):
        self.home, images = top / "home", top / "images"
        for folder in (self.home, images):
            folder.mkdir()
        self.journal, self.image = self.home / "journal", create_image(images / "disk", 1)
        self.marker = Path(f"{self.image}.specvm-marker")
        drive = Args(["-drive", f"id=disk,if=virtio,format=raw,file={self.image}"])
        properties = {"journal": str(self.journal), "journal-size": 1 << 20, "xsync": True}
        properties["x-eager-commit"] = True
        with start(Machine(devices=[drive], speculation=properties)) as vm:
            vm.hmp('qemu-io disk "write -P 7 0 512"')
            vm.hmp("qemu-io disk flush")
            wait_for_journal_file(vm)
            vm.kill()
        assert self.sector() == BLANK
        for path in (self.home, self.journal, self.marker):
            os.chown(path, OWNER, OWNER)

    def sector(self):
        return self.image.read_bytes()[:512]


@pytest.fixture
def crashed():
    """Other users cannot get into tmp_path."""
    with tempfile.TemporaryDirectory(prefix="specvm-owner-") as top:
        Path(top).chmod(0o755)
        yield Crashed(Path(top))


def test_an_image_that_the_owner_may_not_write_is_left_alone(crashed):
    # Root's group is no more the owner's than root is.
    crashed.image.chmod(0o660)
    os.chown(crashed.journal, OWNER, 0)
    refused = command("journal", "recover", crashed.journal)
    assert_fails(refused, 1, "Permission denied", f"user {OWNER}", "--disk")
    assert crashed.sector() == BLANK

    os.chown(crashed.image, OWNER, OWNER)
    output("journal", "recover", crashed.journal)
    assert crashed.sector() == WRITTEN


def test_an_image_that_root_names_is_lent_and_taken_back(crashed):
    link = crashed.home / "link"
    link.symlink_to(crashed.image)
    os.lchown(link, OWNER, OWNER)
    refused = command("journal", "recover", crashed.journal, "--disk", f"0={link}")
    assert_fails(refused, 1, "Permission denied")

    output("journal", "recover", crashed.journal, "--disk", f"0={crashed.image}")
    assert (crashed.sector(), crashed.image.owner()) == (WRITTEN, "root")
    assert "nothing to replay" in output("journal", "recover", crashed.journal)


def test_an_image_that_names_its_journal_gives_that_no_rights(crashed):
    refused = command("journal", "recover", crashed.image)
    assert_fails(refused, 1, "Permission denied", f"{crashed.journal} --disk")
    lending = command("journal", "recover", crashed.image, "--disk", f"0={crashed.image}")
    assert_fails(lending, 1, f"{crashed.journal} --disk")
    assert crashed.sector() == BLANK

    os.chown(crashed.image, OWNER, OWNER)
    output("journal", "recover", crashed.image)
    assert crashed.sector() == WRITTEN


@pytest.mark.parametrize("verb", ["inspect", "recover", "discard"])
def test_a_journal_that_another_user_could_swap_is_refused(crashed, verb):
    os.chown(crashed.journal, 0, 0)
    assert_fails(command("journal", verb, crashed.journal), 1, str(crashed.home), "chown")

    os.chown(crashed.journal, OWNER, OWNER)
    link = crashed.home.with_name("link")
    link.symlink_to(crashed.journal)
    os.lchown(link, STRANGER, STRANGER)
    assert_fails(command("journal", verb, link), 1, str(link), f"user {STRANGER}")
    assert crashed.sector() == BLANK

    os.lchown(link, 0, 0)
    assert "undrained" in output("journal", "inspect", link)


def test_a_journal_of_roots_that_others_can_write_is_refused(crashed):
    os.chown(crashed.home, 0, 0)
    os.chown(crashed.journal, 0, OWNER)
    crashed.journal.chmod(0o660)
    assert_fails(command("journal", "recover", crashed.journal), 1, "others can change", "chown")
    assert crashed.sector() == BLANK

    crashed.journal.chmod(0o640)
    output("journal", "recover", crashed.journal)
    assert crashed.sector() == WRITTEN


def test_the_owner_need_not_be_able_to_reach_the_emulator(crashed, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECVM_QEMU", shutil.copy(qemu_binary(), tmp_path))
    assert "undrained" in output("journal", "inspect", crashed.journal)


def test_no_user_can_change_what_root_runs_as_a_hook(monkeypatch):
    monkeypatch.setenv("SUDO_UID", str(OWNER))
    with tempfile.TemporaryDirectory() as top:
        program = Path(top) / "specvm"
        program.touch(0o755)
        assert only_root_can_change(program)
        for path in (program, program.parent):
            os.chown(path, OWNER, -1)
            assert not only_root_can_change(program)
            os.chown(path, 0, -1)
        program.chmod(0o777)
        assert not only_root_can_change(program)
