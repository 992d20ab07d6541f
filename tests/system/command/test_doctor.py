# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm doctor`. test_cli_libvirt.py has it look at a real libvirtd."""

import json
import shutil

import pytest

from lab.machines.vm import qemu_binary
from specvm.doctor.host import examine_kernel
from tests.support.specvm_command import command

_SHMEM, _RELEASE = "sys/kernel/mm/transparent_hugepage/shmem_enabled", "proc/sys/kernel/osrelease"
_KVM = {"proc/cpuinfo": "flags: fpu vmx", "dev/kvm": ""}
_APPARMOR = {
    "sys/module/apparmor/parameters/enabled": "Y",
    "etc/apparmor.d/abstractions/libvirt-qemu": "",
}
_LABELLING = {"etc/libvirt/hooks/qemu.d/specvm-journal": "specvm label"}
_RULES = {"etc/apparmor.d/local/usr.sbin.libvirtd": "specvm", "etc/libvirt/hooks/qemu.d/specvm": ""}


def findings(tmp_path, *options):
    """libvirt is absent, which is an error."""
    done = command("doctor", "--json", "-c", f"qemu+unix:///system?socket={tmp_path}/no", *options)
    assert (done.returncode, done.stderr) == (1, "")
    return {each["check"]: each for each in json.loads(done.stdout)["findings"]}


def test_it_goes_on_after_an_error(tmp_path):
    (tmp_path / "claims").mkdir()
    found = findings(tmp_path, "--arbiter", tmp_path / "claims")
    levels = [found[check]["level"] for check in ("emulator", "firmware", "libvirt", "arbiter")]
    assert levels == ["ok", "ok", "error", "ok"]
    assert "Start libvirtd" in found["libvirt"]["fix"]
    assert not list((tmp_path / "claims").iterdir())
    assert findings(tmp_path, "--arbiter", tmp_path / "gone")["arbiter"]["level"] == "error"


@pytest.mark.parametrize(
    ("emulator", "words"),
    [("/no/such/qemu", "No such file"), ("/usr/bin/qemu-system-x86_64", "without speculation")],
)
def test_wrong_emulator(tmp_path, monkeypatch, emulator, words):
    monkeypatch.setenv("SPECVM_QEMU", emulator)
    found = findings(tmp_path)["emulator"]
    assert found["level"] == "error"
    assert words in found["message"]


def test_emulator_without_its_firmware(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("SPECVM_QEMU", shutil.copy(qemu_binary(), f"{tmp_path}/bin/specvm-qemu"))
    assert findings(tmp_path)["firmware"]["level"] == "error"


@pytest.mark.parametrize(
    ("files", "check", "level"),
    [
        ({}, "kvm", "warning"),
        ({"proc/cpuinfo": "flags: svm"}, "kvm", "warning"),
        (_KVM, "kvm", "ok"),
        (_KVM | {"sys/module/kvm_intel/parameters/ept": "N"}, "kvm", "error"),
        ({_SHMEM: "[never]", _RELEASE: "5.15.0-91-generic"}, "huge pages", "warning"),
        ({_SHMEM: "[never]", _RELEASE: "6.12.9+deb12-amd64"}, "huge pages", "ok"),
        ({_SHMEM: "[deny]", _RELEASE: "6.12.9+deb12-amd64"}, "huge pages", "warning"),
        ({"sys/fs/selinux/enforce": "1"}, "confinement", "warning"),
        ({"sys/fs/selinux/enforce": "1"} | _LABELLING, "confinement", "ok"),
        (_APPARMOR, "confinement", "error"),
        (_APPARMOR | _RULES, "confinement", "ok"),
    ],
)
def test_settings_of_the_kernel(tmp_path, files, check, level):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (found,) = (each for each in examine_kernel(tmp_path) if each.check == check)
    assert (found.level, found.fix is None) == (level, level == "ok")
