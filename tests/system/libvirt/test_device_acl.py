# SPDX-License-Identifier: GPL-2.0-or-later
"""Asking for the host module: what QEMU says without it, and what libvirt is told."""

import pytest

from lab.hosts.libvirt_guest import define_guest
from lab.hosts.libvirt_host import libvirt_host
from lab.machines.machine import Machine
from lab.machines.vm import StartError
from lab.network.lan import network
from specvm.domains.device_acl import DEVICE, with_device
from tests.support.domains import complaint, enable, one_line_error

# The lab's hosts see this machine's /dev, in a mount namespace of their own. The old mounts
# must go, because libvirt would try to move them too.
OWN_DEVICES = """
    mkdir /run/dev
    mount -t tmpfs -o mode=755 dev /run/dev
    cd /dev
    cp -a --parents null full zero random urandom ptmx fd stdin stdout stderr net/tun /run/dev
    cp -a kvm /run/dev || mknod --mode=600 /run/dev/kvm c 1 3
    for folder in pts shm; do mkdir /run/dev/$folder; mount --bind $folder /run/dev/$folder; done
    cd /
    while mountpoint -q /dev; do umount --lazy /dev; done
    mount --rbind /run/dev /dev
"""


def test_qemu_says_how_to_install_the_absent_module(launch):
    class WithoutDevices:
        def plug(self, wiring):
            hide = 'test -e "$0" && mount --bind /proc/version "$0"; exec "$@"'
            wiring.launcher = ["unshare", "--mount", "--map-root-user", "sh", "-c", hide, DEVICE]

    with pytest.raises(StartError, match=r"cannot use /dev/specvm-cow.*leave the property out"):
        launch(Machine(speculation={"ram-backend": "module"}, devices=[WithoutDevices()]))


@pytest.mark.parametrize(
    "text",
    [
        '#cgroup_device_acl = [\n#    "/dev/specvm-cow"\n#]\nuser = "qemu"',
        'cgroup_device_acl=["/dev/kvm"]\n',
        '  cgroup_device_acl = [ # not ["/dev/specvm-cow"]\n "/dev/kvm", "/dev/specvm-cows" ]\n',
    ],
)
def test_device_is_listed_once_and_all_else_stays(text):
    changed = with_device(text)
    assert changed.count(f'\n    "{DEVICE}",') == 1
    assert '"/dev/kvm"' in changed
    assert with_device(changed) == changed
    remaining = iter(changed)
    assert all(character in remaining for character in text)


@pytest.mark.root
def test_enable_gets_the_device_into_the_domains_sandbox():
    """A null device stands for the module's here, and QEMU gets as far as its first ioctl."""
    with network() as net, libvirt_host(net.servers[0]) as host:
        host.stop_libvirtd()
        host.run("sh", "-ec", OWN_DEVICES)
        host.start_libvirtd()
        guest = define_guest(host, "web1")
        enable(guest)
        command = ("enable", "web1", "--ram-backend", "Module")
        assert "Install specvm-cow-dkms" in one_line_error(host, *command)
        assert "ram-backend" not in guest.xml()

        host.run("mknod", "--mode=666", DEVICE, "c", "1", "3")
        assert "Restart libvirtd" in host.specvm(*command)
        assert f"{DEVICE}: No such file" in complaint(guest.virsh, "start")
        host.stop_libvirtd()
        host.start_libvirtd()
        assert "Inappropriate ioctl" in complaint(guest.virsh, "start")
        assert "Restart" not in host.specvm(*command)
