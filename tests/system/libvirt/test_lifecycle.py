# SPDX-License-Identifier: GPL-2.0-or-later
"""The table in docs/libvirt.md: each of virsh's operations works, or is refused by name."""

import subprocess
from contextlib import closing, suppress

import pytest

import specvm
from lab.host import PATIENCE, wait_for
from lab.hosts.libvirt_guest import define_guest
from lab.hosts.libvirt_host import IMAGES
from tests.support.domains import (
    assert_rollback_works,
    complaint,
    enable,
    next_outcome,
    read_disk,
    read_image,
    write_disk,
)
from tests.support.observe import (
    assert_waits_for,
    open_ids,
    reboot_guest,
    run_state,
    wait_until_waiting,
)

MODES = {
    "xsync": {"xsync": True},
    "plain": {},
    "xsync-alone": {"xsync": True, "rollback": False},
}
SPARE_MAC = "52:54:00:00:00:77"
SPARE_SLOTS = "<controller type='pci' index='6' model='pcie-root-port'/>"  # and those below it


def modes(*more_in_make_test):
    everyday = ("xsync", *more_in_make_test)
    chosen = [pytest.param(m, marks=() if m in everyday else pytest.mark.long) for m in MODES]
    return pytest.mark.parametrize("mode", chosen)


@pytest.fixture(scope="module")
def kept_domain(kept_libvirt):
    guest = define_guest(kept_libvirt, "kept", devices=SPARE_SLOTS)
    guest.mode = None
    yield guest
    guest.remove()


@pytest.fixture
def mode():
    return "xsync"


@pytest.fixture
def domain(libvirt, kept_domain, mode):
    """A booted guest in that mode, which is the last test's if that still runs."""
    guest = kept_domain
    if guest.mode != mode or guest.state() != "running":
        libvirt.attempt("virsh", "destroy", guest.name)
        enable(guest, **{"xsync": False, "rollback": True} | MODES[mode])
        guest.start()
        guest.mode = mode
    return guest


@pytest.fixture
def vm(domain):
    with domain.connect() as vm:
        yield vm


def assert_mode_works(guest):
    if MODES[guest.mode].get("rollback", True):
        assert_rollback_works(guest)
    with guest.connect() as vm:
        before = vm.status().journal.early_flushes
        write_disk(guest)
        assert (vm.status().journal.early_flushes > before) == ("xsync" in guest.mode)


def boot_id(guest, timeout=PATIENCE):
    return guest.agent.run("cat /proc/sys/kernel/random/boot_id", timeout)


def wait_for_another_boot(guest, old):
    def is_new():
        with suppress(TimeoutError):
            return boot_id(guest, timeout=2) != old

    wait_for(is_new, "the next boot")
    guest.wait_booted()


def assert_drained(guest, written):
    guest.wait_state("shut off")
    assert guest.host.path(f"{guest.image}.specvm-marker").read_text() == ""
    assert read_image(guest) == written


def plug_disk(guest):
    image = f"{IMAGES}/{guest.name}.spare"
    guest.host.run("truncate", "-s", "1M", image)
    guest.virsh("attach-disk", image, "vdb")
    wait_for(lambda: "vdb" in guest.agent.run("ls /dev"), "the new disk")
    return image


@pytest.mark.thorough
def test_checkpoints_cause_no_lifecycle_events(libvirt, domain, vm, tmp_path):
    log = tmp_path / "events"

    def seen():
        return [line.split(": ", 1)[1] for line in log.read_text().splitlines() if line]

    def mark(title):
        """Also proves that the listener listens."""
        count = len(seen())
        domain.virsh("desc", "--live", "--title", title)
        with suppress(TimeoutError):
            return wait_for(lambda: len(seen()) > count, "the event", 2)

    command = ["stdbuf", "-oL", "virsh", "-c", libvirt.uri, "event", "--all", "--loop"]
    with log.open("w") as out, subprocess.Popen([*command, domain.name], stdout=out) as listener:
        try:
            wait_for(lambda: mark("start"), "virsh to listen")
            for _ in range(10):
                with vm.speculate() as attempt:
                    write_disk(domain)
                    attempt.fail()
                vm.begin().commit()
            domain.virsh("suspend")
            domain.virsh("resume")
            wait_for(lambda: "Resumed Unpaused" in seen(), "the control's events")
        finally:
            listener.kill()
    assert [line for line in seen() if "title" not in line] == [
        "Suspended Paused",
        "Resumed Unpaused",
    ]


def test_qmp_events_reach_the_library(vm):
    speculation = vm.begin()
    speculation.fail()
    event = next_outcome(vm, PATIENCE)
    assert (event.name, event.data["id"]) == ("SPECULATION_FAILED", speculation.id)


def test_what_needs_a_settled_vm_is_refused_by_name_in_a_speculation(domain, vm):
    domain.host.run("truncate", "-s", "1M", f"{IMAGES}/kept.spare")
    live = domain.virsh("dumpxml")
    with vm.speculate() as speculation:
        written = write_disk(domain)
        for words in [
            ("save", f"{IMAGES}/kept.saved"),
            ("managedsave",),
            ("snapshot-create-as", "inside"),
            ("snapshot-create-as", "outside", "--disk-only"),
            ("backup-begin",),
            ("blockresize", "vda", "128M"),
            ("attach-disk", f"{IMAGES}/kept.spare", "vdb"),
            ("attach-interface", "bridge", "lan", "--model", "virtio"),
            ("detach-disk", "vda"),
            ("detach-interface", "bridge"),
        ]:
            assert f"speculation {speculation.id}" in complaint(domain.virsh, *words), words
            assert domain.state() == "running"
        assert (open_ids(vm), read_disk(domain)) == ([speculation.id], written)
    assert domain.virsh("dumpxml") == live
    assert domain.virsh("snapshot-list", "--name") == ""
    assert_mode_works(domain)


@modes()
def test_suspend_and_resume(domain):
    domain.virsh("suspend")
    request = domain.agent.start("echo", "awake")
    with domain.connect() as vm:
        assert run_state(vm) == "paused"
    with pytest.raises(TimeoutError):
        domain.agent.result(request, 0)
    domain.virsh("resume")
    assert domain.agent.result(request) == "awake"
    assert_mode_works(domain)


def test_a_suspended_domain_stays_so_through_a_rollback(domain, vm):
    kept = write_disk(domain)
    with vm.speculate() as attempt:
        write_disk(domain)
        domain.virsh("suspend")
        attempt.fail()
    assert domain.state() == "paused"
    domain.virsh("resume")
    assert read_disk(domain) == kept


@modes()
def test_save_and_restore(domain):
    boot, written = boot_id(domain), write_disk(domain)
    domain.virsh("save", f"{IMAGES}/kept.saved")
    assert_drained(domain, written)
    domain.host.virsh("restore", f"{IMAGES}/kept.saved")
    domain.attach()
    domain.wait_booted()
    assert (boot_id(domain), read_disk(domain)) == (boot, written)
    assert_mode_works(domain)


@modes()
def test_internal_snapshot_and_revert(domain):
    saved = write_disk(domain)
    domain.virsh("snapshot-create-as", "saved")
    assert_mode_works(domain)
    # libvirt asks for --force wherever there is a generation ID.
    domain.virsh("snapshot-revert", "saved", "--force")
    domain.attach()
    domain.wait_booted()
    assert read_disk(domain) == saved
    assert_mode_works(domain)
    domain.virsh("snapshot-delete", "saved")


@modes()
def test_external_snapshot_and_block_commit(domain):
    saved = write_disk(domain)
    domain.virsh("snapshot-create-as", "overlay", "--disk-only", "--no-metadata")
    assert_mode_works(domain)
    assert read_image(domain) == saved
    later = write_disk(domain)
    domain.virsh("blockcommit", "vda", "--active", "--pivot", "--delete")
    assert read_image(domain) == later
    assert_mode_works(domain)


@modes()
def test_backup_and_resize(domain):
    written = write_disk(domain)
    backup = f"{IMAGES}/kept.{written}"
    job = f"<disk name='vda' type='file'><target file='{backup}'/></disk>"
    job = f"<domainbackup><disks>{job}</disks></domainbackup>"
    domain.virsh("backup-begin", "/dev/stdin", input=job)
    wait_for(lambda: "None" in domain.virsh("domjobinfo"), "the backup")
    assert read_image(domain, backup) == written

    sectors = int(domain.agent.run("cat /sys/block/vda/size")) + 2048
    domain.virsh("blockresize", "vda", f"{sectors * 512}B")
    wait_for(lambda: int(domain.agent.run("cat /sys/block/vda/size")) == sectors, "the new size")
    with domain.connect() as vm:
        # The journal comes back into use a moment after a block command.
        before = vm.status().journal.guest_flushes
        wait_for(
            lambda: write_disk(domain) and vm.status().journal.guest_flushes > before, "the journal"
        )
    assert_mode_works(domain)


@pytest.mark.long
def test_a_revert_drops_an_open_speculation(domain, vm):
    saved = write_disk(domain)
    domain.virsh("snapshot-create-as", "saved")
    vm.begin()
    write_disk(domain)
    domain.virsh("snapshot-revert", "saved", "--force")
    domain.attach()
    domain.wait_booted()
    assert read_disk(domain) == saved
    domain.virsh("snapshot-delete", "saved")


@modes()
def test_hotplug(domain, vm):
    image = plug_disk(domain)
    domain.virsh("attach-interface", "bridge", "lan", "--model", "virtio", "--mac", SPARE_MAC)
    written = write_disk(domain, "vdb")
    if vm.status().rollback_enabled:
        with vm.speculate() as attempt:
            write_disk(domain, "vdb")
            attempt.fail()
    assert "hostnet1" in [channel.name for channel in vm.status().channels]
    domain.virsh("detach-disk", "vdb")
    domain.virsh("detach-interface", "bridge", "--mac", SPARE_MAC)
    wait_for(lambda: image not in domain.virsh("dumpxml"), "the disk to go")
    wait_for(lambda: SPARE_MAC not in domain.virsh("dumpxml"), "the NIC to go")
    assert read_image(domain, image) == written
    nic = "<interface type='user'><model type='ne2k_pci'/></interface>"
    refusal = complaint(domain.virsh, "attach-device", "/dev/stdin", input=nic)
    assert "device 'ne2k_pci' cannot be gated" in refusal
    assert_mode_works(domain)


@modes()
@pytest.mark.parametrize("signal", ["TERM", pytest.param("KILL", marks=pytest.mark.long)])
def test_libvirtd_restart(libvirt, domain, signal):
    boot = boot_id(domain)
    libvirt.stop_libvirtd(signal)
    try:
        write_disk(domain)
    finally:
        libvirt.start_libvirtd()
    assert (domain.state(), boot_id(domain)) == ("running", boot)
    assert_mode_works(domain)


def test_a_speculation_stays_open_and_held_through_a_libvirtd_restart(
    libvirt, libvirt_network, domain, vm
):
    domain.agent.call("serve", 7000)
    with closing(libvirt_network.client.connect(7000)) as client:
        assert client.ask("add") == "1"
        speculation = vm.begin()
        client.send("add")
        assert_waits_for(vm, "explicit", "hostnet0", client)

        libvirt.stop_libvirtd()
        libvirt.start_libvirtd()
        # Another thread hears of the loss, and ends this wait.
        with suppress(specvm.MonitorError):
            while vm.next_event(PATIENCE):
                pass
        with pytest.raises(specvm.MonitorError, match="lost the connection to libvirt"):
            vm.status()
        assert client.is_silent(0)
        libvirt.specvm("commit", domain.name, str(speculation.id))
        assert client.receive() == "2"


@modes()
@pytest.mark.thorough
def test_reboot(domain):
    boot, written = boot_id(domain), write_disk(domain)
    domain.virsh("reboot", "--mode", "acpi")
    wait_for_another_boot(domain, boot)
    assert read_disk(domain) == written
    assert_mode_works(domain)


@pytest.mark.long
def test_reboot_waits_for_the_commit(domain, vm):
    boot = boot_id(domain)
    with vm.speculate():
        domain.virsh("reboot", "--mode", "acpi")
        wait_until_waiting(vm, "power-event")
    wait_for_another_boot(domain, boot)
    assert_mode_works(domain)


@pytest.mark.long
@pytest.mark.parametrize("by", ["virsh reset", "the guest"])
def test_a_reset_in_a_speculation_is_undone(domain, vm, by):
    boot = boot_id(domain)
    with vm.speculate() as attempt:
        if by == "the guest":
            reboot_guest(domain)
        else:
            domain.virsh("reset")
            wait_for_another_boot(domain, boot)
        attempt.fail()
    domain.agent.wait_ready()
    assert (domain.state(), boot_id(domain)) == ("running", boot)


def test_shutdown_and_power_off_in_a_speculation_wait_for_its_outcome(domain, vm):
    with vm.speculate() as attempt:
        domain.virsh("shutdown", "--mode", "acpi")
        wait_until_waiting(vm, "power-event")
        assert domain.state() == "running"
        attempt.fail()
    assert_mode_works(domain)

    with vm.speculate():
        written = write_disk(domain)
        domain.agent.start("sh", "poweroff -f")
        wait_until_waiting(vm, "power-event")
        assert domain.state() == "running"
    assert_drained(domain, written)
    with pytest.raises(specvm.MonitorError, match="has stopped"):
        vm.status()


@pytest.mark.thorough
def test_power_off_after_a_reboot_that_was_undone_is_no_reboot(domain, vm):
    with vm.speculate() as attempt:
        domain.virsh("reboot", "--mode", "acpi")
        wait_until_waiting(vm, "power-event")
        attempt.fail()
    written = write_disk(domain)
    domain.agent.start("sh", "poweroff -f")
    assert_drained(domain, written)


@modes("plain", "xsync-alone")
@pytest.mark.thorough_cases("plain", "xsync-alone")
def test_guest_power_off(domain):
    written = write_disk(domain)
    domain.agent.start("sh", "poweroff -f")
    assert_drained(domain, written)
    assert domain.virsh("domstate", "--reason") == "shut off (shutdown)"


@pytest.mark.long
@modes()
@pytest.mark.parametrize("verb", ["shutdown --mode acpi", "destroy"])
def test_shutdown_and_destroy_leave_whole_images(domain, verb):
    written = write_disk(domain)
    domain.virsh(*verb.split())
    assert_drained(domain, written)


@pytest.mark.thorough
def test_destroy_drops_an_open_speculation(domain, vm):
    kept = write_disk(domain)
    vm.begin()
    write_disk(domain)
    domain.virsh("destroy")
    assert_drained(domain, kept)
