# SPDX-License-Identifier: GPL-2.0-or-later
"""What cannot be gated or rolled back is refused by name, at start and at hotplug."""

import shlex
from dataclasses import replace

import pytest

from lab.machines.devices import Args, escape
from lab.machines.vm import StartError
from lab.qtest.guest import BareMachine
from tests.support.observe import refusal, run_state

SOCKET = "-chardev socket,id=peer,path=FOLDER/peer,server=on,wait=off"
RAM = "id=ram,size=64M"
NVME = "-blockdev null-co,node-name=disk -device nvme,serial=1"

# The name that the refusal must give, and the arguments. QEMU starts with these when it
# has no speculation object.
WORKING = {
    "qxl": ("qxl", "-device qxl-vga"),
    "cirrus": ("cirrus", "-device cirrus-vga"),
    "sound": ("es1370", "-audiodev none,id=audio -device ES1370,audiodev=audio"),
    "speaker": ("pcspk", "-audiodev none,id=audio -M pcspk-audiodev=audio"),
    "vnc-clipboard": (
        "qemu-vdagent",
        "-chardev qemu-vdagent,id=clip -device virtio-serial -device virtserialport,chardev=clip",
    ),
    "usb-redir": ("usb-redir", f"{SOCKET} -device qemu-xhci -device usb-redir,chardev=peer"),
    "ivshmem": (
        "ivshmem",
        "-object memory-backend-ram,id=ram,size=1M -device ivshmem-plain,memdev=ram",
    ),
    "shared-ram": ("share", f"-object memory-backend-memfd,{RAM},share=on -M memory-backend=ram"),
    "file-ram": (
        "'ram' is backed by a file",
        f"-object memory-backend-file,{RAM},mem-path=FOLDER/ram -M memory-backend=ram",
    ),
    "mem-path": ("mem", "-mem-path FOLDER/ram"),
    "nvdimm": (
        "nvdimm",
        f"-M nvdimm=on -m slots=1,maxmem=1G -object memory-backend-ram,{RAM} "
        "-device nvdimm,memdev=ram",
    ),
    "nvme-cmb": ("cmb_size_mb", f"{NVME},cmb_size_mb=1"),
    "nvme-pmr": ("pmrdev", f"-object memory-backend-ram,{RAM} {NVME},pmrdev=ram"),
    "nvme-ioeventfd": ("ioeventfd", f"{NVME},ioeventfd=on"),
    "nvme-subsys": ("subsys", f"-device nvme-subsys,id=s {NVME},subsys=s"),
    "nvme-sriov": (
        "sr-iov",
        f"-device nvme-subsys,id=s {NVME},subsys=s,"
        "sriov_max_vfs=1,sriov_vq_flexible=2,sriov_vi_flexible=1",
    ),
    "nvme-zones": ("zoned", f"{NVME} -device nvme-ns,drive=disk,zoned=on"),
    "nvme-fdp": ("fdp", "-device nvme-subsys,id=s,fdp=on,fdp.nruh=1"),
}

# These would need hardware or a daemon. They are given none, as the refusal comes first.
NEEDY_DEVICES = [
    "vfio-pci",
    "vhost-user-blk-pci",
    "vhost-user-fs-pci",
    "vhost-user-vsock-pci",
    "vhost-vsock-pci",
    "virtio-input-host-pci",
]


def stopped_machine(args="", folder="", **options):
    words = [word.replace("FOLDER", escape(folder)) for word in shlex.split(args)]
    return BareMachine(devices=[Args(["-S", *words])], **options)


def complaint(launch, machine):
    """QEMU's error message, without the program's name and the option that it quotes."""
    with pytest.raises(StartError) as failure:
        launch(machine, booted=False)
    assert failure.value.status == 1
    return failure.value.output.split(": ", 1)[1].lower()


def assert_names(message, name):
    assert name in message
    assert "speculation" in message or "gate" in message


@pytest.mark.quick
@pytest.mark.parametrize("case", WORKING)
def test_ungated_way_out_is_refused_at_start(launch, tmp_path, case):
    name, args = WORKING[case]
    machine = stopped_machine(args, tmp_path)
    assert_names(complaint(launch, machine), name)
    assert run_state(launch(replace(machine, speculation=None), booted=False)) == "prelaunch"


@pytest.mark.parametrize("driver", NEEDY_DEVICES)
def test_passthrough_device_is_refused_at_start(launch, driver):
    machine = stopped_machine(f"-device {driver}")
    assert_names(complaint(launch, machine), driver)
    assert "speculation" not in complaint(launch, replace(machine, speculation=None))


def test_passthrough_tpm_is_refused_before_it_is_opened(launch, tmp_path):
    machine = stopped_machine("-tpmdev passthrough,id=tpm,path=FOLDER/none", tmp_path)
    assert_names(complaint(launch, machine), "'passthrough' is real hardware")
    assert "speculation" not in complaint(launch, replace(machine, speculation=None))


def test_vhost_user_netdev_is_refused_without_waiting_for_its_daemon(launch, tmp_path):
    args = f"{SOCKET} -netdev vhost-user,id=net,chardev=peer -device virtio-net-pci,netdev=net"
    assert_names(complaint(launch, stopped_machine(args, tmp_path)), "vhost-user")


def test_same_are_refused_at_hotplug(launch, tmp_path):
    vm = launch(stopped_machine(f"{SOCKET} -device qemu-xhci", tmp_path, type="pc"), booted=False)
    pluggable = [driver for driver in NEEDY_DEVICES if "pci" in driver]
    for driver in [*pluggable, "usb-redir", "usb-audio", "ivshmem-plain"]:
        assert_names(refusal(vm.qmp, "device_add", {"driver": driver}), driver)
    netdev = {"type": "vhost-user", "id": "net", "chardev": "peer"}
    assert_names(refusal(vm.qmp, "netdev_add", netdev), "vhost-user")

    for driver in ("virtio-rng-pci", "usb-tablet"):
        vm.qmp("device_add", {"driver": driver})
    vm.begin().fail()


def test_shared_ram_is_accepted_with_rollback_off(launch, tmp_path):
    machine = stopped_machine(WORKING["file-ram"][1], tmp_path, speculation={"rollback": False})
    assert run_state(launch(machine, booted=False)) == "prelaunch"


def test_unknown_name_in_allow_is_an_error_at_start(launch):
    assert "agnet" in complaint(launch, stopped_machine(speculation={"allow": ["agnet"]}))


def test_second_object_is_refused(launch):
    assert "speculation" in complaint(launch, stopped_machine("-object speculation,id=second"))


def test_object_can_be_neither_added_nor_removed_later(launch):
    without = launch(stopped_machine(speculation=None), booted=False)
    assert "command line" in refusal(
        without.qmp, "object-add", {"qom-type": "speculation", "id": "s"}
    )

    vm = launch(stopped_machine(), booted=False)
    assert refusal(vm.qmp, "object-del", {"id": "spec"})
    assert refusal(
        vm.qmp, "qom-set", {"path": "/objects/spec", "property": "rollback", "value": False}
    )
    vm.begin().commit()
