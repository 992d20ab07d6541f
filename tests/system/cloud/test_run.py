# SPDX-License-Identifier: GPL-2.0-or-later
"""The life of a VM, with a real QEMU and a disk that has only a boot sector."""

import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import specvm
from lab.host import PATIENCE, run, wait_for
from specvm.cloud import process, start
from specvm.cloud.boot import await_agent
from specvm.cloud.folder import Folder
from tests.support.specvm_command import SPECVM, assert_fails, command, output
from tests.system.cloud.disks import GIVE_UP, boot_sector_disk

SMALL = ("--offline", "--tcg", "--memory", "256M", "--cpus", "1")


@pytest.fixture
def image(tmp_path):
    return boot_sector_disk(tmp_path / "my disk, v1.0.raw")


@pytest.fixture
def boot(vms, image, monkeypatch):
    """As `specvm.run`, but without the wait for an agent, which this guest lacks."""
    monkeypatch.setattr(start, "await_agent", lambda *_: None)
    return lambda image=image, **options: specvm.run(image, offline=True, tcg=True, **options)


def pid_of(vm):
    return process.find(Folder(vm.folder))


def ask(vm, request, **arguments):
    with process.connect(Folder(vm.folder)) as monitor:
        return monitor.execute(request, arguments)


def test_running_it_again_gives_the_same_vm(boot, vms):
    vm = boot(memory=300 << 20, cpus=1)
    first, id = pid_of(vm), ask(vm, "query-uuid")
    assert vm.folder == vms / "my-disk-v1.0"
    assert (boot(), boot(cpus=1), pid_of(vm)) == (vm, vm, first)
    with pytest.raises(specvm.Error, match="runs with other settings"):
        boot(cpus=3)
    assert pid_of(vm) == first

    assert specvm.stop(vm.domain, timeout=0) is False
    assert pid_of(vm) is None
    with pytest.raises(specvm.Error, match="cannot shrink"):
        boot(disk_size=1 << 30)
    assert boot(cpus=3, disk_size=30 << 30) == vm
    assert (ask(vm, "query-uuid"), len(ask(vm, "query-cpus-fast"))) == (id, 3)
    assert ask(vm, "query-memory-size-summary")["base-memory"] == 300 << 20
    assert 30 << 30 in [
        each["inserted"]["image"]["virtual-size"] for each in ask(vm, "query-block")
    ]

    os.kill(crashed := pid_of(vm), signal.SIGKILL)
    wait_for(lambda: process.has_ended(crashed, 0), "QEMU's end")
    assert ask(boot(), "query-uuid") == id


def test_image_may_move_but_not_change(boot, image, tmp_path):
    vm = boot(name="web")
    specvm.stop(vm.domain, timeout=0)
    moved = Path(shutil.copy(image, tmp_path / "moved"))
    image.unlink()
    assert boot(moved, name="web") == vm
    specvm.stop(vm.domain, timeout=0)
    boot_sector_disk(moved, GIVE_UP)
    with pytest.raises(specvm.Error, match="made from another image"):
        boot(moved, name="web")
    assert (vm.folder / "disk.qcow2").exists()


def test_state_is_private_and_ports_are_on_loopback(boot):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(specvm.Error, match=f"{port}: Address already in use"):
            boot(forward=[f"{port}:80"])
    vm = boot(forward=[f"{port}:80", f"{port}:53/udp"])
    sockets = run("ss", "--listening", "--tcp", "--udp", "--numeric", "--processes").splitlines()
    ours = [line.split()[4] for line in sockets if f"pid={pid_of(vm)}," in line]
    ssh = dict(line.split(" ", 1) for line in run("ssh", "-G", *vm.ssh[1:]).splitlines())
    assert sorted(ours) == sorted(f"127.0.0.1:{each}" for each in (port, port, ssh["port"]))
    assert vm.folder.stat().st_mode & 0o777 == 0o700


def test_stop_waits_for_a_decision_but_not_for_a_busy_socket(boot, image):
    vm = boot()
    with specvm.connect(vm.domain) as client:
        client.begin()
        assert json.loads(output("status", "--json", Path(vm.domain).with_name("qmp2.sock")))[
            "open"
        ]
        assert_fails(command("stop", vm.domain), 1, "speculation 1 is open")
        qemu = pid_of(vm)
        assert output("stop", vm.domain, "--remove") == ""
    assert process.has_ended(qemu, 0)
    assert (vm.folder.exists(), Path(vm.domain).parent.is_symlink()) == (False, False)
    assert image.exists()


@pytest.mark.thorough_cases("uefi")
@pytest.mark.parametrize("uefi", [False, True], ids=["bios", "uefi"])
def test_points_outlast_a_stop_and_forks_a_removal(boot, vms, uefi):
    def disk(domain, request):
        line = f'qemu-io -d /machine/peripheral/root/virtio-backend "{request} 1M 4k"'
        with specvm.connect(domain) as client:
            client.qmp("human-monitor-command", {"command-line": line})

    def exported(domain):
        point = output("keep", domain).strip()
        output("export", domain, point, copy := vms.parent / f"{point}.qcow2")
        return run("qemu-io", "-c", "read -v 1M 1", copy).split()[1]

    vm = boot(memory=256 << 20, cpus=1, disk_size=1 << 30, uefi=uefi)
    disk(vm.domain, "write -P 0x11")
    output("keep", vm.domain, "first")
    disk(vm.domain, "write -P 0x22")
    specvm.stop(vm.domain, timeout=0)
    boot()
    output("rewind", vm.domain, "first")
    assert exported(vm.domain) == "11"
    output("undo", vm.domain)
    assert exported(vm.domain) == "22"

    fork = output("fork", vm.domain, "--from", "first").strip()
    try:
        output("stop", vm.domain, "--remove")
        assert list(vms.iterdir()) == []
        assert exported(fork) == "11"
    finally:
        output("stop", fork)
    assert not Path(fork).parent.exists()


def test_vm_is_found_after_its_short_link_is_gone(boot):
    vm = boot()
    Path(vm.domain).parent.unlink()
    specvm.stop(vm.domain, remove=True)
    assert not vm.folder.exists()


def test_stop_leaves_other_folders_alone(vms, tmp_path):
    (tmp_path / "qmp.sock").touch()
    assert_fails(command("stop", tmp_path / "qmp.sock", "--remove"), 1, "nor a VM of 'specvm run'")
    assert (tmp_path / "qmp.sock").exists()


def test_failed_boot_shows_the_console_and_leaves_no_vm(vms, tmp_path):
    done = command("run", boot_sector_disk(tmp_path / "bad.raw", GIVE_UP), *SMALL)
    *before, last = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert "the BIOS found nothing to boot" in last
    assert any(line.startswith("  | No bootable device") for line in before)
    assert "\x1b" not in done.stderr
    assert {each.name for each in (vms / "bad").iterdir()} == {"vm.json", "console.log", "qemu.log"}


@pytest.mark.thorough
def test_uefi_without_anything_to_boot_suggests_the_bios(vms, image):
    with pytest.raises(specvm.BootError, match=r"UEFI found nothing to boot.*--bios"):
        specvm.run(image, offline=True, tcg=True, uefi=True)


def test_login_prompt_without_cloud_init_is_named(boot, monkeypatch):
    folder = Folder(boot().folder)
    folder.console.unlink()
    folder.console.write_text("Debian GNU/Linux\r\n\x1b[0m\alocalhost login: ")
    monkeypatch.setattr("specvm.cloud.boot._GRACE", 0)
    with pytest.raises(specvm.BootError, match="without cloud-init") as failure:
        await_agent(folder, PATIENCE, print)
    assert failure.value.console == ("Debian GNU/Linux", "localhost login:")


def test_silent_guest_is_given_up_at_the_timeout(vms, image):
    with pytest.raises(specvm.BootError, match="did not start in"):
        specvm.run(image, offline=True, tcg=True, timeout=0)
    assert list(vms.glob("*/disk.qcow2")) == []


def test_interrupted_first_boot_leaves_no_qemu(vms, image):
    words = [SPECVM, "run", image, "--name", "web", *SMALL]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as running:
        assert "created web" in running.stderr.readline()
        qemu = process.find(Folder(vms / "web"))
        running.terminate()
        assert running.wait() == 130
    assert process.has_ended(qemu, 0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--name=../up", "as a name"),
        ("--memory=2048", "like 2G"),
        ("--cpus=0", "1 to 255"),
        ("--forward=0.0.0.0:8080:80", "127.0.0.1 only"),
        ("--forward=70000:80", "8080:80"),
    ],
)
def test_bad_option_is_refused_before_anything_is_made(vms, image, option, words):
    assert_fails(command("run", image, *SMALL, option), 2, words)
    assert not vms.exists()
