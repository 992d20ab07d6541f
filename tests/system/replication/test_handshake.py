# SPDX-License-Identifier: GPL-2.0-or-later
"""Two VMs that differ are never paired, and the refusal says how they differ."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from lab.host import wait_for
from lab.hosts.cluster import replication
from lab.machines.devices import Args, Disk, Nic, create_image
from lab.machines.machine import Machine
from tests.support.guests.replicated import DISK_MIB, assert_takeover_is_refused, replicated_guest
from tests.support.guests.verified import ByHand
from tests.support.observe import refusal

pytestmark = pytest.mark.fresh(guest=replicated_guest)


def changed(**changes):
    return lambda machine: replace(machine, **changes)


def with_device(*args):
    return lambda machine: replace(machine, devices=[*machine.devices, Args(args)])


def with_other(id, change):
    def apply(machine):
        devices = [change(each) if each.id == id else each for each in machine.devices]
        return replace(machine, devices=[each for each in devices if each])

    return apply


def grown(disk):
    return replace(disk, source=create_image(disk.source, DISK_MIB + 1, disk.format))


# How the standby differs, and words that the refusal must have.
DIFFERENCES = {
    "machine-type": (changed(type="pc"), ["machine", "q35", "i440fx"]),
    "machine-version": (changed(type="pc-q35-9.0"), ["machine", "9.0"]),
    "cpu-model": (changed(cpu="Nehalem"), ["cpu", "nehalem"]),
    "cpu-feature": (changed(cpu="qemu64"), ["cpu", "rdrand"]),
    "cpu-vendor": (changed(cpu="qemu64,+rdrand,vendor=HygonGenuine"), ["vendor", "hygon"]),
    "address-width": (changed(cpu="qemu64,+rdrand,phys-bits=36"), ["phys-bits"]),
    "room-for-cpus": (with_device("-smp", "maxcpus=2"), ["maxcpus=2"]),
    "uuid": (with_device("-uuid", "5e1f0c3e-5b7a-49e2-a1c4-8d90f3b2e657"), ["uuid"]),
    "mac": (
        with_other("net", lambda _: Nic("net", properties={"mac": "52:54:00:00:00:77"})),
        ["mac", ":77"],
    ),
    "cpu-count": (changed(cpus=2), ["cpu"]),
    "ram": (changed(memory_mib=256), ["ram"]),
    "extra-device": (with_device("-device", "virtio-rng-pci"), ["virtio-rng"]),
    "other-nic": (with_other("net", lambda _: Nic("net", "e1000")), ["e1000"]),
    "device-property": (
        with_other("net", lambda _: Nic("net", properties={"mrg_rxbuf": False})),
        ["mrg_rxbuf"],
    ),
    "disk-size": (with_other("raw", grown), ["disk", "raw-device"]),
    "missing-disk": (with_other("qcow2", lambda _: None), ["qcow2-device"]),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_difference_is_named_and_harms_neither_side(guest, tmp_path, difference):
    pair = guest.pair
    change, words = DIFFERENCES[difference]
    machine = change(pair.with_blank_images(pair.machine, tmp_path))
    image = next(each.source for each in machine.devices if isinstance(each, Disk))
    with image.open("r+b") as file:
        file.write(b"precious")
    standby = pair.start_standby(machine)
    message = refusal(pair.replicate, pair.listen())
    assert [word for word in words if word not in message.lower()] == [], message

    assert replication(guest.vm)["state"] == "off"
    assert_takeover_is_refused(standby)
    # It refuses first, and records why once its link has ended.
    wait_for(lambda: replication(standby).get("error"), "the standby's reason")
    standby.quit()
    assert image.read_bytes().startswith(b"precious")
    guest.count()


def test_image_formats_and_backends_may_differ(guest, tmp_path):
    pair = guest.pair

    def as_qcow2(disk):
        return replace(disk, format="qcow2", source=create_image(disk.source, DISK_MIB, "qcow2"))

    machine = with_other("raw", as_qcow2)(pair.with_blank_images(pair.machine, tmp_path))
    guest.write_note("converted")
    pair.start_standby(machine)
    pair.replicate(pair.listen())
    pair.wait_protected()
    guest.fail_over()
    guest.assert_note("converted")


def test_standby_that_could_not_verify_is_refused_in_either_order(guest, tmp_path):
    pair = guest.pair
    machine = pair.with_blank_images(pair.machine, tmp_path)
    pair.start_standby(replace(machine, speculation={**machine.speculation, "rollback": False}))
    uri = pair.listen()
    try:
        with ByHand(guest.vm):
            assert "rollback=off" in refusal(pair.replicate, uri)
    finally:
        guest.vm.unverify()

    pair.replicate(pair.listen())
    pair.wait_protected()
    assert "rollback=off" in refusal(ByHand, guest.vm)
    assert guest.vm.status().verification is None
    guest.count()


def test_standby_listens_again_while_the_goodbye_is_on_its_way(guest):
    pair = guest.pair
    pair.protect(relay=True)
    assert "has a primary" in refusal(pair.listen)
    pair.link.to_standby.delay = 0.2
    guest.vm.unprotect()
    pair.replicate(pair.listen())
    pair.wait_protected()
    guest.count()


def test_bad_requests_are_refused_and_change_nothing(guest, tmp_path):
    pair = guest.pair
    standby = pair.start_standby()
    for uri in ("", "exec:true", "tcp:no-port", f"file:{tmp_path}/stream"):
        assert "tcp:" in refusal(standby.qmp, "speculation-standby", {"uri": uri})
        assert "tcp:" in refusal(pair.replicate, uri)
    assert "-incoming" in refusal(guest.vm.qmp, "speculation-standby", {"uri": "tcp:127.0.0.1:0"})
    assert "nobody" in refusal(pair.replicate, f"unix:{tmp_path}/nobody")
    assert "refused" in refusal(pair.replicate, f"tcp:{pair.host_of(standby).link_address}:1")

    uri = pair.listen()
    assert "timeout-ms" in refusal(pair.replicate, uri, timeout_ms=99)
    assert "x-epoch-ms" in refusal(pair.replicate, uri, x_epoch_ms=0)
    assert "missing" in refusal(pair.replicate, uri, tls_creds="missing")
    assert refusal(standby.qmp, "speculation-replicate", {"uri": uri})
    assert refusal(standby.qmp, "migrate-incoming", {"uri": f"unix:{tmp_path}/migration"})
    pair.replicate(uri)
    pair.wait_protected()
    guest.count()


def test_standby_that_never_answers_is_given_up(guest):
    guest.pair.start_standby()
    uri = guest.pair.listen(relay=True)
    guest.pair.link.cut()
    pending = guest.pair.start_replicate(uri)
    guest.count(3)
    assert refusal(pending.result)
    assert replication(guest.vm)["state"] == "off"


def test_peer_that_trickles_its_answer_cannot_hold_the_monitor(launch, tmp_path):
    vm = launch(Machine(), booted=False)
    path = tmp_path / "slow.sock"

    def trickle(listener):
        with listener.accept()[0] as connection, suppress(OSError):
            for _ in range(100):
                connection.send(b"S")
                time.sleep(1)

    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor() as pool:
        listener.bind(str(path))
        listener.listen()
        pool.submit(trickle, listener)
        assert "handshake" in refusal(vm.qmp, "speculation-replicate", {"uri": f"unix:{path}"})
