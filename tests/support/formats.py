# SPDX-License-Identifier: GPL-2.0-or-later
"""Records what a release writes, for test_formats.py. Never record a version's files again.

    sudo build/venv/bin/python -m tests.support.formats FOLDER

The VM has a few bytes of firmware in place of Linux, which keeps its stream small.
"""

import lzma
import shutil
import socket
import sys
import tarfile
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import libvirt

from lab.host import PATIENCE, run, wait_for
from lab.hosts.cluster import replication, wait_state
from lab.hosts.libvirt_host import IMAGES, SOCKETS, libvirt_host
from lab.machines.devices import Wiring
from lab.machines.vm import start
from lab.network.lan import network
from specvm.protection.record import Record, write_record
from specvm.verify import Finding, Verifier

DISKS = {"a.raw": "raw", "b.qcow2": "qcow2"}
DISK_BYTES = 64 << 10
SECTOR = 512
JOURNAL = "a.raw.specvm-journal"

# Answers each byte on the UART with how many have come.
_COUNTER = bytes.fromhex(
    "31c0 8ed8"  # ds = 0
    "bafd03 ec a801 74f8"  # wait until the line status has a byte
    "b2f8 ec"  # take it
    "fe060005 a00005 ee"  # raise the count at 0x500, and send it
    "ebeb"  # wait again
)
_RESET_VECTOR = bytes.fromhex("e90d00")  # to the start of its segment
FIRMWARE = _COUNTER.ljust(0xFFF0, b"\0") + _RESET_VECTOR.ljust(16, b"\0")
COUNT_ADDRESS = 0x500
COUNTED = 3

DOMAIN = f"""
<domain type='qemu'>
  <name>formats</name>
  <uuid>5e1f0c3e-5b7a-49e2-a1c4-8d90f3b2e657</uuid>
  <memory unit='MiB'>64</memory>
  <os><type arch='x86_64' machine='pc-q35-7.2'>hvm</type></os>
  <features><acpi/></features>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2'/>
      <source file='{IMAGES}/formats.qcow2'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <interface type='user'><model type='virtio'/></interface>
    <serial type='pty'/>
    <video><model type='qxl'/></video>
  </devices>
</domain>
"""
ENABLE = (
    "--xsync --allow serial0 --early-replica 443 --early-explicit 80 --journal-size 16M "
    "--held-limit 8M --layer-limit 32M"
)
# Runs FIRMWARE, and has no other ROM: they would be in its saved state.
SAVED_DOMAIN = f"""
<domain type='qemu'>
  <name>saved</name>
  <uuid>0b6d3a52-91c7-4e08-b5f3-27a4c8e61d90</uuid>
  <memory unit='MiB'>2</memory>
  <os>
    <type arch='x86_64' machine='pc-q35-7.2'>hvm</type>
    <loader type='rom'>{IMAGES}/saved.rom</loader>
  </os>
  <features><acpi/></features>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='qcow2'/>
      <source file='{IMAGES}/saved.qcow2'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <interface type='user'><model type='virtio'/><rom enabled='no'/></interface>
    <serial type='unix'><source mode='bind' path='{SOCKETS}/saved'/></serial>
  </devices>
</domain>
"""
SAVED_STATE = f"{IMAGES}/saved.state"
PAIR = Record(
    peer="qemu+ssh://backup.example/system",
    address="backup.example:7400",
    arbiter="etcd://etcd1.example,etcd2.example",
    on_loss="wait",
    link_timeout=2.5,
    own_domain=True,
    own_files=(f"{IMAGES}/formats.qcow2",),
)


@dataclass(frozen=True)
class Tiny:
    """Stands in for a Machine. Its UART is the channel "agent"."""

    images: Path
    firmware: bytes = FIRMWARE
    standby: bool = False

    def wire(self, folder):
        wiring = Wiring(folder)
        (folder / "firmware").write_bytes(self.firmware)
        wiring.args += ["-nodefaults", "-no-user-config", "-display", "none", "-accel", "tcg"]
        wiring.args += ["-machine", "pc-q35-10.0", "-cpu", "qemu64", "-m", "2M"]
        wiring.args += ["-bios", str(folder / "firmware"), "-global", "apic-common.vapic=off"]
        wiring.args += ["-object", "speculation,id=spec,xsync=on,journal-size=1M"]
        wiring.add_socket_chardev("agent")
        wiring.args += ["-device", "isa-serial,chardev=agent", "-device", "specvm-pci"]
        wiring.args += ["-netdev", "hubport,id=net,hubid=0"]
        wiring.args += ["-device", "virtio-net-pci,netdev=net,romfile="]
        for name, format in DISKS.items():
            file = {"driver": "file", "filename": str(self.images / name)}
            node = {"driver": format, "node-name": format, "discard": "unmap", "file": file}
            wiring.add("-blockdev", node)
            wiring.add("-device", {"driver": "virtio-blk-pci", "drive": format, "id": name[0]})
        wiring.args += ["-incoming", "defer"] * self.standby
        return wiring


def create_images(folder):
    """Every byte is 0xee."""
    folder.mkdir()
    for name, format in DISKS.items():
        small = ["-o", "cluster_size=512"] * (format == "qcow2")
        run("qemu-img", "create", "-q", "-f", format, *small, folder / name, str(DISK_BYTES))
        run("qemu-io", "-f", format, "-c", f"write -P 0xee 0 {DISK_BYTES}", folder / name)
    return folder


def ask(uart):
    uart.sendall(b"?")
    return uart.recv(1)[0]


def count(vm):
    return ask(vm.channel("agent").socket)


def define_saved_domain(host):
    host.path(f"{IMAGES}/saved.rom").write_bytes(FIRMWARE)
    host.run("qemu-img", "create", "-q", "-f", "qcow2", f"{IMAGES}/saved.qcow2", "1M")
    host.virsh("define", "/dev/stdin", input=SAVED_DOMAIN)
    host.specvm("enable", "saved", "--xsync", "--journal-size", "1M")


@contextmanager
def saved_domains_uart(host):
    with socket.socket(socket.AF_UNIX) as uart:
        uart.settimeout(PATIENCE)
        uart.connect(str(host.path(f"{SOCKETS}/saved")))
        yield uart


def write_history(vm):
    """Leaves what test_formats.py expects on both disks, and a speculation open."""

    def write(options, sector):
        for name in DISKS:
            device = f"/machine/peripheral/{name[0]}/virtio-backend"
            for command in (f"write {options} {sector * SECTOR} {SECTOR}", "flush"):
                assert vm.hmp(f'qemu-io -d {device} "{command}"') == ""

    write("-P 1", 0)
    write("-P 2", 1)
    write("-P 3", 0)
    write("-z", 2)
    write("-z -u", 3)
    with vm.speculate() as attempt:
        write("-P 4", 4)
        attempt.fail()
    with vm.speculate():
        write("-P 5", 5)
    assert [count(vm) for _ in range(COUNTED)] == [1, 2, 3]
    vm.begin()
    write("-P 6", 6)


def record_journal(folder, scratch):
    images = create_images(scratch / "crashed")
    untouched = shutil.copytree(images, scratch / "untouched")
    with start(Tiny(images)) as vm:
        write_history(vm)
    # A power cut can lose all write-back, so that the journal alone has the history.
    shutil.copytree(untouched, images, dirs_exist_ok=True)
    with tarfile.open(folder / "journal.tar.xz", "w:xz") as archive:
        for path in sorted(images.iterdir()):
            archive.add(path, path.name)


def record_stream(folder, scratch):
    def relay(source, sink, copy):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                copy += data
                sink.sendall(data)

    def connect_and_relay():
        with listener.accept()[0] as first, socket.socket(socket.AF_UNIX) as second:
            second.connect(str(scratch / "standby.sock"))
            threading.Thread(target=relay, args=(second, first, bytearray()), daemon=True).start()
            relay(first, second, stream)

    stream, images = bytearray(), create_images(scratch / "primary")
    with (
        start(Tiny(images)) as primary,
        start(Tiny(create_images(scratch / "standby"), standby=True)) as standby,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        standby.standby(f"unix:{scratch}/standby.sock")
        listener.bind(str(scratch / "relay.sock"))
        listener.listen()
        relaying = threading.Thread(target=connect_and_relay)
        relaying.start()
        options = {"on-loss": "wait", "timeout-ms": 600_000, "x-verify": True}
        primary.qmp("speculation-replicate", {"uri": f"unix:{scratch}/relay.sock", **options})
        wait_state(primary, "protected")
        write_history(primary)
        wait_for(lambda: replication(standby)["epoch-age-ms"] > 1500, "the last epoch")
        primary.kill()
        relaying.join()
    (folder / "stream.bin").write_bytes(stream)
    shutil.copy(images / f"{JOURNAL}.replica", folder / "primary.replica")


class NoOutput(Verifier):
    def check(self, epoch):
        for output in epoch.output:
            yield Finding("output", output.place())


def record_evidence(folder, scratch):
    incidents = []
    with start(Tiny(create_images(scratch / "verified"))) as vm:
        count(vm)  # the firmware is up
        with vm.verify([NoOutput()], on_incident=incidents.append, evidence=scratch / "evidence"):
            vm.channel("agent").socket.sendall(b"?")
            wait_for(lambda: incidents, "a finding")
    with tarfile.open(folder / "evidence.tar.xz", "w:xz") as archive:
        archive.add(incidents[0].evidence / "epoch.view", "epoch.view")


def record_saved_domain(folder, host):
    define_saved_domain(host)
    host.virsh("start", "saved")
    with saved_domains_uart(host) as uart:
        assert [ask(uart) for _ in range(COUNTED)] == [1, 2, 3]
    host.virsh("save", "saved", SAVED_STATE)
    (folder / "saved.state.xz").write_bytes(lzma.compress(host.path(SAVED_STATE).read_bytes()))


def record_domains(folder):
    with network() as net, libvirt_host(net.servers[0]) as host:
        record_saved_domain(folder, host)
        host.run("qemu-img", "create", "-q", "-f", "qcow2", f"{IMAGES}/formats.qcow2", "1M")
        xml = DOMAIN
        for _ in range(2):  # libvirt reorders what it has added
            host.virsh("define", "/dev/stdin", input=xml)
            xml = host.virsh("dumpxml", "formats")
        (folder / "plain.xml").write_text(xml + "\n")
        host.specvm("enable", "formats", *ENABLE.split())
        (folder / "enabled.xml").write_text(host.virsh("dumpxml", "formats") + "\n")
        write_record(libvirt.open(host.uri).lookupByName("formats"), PAIR)
        (folder / "protected.xml").write_text(host.virsh("dumpxml", "formats") + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    with tempfile.TemporaryDirectory(prefix="specvm-") as scratch:
        record_journal(Path(sys.argv[1]), Path(scratch))
        record_stream(Path(sys.argv[1]), Path(scratch))
        record_evidence(Path(sys.argv[1]), Path(scratch))
    record_domains(Path(sys.argv[1]))
