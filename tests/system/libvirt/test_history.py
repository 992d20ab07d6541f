# SPDX-License-Identifier: GPL-2.0-or-later
"""Restore points, forks and races of libvirt domains, through the command."""

import json
import secrets
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from lab.guests.qemu_ga import files_that_start_qemu_ga
from lab.host import wait_for
from lab.hosts.libvirt_guest import AGENT_CHANNEL, Guest, define_guest
from lab.hosts.libvirt_host import IMAGES, SOCKETS
from lab.machines.devices import GUEST_ADDRESS
from lab.packages import unpacked
from tests.support.domains import (
    complaint,
    edit,
    enable,
    one_line_error,
    read_by_stock_tool,
    without_hooks,
)

NAME = "web 1, 'kept'"
OVMF = "/var/lib/libvirt/boot/OVMF"
# Linux makes variables immutable, but not those with its own id.
VARIABLE = "/sys/firmware/efi/efivars/Note-cfc8fc79-be2e-4ddc-97f0-9f98bfe298a0"

# A word in RAM, on the disk and, with UEFI, in a variable that is stored in flash.
WRITE = f"""
    echo $0 >/tmp/word
    echo $0 | dd of=/dev/vda bs=4k conv=sync,fsync oflag=direct 2>/dev/null
    test ! -d /sys/firmware/efi && exit
    printf '\\7\\0\\0\\0%s' $0 >/tmp/variable; cat /tmp/variable >{VARIABLE}
"""
READ = f"""
    cat /tmp/word; dd if=/dev/vda bs=4k count=1 iflag=direct 2>/dev/null | head -n 1
    test ! -d /sys/firmware/efi || tail -c +5 {VARIABLE}
"""


def use_uefi(guest):
    ovmf = unpacked("ovmf") / "usr/share/OVMF"
    for part in ("CODE", "VARS"):
        guest.host.run("cp", ovmf / f"OVMF_{part}_4M.fd", f"{OVMF}_{part}.fd")
    loader = f"<loader readonly='yes' type='pflash'>{OVMF}_CODE.fd</loader>"
    nvram = f"<nvram template='{OVMF}_VARS.fd'>{IMAGES}/variables.fd</nvram>"
    edit(guest, "<kernel>", f"{loader}{nvram}<kernel>")


@pytest.fixture(scope="module", params=["bios", pytest.param("uefi", marks=pytest.mark.thorough)])
def guest(request, kept_libvirt):
    kept_libvirt.specvm("libvirt-hook", "add")
    guest = define_guest(kept_libvirt, NAME, files=files_that_start_qemu_ga(), modules=["efivarfs"])
    guest.is_uefi = request.param == "uefi"
    try:
        if guest.is_uefi:
            use_uefi(guest)
        enable(guest, allow=[AGENT_CHANNEL], xsync=True)
        guest.start()
        guest.wait_qemu_ga()
        if guest.is_uefi:
            guest.agent.run("mount -t efivarfs efivars /sys/firmware/efi/efivars")
        yield guest
    finally:
        guest.remove()


@pytest.fixture
def fork(libvirt):
    """fork(domain, *options) is a list of new forks."""
    with ExitStack() as stack:

        def fork(domain, *options):
            forks = [
                Guest(libvirt, name)
                for name in libvirt.specvm("fork", domain.name, *options).splitlines()
            ]
            for each in forks:
                stack.callback(libvirt.attempt, "virsh", "destroy", "--domain", each.name)
            return forks

        yield fork


def specvm(domain, verb, *words):
    return domain.host.specvm(verb, domain.name, *words)


def sh(domain, script, *arguments):
    with domain.connect() as vm:
        done = vm.run(["sh", "-c", script, *arguments])
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def write(domain):
    sh(domain, WRITE, word := secrets.token_hex(8))
    return word


def read(domain):
    (word,) = set(sh(domain, READ).split())
    return word


def points(domain):
    found = json.loads(specvm(domain, "history", "--json"))["points"]
    return [each["name"] for each in found if not each["problem"]]


def traces(fork):
    """Whatever on the host has the fork's id in its name."""
    id = fork.name.rpartition("-")[2]
    files = fork.host.run("find", "/var/lib/libvirt", "/var/log", "/run", "-name", f"*{id}*")
    return [Path(each) for each in files.splitlines()]


def test_undo_takes_back_a_try_and_a_race(guest):
    before, tried, lost, won = write(guest), *(secrets.token_hex(8) for _ in range(3))
    specvm(guest, "try", "--", "sh", "-c", WRITE, tried)
    assert read(guest) == tried
    specvm(guest, "undo")
    assert read(guest) == before

    loser, winner = ("sh", "-c", f"({WRITE}); exit 1", lost), ("sh", "-c", WRITE, won)
    specvm(guest, "try", "--race", "--", *loser, ":::", *winner)
    assert read(guest) == won
    assert guest.host.virsh("list", "--name").splitlines() == [NAME]
    assert not guest.host.run("find", "/var/lib/libvirt", "/var/log", "-name", "*-fork*")
    specvm(guest, "undo")
    assert read(guest) == before


def test_point_outlasts_a_restart_and_can_be_exported(guest):
    kept = write(guest)
    specvm(guest, "keep", "clean")
    later = write(guest)
    guest.virsh("destroy")
    assert read_by_stock_tool(guest) == later

    guest.virsh("start")
    specvm(guest, "export", "clean", copy := f"{SOCKETS}/{kept}.qcow2")
    assert read_by_stock_tool(guest, copy) == kept
    specvm(guest, "rewind", "clean")
    guest.attach()
    assert read(guest) == kept


def test_forks_are_domains_of_their_own_and_outlive_their_parent(guest, fork):
    inherited = write(guest)
    first, second = fork(guest, "--count", "2")
    family = (guest, first, second)
    assert "Persistent:     no" in first.virsh("dominfo")
    assert len({each.virsh("domuuid") for each in family}) == 3
    generations = set()
    for each in family:
        with each.connect() as vm:
            generations.add(vm.qmp("query-vm-generation-id")["guid"])
    assert len(generations) == 3

    own = write(first)
    assert [read(each) for each in family] == [inherited, own, inherited]
    specvm(first, "keep", "own")
    later = write(first)
    (grandchild,) = fork(first)
    specvm(first, "rewind", "own")
    assert (read(first), read(grandchild)) == (own, later)

    specvm(guest, "keep", "parent")
    guest.virsh("destroy")
    assert read_by_stock_tool(guest) == inherited
    if guest.is_uefi:
        flash = guest.host.path(f"{IMAGES}/variables.fd").read_bytes()
        assert (inherited.encode() in flash, own.encode() in flash) == (True, False)
    assert traces(first)
    specvm(first, "stop")
    assert traces(first) == []
    assert (read(second), read(grandchild)) == (inherited, later)

    # A fork's disks would not be in the saved state.
    assert "a fork" in complaint(second.virsh, "save", f"{SOCKETS}/fork.save")
    assert read(second) == inherited
    guest.virsh("start")
    specvm(guest, "rewind", "parent")
    guest.attach()


@pytest.mark.thorough
def test_nothing_is_left_of_a_fork_however_it_ends(guest, fork):
    def folders(fork):
        return [each for each in traces(fork) if each.suffix != ".log"]

    powered_off, unnoticed = fork(guest, "--count", "2")
    assert folders(powered_off)
    powered_off.virsh("shutdown", "--mode", "acpi")
    wait_for(lambda: not folders(powered_off), "the end of the fork")
    with without_hooks(guest.host):
        unnoticed.virsh("destroy")
    assert folders(unnoticed)
    for each in (powered_off, unnoticed):
        specvm(each, "stop")
        assert traces(each) == []

    assert "no such fork" in one_line_error(guest.host, "stop", unnoticed.name)
    assert "neither a fork" in one_line_error(guest.host, "stop", NAME)
    assert guest.state() == "running"


@contextmanager
def bridged_network(host, name, bridge):
    xml = f"<network><name>{name}</name><forward mode='bridge'/><bridge name='{bridge}'/></network>"
    host.virsh("net-create", "/dev/stdin", input=xml)
    try:
        yield
    finally:
        host.virsh("net-destroy", name)


def test_fork_has_a_network_only_if_asked_and_never_its_parents(guest, fork):
    def reaches_host(fork, port):
        """Through the host's end of its NIC, which gets an address of the guest's subnet."""
        host.run("ip", "address", "add", f"{peer}/32", "peer", GUEST_ADDRESS, "dev", port)
        try:
            return sh(fork, f"ping -c 1 -W 1 {peer} >/dev/null; echo $?") == "0\n"
        finally:
            host.run("ip", "address", "flush", "dev", port)

    def refusal(*options):
        return one_line_error(host, "fork", NAME, "--network", *options)

    host, peer = guest.host, f"{GUEST_ADDRESS.rpartition('.')[0]}.77"
    with ExitStack() as stack:
        host.run("ip", "link", "add", "apart", "up", "type", "bridge")
        stack.callback(host.run, "ip", "link", "delete", "apart")
        stack.enter_context(bridged_network(host, "sandbox", "apart"))
        stack.enter_context(bridged_network(host, "office", "lan"))

        (alone,) = fork(guest)
        assert not reaches_host(alone, alone.virsh("domiflist").split()[0])
        (joined,) = fork(guest, "--network", "sandbox")
        assert reaches_host(joined, "apart")

        assert f"{joined.name} has the same addresses" in refusal("sandbox")
        assert f"{NAME} has the same addresses" in refusal("office")
        assert "virsh net-list" in refusal("nowhere")


@pytest.mark.thorough
def test_points_outlast_a_managed_save(guest):
    kept = write(guest)
    specvm(guest, "keep", "saved")
    later = write(guest)
    guest.virsh("managedsave")
    guest.virsh("start")
    guest.attach()
    guest.wait_qemu_ga()
    assert read(guest) == later
    specvm(guest, "rewind", "saved")
    assert read(guest) == kept


@pytest.fixture
def paused(define):
    """Its guest has never run, and it has the point "mine"."""
    paused = define("db1")
    enable(paused)
    paused.virsh("start", "--paused")
    specvm(paused, "keep", "mine")
    return paused


@pytest.mark.thorough_cases("shut-off")
@pytest.mark.parametrize("is_running", [True, False], ids=["running", "shut-off"])
def test_disable_removes_named_points_only_if_told_to(paused, is_running):
    folder = paused.host.path(f"{IMAGES}/libvirt-{paused.virsh('domuuid')}.specvm")
    if not is_running:
        paused.virsh("destroy")
    assert "restore points: 'mine'" in one_line_error(paused.host, "disable", paused.name)
    if not is_running:
        paused.virsh("start", "--paused")
    specvm(paused, "rewind", "mine")
    assert list(folder.glob("*.history*"))

    if is_running:
        # The point that the rewind has kept is no reason to refuse.
        specvm(paused, "forget", "mine")
        specvm(paused, "disable")
    else:
        paused.virsh("destroy")
        specvm(paused, "disable", "--forget")
    assert list(folder.glob("*")) == []


@pytest.mark.thorough
def test_points_stay_with_their_journal_through_a_clone_and_a_move(paused):
    host = paused.host
    paused.virsh("destroy")
    clone = Guest(host, "db2")
    try:
        host.run("virt-clone", "-o", paused.name, "-n", clone.name, "-f", clone.image)
        enable(clone)
    finally:
        clone.remove()

    folder, moved = f"{IMAGES}/libvirt-{paused.virsh('domuuid')}.specvm", f"{SOCKETS}/db1"
    move = ("enable", paused.name, "--journal", f"{moved}/journal")
    host.run("mkdir", moved)
    assert "restore points: 'mine'" in one_line_error(host, *move)
    host.run("mv", "--no-target-directory", folder, moved)
    assert "no restore points" not in host.specvm(*move)
    paused.virsh("start", "--paused")
    assert points(paused) == ["mine"]
    specvm(paused, "rewind", "mine")


@pytest.mark.thorough
def test_enable_sets_the_limit_and_merging_and_tells_of_a_closed_folder(define):
    guest = define("db1")
    enable(guest)
    specvm(guest, "enable", "--history-limit", "3M", "--mem-merge")
    guest.virsh("start", "--paused")
    assert json.loads(specvm(guest, "history", "--json"))["limit"] == 3 << 20
    with guest.connect() as vm:
        assert vm.qmp("qom-get", {"path": "/objects/spec", "property": "mem-merge"})
    guest.virsh("destroy")

    assert "no restore points" in specvm(guest, "enable", "--journal", f"{IMAGES}/db1.journal")
    guest.virsh("start", "--paused")
    assert "a folder that QEMU may write" in one_line_error(guest.host, "keep", guest.name)
