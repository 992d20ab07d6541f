# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest's package in Debian with systemd, installed by apt and used as its manual says."""

from dataclasses import replace

import pytest

import specvm
from lab.guests import guest_tools
from lab.guests.debian import boot_debian, root_disk
from lab.host import PATIENCE, REPOSITORY, LabError, run, wait_for
from lab.machines.machine import Machine
from lab.network.web import chain, web_server
from tests.support.disk_checks import XSYNC
from tests.support.guests.mounted import create_disks
from tests.support.observe import assert_kernel_is_healthy

FSTAB = """\
LABEL=root / xsync defaults 0 1
LABEL=ext4 /srv/ext4 xsync noatime 0 2
/dev/vdc /srv/xfs xsync defaults 0 0
"""


def test_package_has_the_drivers_source_and_what_starts_it():
    files = run("dpkg-deb", "--contents", guest_tools.package())
    for name in ("dkms.conf", "Kbuild", "specvm-abi.h", "80-specvm.rules", "specvm-agent.service"):
        assert f"/{name}\n" in files
    for name in ("specvm.h", "libspecvm.so.0.1.0", "libspecvm.3.gz", "libspecvm.pc"):
        assert f"/{name}\n" in files
    assert "dkms" in run("dpkg-deb", "--field", guest_tools.package(), "Depends")


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "fstab").write_text(FSTAB)
    disks = [root_disk(tmp_path, guest_tools.image()), *create_disks(tmp_path, ["ext4", "xfs"])]
    return Machine(
        memory_mib=1024,
        devices=[*disks, guest_tools.DEVICE],
        speculation=XSYNC,
        modules=["xfs"],
        files={"/etc/fstab": tmp_path / "fstab"},
        kernel_args=guest_tools.KERNEL_ARGS,
    )


@pytest.mark.long
@pytest.mark.guest
def test_boot_mounts_fstab_restarts_the_agent_and_powers_off(machine):
    with boot_debian(machine) as vm:
        assert "installed" in vm.agent.run("dkms status specvm")
        assert vm.qmp("query-speculation")["hints"]["state"] == "active"
        mounts = vm.agent.run("specvm-guest mounts").split()
        assert sorted(mounts) == ["/dev/vda", "/dev/vdb", "/dev/vdc"]
        assert "clean" in vm.agent.run("journalctl -b -u 'systemd-fsck@*'")

        vm.agent.run("systemctl kill --signal=KILL specvm-agent; echo kept >/srv/xfs/file")
        assert vm.agent.run("systemctl show --value -p NRestarts specvm-agent") == "1"
        with pytest.raises(LabError, match="First unmount"):
            vm.agent.run("dpkg --remove specvm-guest-tools")
        assert_kernel_is_healthy(vm)
        vm.agent.start("sh", "systemctl poweroff")
        assert vm.process.wait(PATIENCE) == 0


@pytest.mark.long
@pytest.mark.guest
def test_removal_leaves_nothing_running(machine, tmp_path):
    (tmp_path / "fstab").write_text("")
    with boot_debian(machine) as vm:
        vm.agent.run("dpkg --purge specvm-guest-tools", 3 * PATIENCE)
        wait_for(lambda: vm.qmp("query-speculation")["hints"]["state"] == "no-driver", "no driver")
        assert not vm.agent.run("dkms status; pgrep specvm; find /lib/modules -name 'specvm*'")


@pytest.mark.long
def test_the_group_builds_the_example_and_predicts_on_an_xsync_mount(machine):
    *disks, device = machine.devices
    machine = replace(
        machine,
        devices=[*disks, replace(device, predictions=True)],
        files={**machine.files, "/etc/chain.c": REPOSITORY / "examples/predict/chain.c"},
    )
    pages = chain("page", 10, "real")
    with boot_debian(machine) as vm, web_server(pages | {"/page/5": b"\nWRONG\n"}, 0.1) as web:
        vm.agent.run("cc -o /usr/bin/chain /etc/chain.c $(pkg-config --cflags --libs libspecvm)")
        with pytest.raises(LabError, match="Join the group specvm-predict"):
            vm.agent.run("runuser -u nobody chain /page/0")
        job = "runuser -u nobody -G specvm-predict chain /page/0 >/srv/ext4/out; cat /srv/ext4/out"
        with vm.resolve({"http": specvm.HttpCache([web.url])}):
            assert "WRONG" in vm.agent.run(job)
            web.pages |= pages
            assert vm.agent.run(job) == b"".join(pages.values()).decode().strip()
        assert vm.status().predictions.right
        assert_kernel_is_healthy(vm)
