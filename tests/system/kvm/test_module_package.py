# SPDX-License-Identifier: GPL-2.0-or-later
"""The host module's package in Debian with systemd, installed by apt and built by DKMS."""

import pytest

from lab.guests import debian
from lab.guests.kernel import available_series, kernel
from lab.host import LabError, run
from lab.hosts.host_module import selftest
from lab.machines.machine import Machine

pytestmark = pytest.mark.own_host


def test_package_has_the_source_the_udev_rule_and_what_loads_it():
    files = run("dpkg-deb", "--contents", debian.dkms_package("kvm-module"))
    for name in ("dkms.conf", "Kbuild", "specvm-cow.h", "60-specvm-cow.rules", "specvm-cow.conf"):
        assert f"/{name}\n" in files


@pytest.mark.long
@pytest.mark.parametrize("series", available_series())
def test_module_is_loaded_at_boot_for_the_kvm_group_and_can_be_removed(tmp_path, series):
    headers = [f"linux-headers-{kernel(each).release}" for each in available_series()]
    image = debian.image_with(debian.dkms_package("kvm-module"), ["udev", *headers])
    machine = Machine(
        kernel_series=series,
        memory_mib=512,
        devices=[debian.root_disk(tmp_path, image)],
        files={"/usr/local/bin/selftest": selftest()},
        speculation=None,
    )
    with debian.boot_debian(machine) as vm:
        assert f"{kernel(series).release}, x86_64: installed" in vm.agent.run("dkms status")
        model = "udevadm settle; setpriv --reuid nobody --regid nogroup {} selftest model 1 300"
        assert vm.agent.run(model.format("--groups kvm")) == "model: ok"
        with pytest.raises(LabError, match="Permission denied"):
            vm.agent.run(model.format("--clear-groups"))

        vm.agent.run("dpkg --purge specvm-cow-dkms", timeout=900)
        assert not vm.agent.run("dkms status; find /lib/modules /usr/src -name 'specvm*'")
