# SPDX-License-Identifier: GPL-2.0-or-later
"""A standby takes over what QEMU derives from the host or the medium."""

from dataclasses import replace

import pytest

from lab.host import PATIENCE
from lab.hosts.cluster import PATIENT_TIMEOUT_MS, wait_state
from lab.machines.devices import Args, Disk, Nic, create_image
from lab.machines.machine import Machine, uses_kvm
from lab.machines.saved import incoming
from specvm import ReplicationError
from tests.support.guests.replicated import assert_takeover_is_refused
from tests.support.observe import assert_kernel_is_healthy, refusal

BUSES = ("virtio", "scsi", "ide")
OLD_HOST = "qemu64,+rdrand,ucode-rev=1,phys-bits=38"
NEW_HOST = (
    "qemu64,+rdrand,+popcnt,+xsave,+xsaveopt,+avx,+smep,ucode-rev=2,phys-bits=39,"
    "stepping=9,model-id=Newer,xlevel=0x8000001e"
)
LEAVES = (0, 1, 7, 0xD, *range(0x80000000, 0x80000005), 0x80000008)
MICROCODE_MSR = 0x8B
# Linux caches what it has seen at boot, so ask the CPU and the disk themselves.
_READ = "dd iflag=skip_bytes count=1 2>&- if=/dev/cpu/0/{} bs={} skip={} | xxd -p"
LOOK = "; ".join(
    [
        *(_READ.format("cpuid", 16, leaf) for leaf in LEAVES),
        _READ.format("msr", 8, MICROCODE_MSR),
        "fdisk -l /dev/vda 2>&- | grep cylinders",
    ]
)


def machine(folder, cpu, disk_mib):
    folder.mkdir()
    disks = [
        Disk(bus, create_image(folder / bus, disk_mib, "qcow2"), "qcow2", bus) for bus in BUSES
    ]
    return Machine(
        type="pc",
        cpu=cpu,
        devices=disks,
        modules=["cpuid", "msr"],
        speculation={"journal-size": 16 << 20},
    )


def replicate(primary, standby):
    uri = standby.standby(f"unix:{standby.folder}/link")
    primary.qmp("speculation-replicate", {"uri": uri, "timeout-ms": PATIENT_TIMEOUT_MS})


def fail_over(primary, standby):
    replicate(primary, standby)
    wait_state(primary, "protected")
    primary.kill()
    standby.qmp("speculation-takeover")


def cylinders(vm):
    paths = (f"/machine/peripheral/{bus}-device" for bus in BUSES)
    return [vm.qmp("qom-get", {"path": path, "property": "cyls"}) for path in paths]


def test_guest_finds_the_same_machine_on_a_newer_host_and_grown_disks(launch, tmp_path):
    first = launch(machine(tmp_path / "first", OLD_HOST, 2048))
    for bus in BUSES:
        first.qmp("block_resize", {"node-name": bus, "size": 3 << 30})
    seen, geometry = first.agent.run(LOOK), cylinders(first)
    assert len(seen.splitlines()) == len(LEAVES) + 2

    second = launch(incoming(machine(tmp_path / "second", NEW_HOST, 3072)), booted=False)
    assert not set(cylinders(second)) & set(geometry)
    fail_over(first, second)
    assert (second.agent.run(LOOK), cylinders(second)) == (seen, geometry)

    # It has become the old machine, so the old host can take it back.
    third = launch(incoming(machine(tmp_path / "third", OLD_HOST, 3072)), booted=False)
    fail_over(second, third)
    assert (third.agent.run(LOOK), cylinders(third)) == (seen, geometry)
    assert_kernel_is_healthy(third)


@pytest.mark.thorough
def test_control_a_guest_that_boots_there_finds_another(launch, tmp_path):
    old = launch(machine(tmp_path / "old", OLD_HOST, 2048)).agent.run(LOOK)
    new = launch(machine(tmp_path / "new", NEW_HOST, 3072)).agent.run(LOOK)
    same = set(old.splitlines()) & set(new.splitlines())
    assert not same & set(old.splitlines()[-2:])
    assert len(same) <= 2, same


def paused(launch, *devices, **changes):
    return launch(Machine(devices=[Args(["-S"]), *devices], **changes), booted=False)


def waiting(launch, *devices, **changes):
    return launch(incoming(Machine(devices=devices, **changes)), booted=False)


def test_state_loads_although_the_tsc_frequencies_differ(launch):
    """Without scaling, KVM allows only the host's own, give or take a little."""
    probe = {"path": "/machine/unattached/device[0]", "property": "tsc-frequency"}
    own = paused(launch).qmp("qom-get", probe) if uses_kvm() else 2 * 10**9
    primary = paused(launch, cpu=f"qemu64,tsc-frequency={own}")
    standby = waiting(launch, cpu=f"qemu64,tsc-frequency={own + 10_000}")
    fail_over(primary, standby)
    assert standby.qmp("qom-get", probe) == own


def test_refused_primary_leaves_the_standby_as_it_was(launch):
    standby = waiting(launch, cpu="qemu64,+popcnt")
    assert "size of RAM" in refusal(replicate, paused(launch, cpu="qemu64", memory_mib=64), standby)
    fail_over(paused(launch, cpu="qemu64,+popcnt"), standby)


def test_backend_with_other_queues_is_refused(launch):
    nic = Nic("net", tap_queues=2, properties={"vectors": 10})
    primary, standby = paused(launch, nic), waiting(launch, replace(nic, tap_queues=4))
    assert "queues=4" in refusal(replicate, primary, standby)


def test_standby_whose_journal_could_not_take_an_epoch_is_refused(launch, tmp_path):
    def with_journal(gib):
        disk = Disk("disk", create_image(tmp_path / f"{gib}.img", 1))
        return Machine(devices=[disk, Args(["-S"])], speculation={"journal-size": gib << 30})

    primary = launch(with_journal(4), booted=False)
    small, large = (launch(incoming(with_journal(gib)), booted=False) for gib in (1, 8))
    assert "the journal's size" in refusal(replicate, primary, small)
    fail_over(primary, large)


def test_state_that_does_not_load_is_refused_while_the_primary_lives(launch):
    """Nothing but the state itself tells how many slots the hotplug controller has."""

    def slots(count):
        return Args(["-m", f"size=128M,slots={count},maxmem=4G"])

    primary, standby = paused(launch, slots(2)), waiting(launch, slots(3))
    uri = standby.standby(f"unix:{standby.folder}/link")
    with pytest.raises(ReplicationError, match="does not load"):
        primary.replicate(uri, on_loss="wait", link_timeout=PATIENCE)
    assert primary.status().replication.state == "off"
    assert_takeover_is_refused(standby)
    assert "Start QEMU again" in refusal(standby.standby, uri)
    fail_over(primary, waiting(launch, slots(2)))


def test_read_only_medium_must_be_the_same(launch, tmp_path):
    def cd(name, content):
        (tmp_path / name).write_bytes(content.ljust(1 << 16))
        drive = f"if=none,id=cd,media=cdrom,format=raw,file={tmp_path / name}"
        return Args(["-drive", drive, "-device", "ide-cd,id=tray,drive=cd"])

    primary = paused(launch, cd("ours", b"one"))
    assert "medium" in refusal(replicate, primary, waiting(launch, cd("other", b"two")))
    replicate(primary, waiting(launch, cd("copy", b"one")))
    change = {"id": "tray", "filename": str(tmp_path / "other"), "read-only-mode": "read-write"}
    assert "replicat" in refusal(primary.qmp, "blockdev-change-medium", change)


def test_cpu_with_enlightenments_takes_over_another_microcode(launch):
    """Under KVM the vCPUs are set up again, and re-enlightenment needs a known TSC frequency."""
    cpu = "qemu64,hv-vpindex,hv-time,hv-reenlightenment"
    probe = {"path": "/machine/unattached/device[0]", "property": "ucode-rev"}
    standby = waiting(launch, cpu=f"{cpu},ucode-rev=2")
    fail_over(paused(launch, cpu=f"{cpu},ucode-rev=1"), standby)
    assert standby.qmp("qom-get", probe) == 1
