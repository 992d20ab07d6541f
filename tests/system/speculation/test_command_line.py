# SPDX-License-Identifier: GPL-2.0-or-later
"""The object is all that a command line needs, however the rest is written."""

import pytest

from lab.guests.service import Service
from lab.machines.devices import Args, Serial, escape
from lab.machines.machine import Machine
from lab.machines.vm import qemu_binary
from lab.network.lines import Lines
from tests.support.observe import assert_held

OBJECT = Args(["-object", "speculation,id=spec,allow=agent,allow=free"])


def assert_speculates(vm, service, channel):
    """RAM rolls back, and the service's channel is gated."""
    vm.agent.call("hold", 32)
    memory = vm.agent.call("digest")
    assert service.outside.ask("add") == "1"
    with vm.speculate() as attempt:
        vm.agent.call("dirty", 8000)
        assert vm.agent.call("digest") != memory
        service.deliver("add")
        assert_held(vm, channel, service.outside)
        attempt.fail()
    assert vm.agent.call("digest") == memory
    assert service.outside.receive() == "2"


@pytest.mark.parametrize(
    "memory",
    [
        "-object memory-backend-ram,id=pc.ram,size=192M -machine memory-backend=pc.ram",
        "-object memory-backend-ram,id=a,size=96M -numa node,memdev=a "
        "-object memory-backend-ram,id=b,size=96M -numa node,memdev=b",
    ],
    ids=["libvirt", "numa"],
)
@pytest.mark.thorough_cases("numa")
def test_object_that_comes_last_covers_ram_backends_and_devices_before_it(launch, memory):
    devices = [Args(memory.split()), Serial("uart"), Serial("free"), OBJECT]
    vm = launch(Machine(devices=devices, speculation=None))
    assert {each.name for each in vm.status().channels if each.allow} == {"agent", "free"}
    assert_speculates(vm, Service(vm, "/dev/ttyS1", "uart"), "uart")


@pytest.mark.parametrize(
    "network",
    ["-nic user,model=virtio-net-pci,OPTIONS", "-net nic,model=virtio-net-pci -net user,OPTIONS"],
    ids=["nic", "hub"],
)
@pytest.mark.thorough_cases("hub")
def test_shorthand_options_are_gated(launch, tmp_path, network):
    args = network.replace("OPTIONS", "restrict=on,hostfwd=tcp:127.0.0.1:0-:7000").split()
    args += ["-serial", "none", "-serial", f"unix:{escape(tmp_path / 'uart')},server=on,wait=off"]
    vm = launch(Machine(devices=[Args(args, ["virtio_net"])]))
    vm.agent.run("ifconfig eth0 10.0.2.15 up")
    (nic,) = (each.name for each in vm.status().channels if each.kind == "net")
    assert_speculates(vm, Service(vm, 7000), nic)

    uart = Lines.unix(tmp_path / "uart")
    with vm.speculate():
        vm.agent.run("echo held >/dev/ttyS1")
        assert_held(vm, "serial1", uart)
    assert uart.receive() == "held\r"
    uart.close()


@pytest.mark.thorough
def test_firmware_is_found_through_a_symlink(launch, tmp_path):
    link = tmp_path / "a folder" / "qemu-system-x86_64"
    link.parent.mkdir()
    link.symlink_to(qemu_binary().absolute())
    roms = Args(["-device", "VGA", "-device", "virtio-net-pci"])
    vm = launch(Machine(devices=[roms]), qemu=link)
    assert vm.agent.run("uname") == "Linux"
