# SPDX-License-Identifier: GPL-2.0-or-later
"""What `specvm check` says of a domain is what `enable`, libvirt and QEMU then do with it."""

import hashlib
import random
import subprocess
from contextlib import closing, contextmanager

import pytest

import specvm
from lab.hosts.libvirt_guest import Guest
from lab.hosts.libvirt_host import DOMAIN_TYPE, EMULATOR, IMAGES, SOCKETS
from lab.machines.vm import qemu_binary
from specvm.domains import machines
from specvm.virt.document import child, parse, serialize
from specvm.virt.settings import Settings, write_settings
from tests.support.domains import assert_rollback_works, complaint, enable, settled_xml

NAME = "judged"
SYSTEM_QEMU = "/usr/bin/qemu-system-x86_64"
OTHERS_QEMU = "/run/qemu-kvm"
PASSES, MENDED, REFUSED = "passes", "mended", "refused"


def disk(target, bus, inside="", driver=""):
    """Its image is made before the domain is defined."""
    bus = bus and f"bus='{bus}'"
    return f"""
        <disk type='file'><driver name='qemu' type='qcow2' {driver}/>
        <source file='{IMAGES}/{NAME}.{target}'/><target dev='{target}' {bus}/>{inside}</disk>"""


def channel(kind, name, inside=""):
    return f"<channel type='{kind}'>{inside}<target type='virtio' name='{name}'/></channel>"


def backed_by(format):
    source = f"<source file='{IMAGES}/{NAME}.base-{format}'/>"
    return f"<backingStore type='file'><format type='{format}'/>{source}</backingStore>"


SPICE = "<graphics type='spice'><listen type='none'/></graphics>"
VNC = "<graphics type='vnc' keymap='fr'><listen type='socket'/></graphics>"
CELLS = "".join(f"<cell id='{n}' cpus='{n}' memory='65536'/>" for n in range(2))

# Parts of the domains that tools write. Parts whose names begin alike exclude each other.
# An element that belongs beside <devices> is in <top>.
PARTS = {
    PASSES: {
        "sata": disk("sda", "sata", driver="cache='none' discard='unmap' detect_zeroes='unmap'"),
        "scsi": "<controller type='scsi' model='virtio-non-transitional'/>" + disk("sdb", "scsi"),
        "overlay": disk("vdb", "virtio", backed_by("raw"), "copy_on_read='on'"),
        "throttled": disk("vdc", "virtio", "<iotune><total_iops_sec>99</total_iops_sec></iotune>"),
        "iothread": "<top><iothreads>1</iothreads></top>"
        + disk("vdd", "virtio", driver="iothread='1' io='io_uring' queues='2'"),
        "cdrom": "<disk type='file' device='cdrom'><target dev='sdc' bus='sata'/></disk>",
        "nic": "<interface type='bridge'><source bridge='lan'/></interface>",
        "queues": "<interface type='bridge'><source bridge='lan'/><model type='virtio'/>"
        "<driver name='qemu' queues='2'/></interface>",
        "slirp": "<interface type='user'><model type='e1000'/></interface>",
        "serial": f"<serial type='pty'><log file='{SOCKETS}/{NAME}.log'/></serial>",
        "console": "<console type='pty'><target type='virtio'/></console>",
        "agent": channel("unix", "org.qemu.guest_agent.0"),
        "agent on a pty": channel("pty", "org.qemu.guest_agent.0"),
        "screen virtio": f"{VNC}<video><model type='virtio'/></video>",
        "screen none": f"{VNC}<video><model type='none'/></video>",
        "screen with folders": f"{SPICE}<video><model type='bochs'/></video><sound model='ich6'/>"
        + channel("spiceport", "org.spice-space.webdav.0", "<source channel='webdav'/>"),
        "tablet": "<input type='tablet' bus='usb'/><hub type='usb'/>",
        "keyboard": "<input type='keyboard' bus='virtio'/>",
        "balloon": "<memballoon model='virtio' autodeflate='on' freePageReporting='on'>"
        "<stats period='10'/></memballoon>",
        "rng": "<rng model='virtio'><rate bytes='64'/><backend model='builtin'/></rng>",
        "watchdog": "<watchdog model='i6300esb' action='poweroff'/><panic model='isa'/>",
        "numa": f"<top><maxMemory slots='2'>262144</maxMemory>"
        f"<cpu><numa>{CELLS}</numa></cpu></top>",
        "memory allocated": "<top><memoryBacking><nosharepages/><allocation mode='immediate'/>"
        "</memoryBacking></top>",
        "sleep": "<top><pm><suspend-to-mem enabled='yes'/></pm></top>",
    },
    MENDED: {
        "screen qxl": f"{SPICE}<video><model type='qxl' heads='2'/></video>",
        "screen cirrus": f"{VNC}<video><model type='cirrus' vram='9216'/></video>",
        "screen vmvga": f"{VNC}<video><model type='vmvga'/></video>",
        "screen without video": VNC,
        "screen without model": f"{VNC}<video/>",
        "screen with smartcard": f"{SPICE}<video><model type='virtio'/></video>"
        "<smartcard mode='passthrough' type='spicevmc'/><redirdev bus='usb' type='spicevmc'/>",
        "reader": "<controller type='ccid'/>",
        "scsi spare": "<controller type='scsi'/>",
    },
    REFUSED: {
        "scsi implied": disk("sdb", ""),
        "scsi without model": "<controller type='scsi'/>" + disk("sdb", "scsi"),
        "stick": disk("sdd", "usb"),
        "overlay on vmdk": disk("vdb", "virtio", backed_by("vmdk")),
        "screen ramfb": "<video><model type='ramfb'/></video>",
        "ne2000": "<interface type='user'><model type='ne2k_pci'/></interface>",
        "serial usb": "<serial type='pty'><target type='usb-serial'/></serial>",
        "sound": "<sound model='usb'/>",
        "ohci": "<controller type='usb' index='1' model='pci-ohci'/>",
        "shmem": f"<shmem name='{NAME}'><model type='ivshmem-plain'/><size>1048576</size></shmem>",
        "memory shared": "<top><memoryBacking><source type='memfd'/><access mode='shared'/>"
        "</memoryBacking></top>",
    },
}
MACHINES = {
    PASSES: ["q35", "pc", "pc-i440fx-2.4", "pc-q35-4.0.1"],
    MENDED: ["pc-q35-rhel9.4.0", "pc-q35-10.2", "pc-i440fx-jammy", "pc-1.3"],
}
VERDICTS = {name: verdict for verdict, parts in PARTS.items() for name in parts}


def domain_xml(machine, names):
    root = parse(f"""
        <domain type='{DOMAIN_TYPE}'>
          <name>{NAME}</name><memory>131072</memory><vcpu>2</vcpu>
          <os><type arch='x86_64' machine='{machine}'>hvm</type></os>
          <features><acpi/></features>
          <devices>
            <emulator>{SYSTEM_QEMU}</emulator>
            <controller type='usb' model='qemu-xhci'/>
            {disk("vda", "virtio")}{"".join(PARTS[VERDICTS[name]][name] for name in names)}
          </devices>
        </domain>""")
    for top in root.findall("devices/top"):
        root.extend(top)
        top.getparent().remove(top)
    return root


def others_emulator(host):
    """The system's QEMU under another name, which libvirt believes to know all MACHINES."""
    link = host.path(OTHERS_QEMU)
    if not link.is_symlink():
        link.symlink_to(SYSTEM_QEMU)
        host.virsh("domcapabilities", "--emulatorbin", SYSTEM_QEMU)
        folder = host.path("/var/cache/libvirt/qemu/capabilities")
        source, target = (
            folder / f"{hashlib.sha256(each.encode()).hexdigest()}.xml"
            for each in (SYSTEM_QEMU, OTHERS_QEMU)
        )
        known = parse(source.read_bytes())
        child(known, "emulator").text = OTHERS_QEMU
        for model in known.findall("machine[@name='pc-q35-7.2']"):
            for name in MACHINES[MENDED]:
                attributes = {**model.attrib, "name": name}
                attributes.pop("alias", "")
                model.addnext(known.makeelement("machine", attributes))
        target.write_text(serialize(known))
    return OTHERS_QEMU


@contextmanager
def defined(host, root):
    guest = Guest(host, NAME)
    if root.find("os/type").get("machine") in MACHINES[MENDED]:
        root.find("devices/emulator").text = others_emulator(host)
    try:
        for source in root.iterfind(".//source[@file]"):
            format = source.xpath("string(../format/@type | ../driver/@type)")
            host.run("qemu-img", "create", "-q", "-f", format, source.get("file"), "1M")
        host.virsh("define", "/dev/stdin", input=serialize(root))
        yield guest
    finally:
        guest.remove()


def verdict_of(findings):
    blocking = [each for each in findings if each.blocking]
    if not all(each.automatic for each in blocking):
        return REFUSED
    return MENDED if blocking else PASSES


def assert_verdict_holds(host, tmp_path, root, expected):
    (tmp_path / "domain.xml").write_text(serialize(root))
    assert verdict_of(specvm.check(tmp_path / "domain.xml")) == expected
    with defined(host, root) as guest:
        original, findings = settled_xml(guest), specvm.check(NAME, uri=host.uri)
        assert verdict_of(findings) == expected
        if expected != PASSES:
            # The control: without the fix, it does not start.
            forced = parse(original)
            child(child(forced, "devices"), "emulator").text = EMULATOR
            write_settings(forced, Settings(journal=f"{SOCKETS}/{NAME}.journal"))
            said = complaint(host.virsh, "create", "/dev/stdin", input=serialize(forced))
            host.path(f"{SOCKETS}/{NAME}.journal").unlink(missing_ok=True)
            assert any(word in said for word in ("speculation:", "machine", "QEMU", "driver"))
        if expected == REFUSED:
            with pytest.raises(specvm.DomainError):
                enable(guest, allow=[])
            assert guest.xml() == original
            return

        notes = " ".join(enable(guest, allow=[]).notes)
        assert all(f"Fixed: {each.device}" in notes for each in findings if each.blocking)
        assert specvm.check(NAME, uri=host.uri) == []
        guest.virsh("start")
        with closing(guest.connect()) as vm:
            vm.begin().fail()
        guest.virsh("destroy")
        specvm.disable(NAME, uri=host.uri)
        assert guest.xml() == original


@pytest.fixture
def libvirt(libvirt, monkeypatch):
    """`check` looks for the emulator where `enable` would."""
    monkeypatch.setenv("SPECVM_QEMU", EMULATOR)
    return libvirt


def compatible(names):
    """The first of each kind."""
    return list({name.split()[0]: name for name in reversed(names)}.values())


@pytest.mark.parametrize(
    ("machine", "names", "expected"),
    [
        ("pc-q35-rhel9.4.0", ["screen without video", "reader", "scsi spare"], MENDED),
        ("pc", ["screen with smartcard", *PARTS[PASSES]], MENDED),
        ("q35", ["scsi implied"], REFUSED),
    ],
    ids=["implied", "all", "refused"],
)
def test_verdict_holds_for_many_parts_at_once(libvirt, tmp_path, machine, names, expected):
    assert_verdict_holds(libvirt, tmp_path, domain_xml(machine, compatible(names)), expected)


@pytest.mark.long
@pytest.mark.parametrize("name", VERDICTS)
def test_verdict_holds_for_each_part(libvirt, tmp_path, name):
    assert_verdict_holds(libvirt, tmp_path, domain_xml("q35", [name]), VERDICTS[name])


@pytest.mark.long
@pytest.mark.parametrize(
    ("expected", "machine"), [(verdict, each) for verdict in MACHINES for each in MACHINES[verdict]]
)
def test_verdict_holds_for_each_machine(libvirt, tmp_path, expected, machine):
    assert_verdict_holds(libvirt, tmp_path, domain_xml(machine, []), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(6))
def test_verdict_holds_for_random_domains(libvirt, tmp_path, seed):
    dice = random.Random(seed)
    machine = dice.choice([*MACHINES[PASSES][:2], *MACHINES[MENDED][:3]])
    names = dice.sample([*PARTS[PASSES], *PARTS[MENDED]], 10)
    names = compatible(dice.sample(list(PARTS[REFUSED]), seed % 3 == 2) + names)
    verdicts = {PASSES if machine in MACHINES[PASSES] else MENDED, *map(VERDICTS.get, names)}
    expected = next(each for each in (REFUSED, MENDED, PASSES) if each in verdicts)
    assert_verdict_holds(libvirt, tmp_path, domain_xml(machine, names), expected)


@pytest.mark.long
@pytest.mark.parametrize("machine", ["pc-i440fx-rhel7.3.0", "pc-q35-rhel8.1.0"])
def test_linux_rolls_back_on_the_old_machines_that_enable_chooses(define, machine):
    guest = define(machine=machines.nearest(machine))
    enable(guest)
    guest.start()
    for _ in range(5):
        assert_rollback_works(guest)


def test_check_tells_what_enable_would_stop_at(libvirt, monkeypatch):
    with defined(libvirt, domain_xml("q35", [])):
        monkeypatch.setenv("SPECVM_QEMU", "/opt/not installed")
        (finding,) = (each for each in specvm.check(NAME, uri=libvirt.uri) if each.blocking)
        with pytest.raises(specvm.DomainError, match="not installed") as refusal:
            specvm.enable(NAME, uri=libvirt.uri)
    assert finding.fix in str(refusal.value)


def test_disable_gives_the_machine_back_after_an_edit_beside_it(libvirt):
    with defined(libvirt, domain_xml("pc-q35-10.2", [])) as guest:
        enable(guest, allow=[])
        edited = guest.xml().replace("<boot dev='hd'/>", "<boot dev='cdrom'/>")
        libvirt.virsh("define", "/dev/stdin", input=edited)
        specvm.disable(NAME, uri=libvirt.uri)
        root = parse(guest.xml())
    assert root.xpath("os/type/@machine | os/boot/@dev") == ["pc-q35-10.2", "cdrom"]


def test_known_machines_are_those_of_our_qemu():
    listed = subprocess.check_output([qemu_binary(), "-machine", "help"], text=True)
    names = {line.split()[0] for line in listed.splitlines()[1:]}
    assert {name for name in names if name.startswith(("pc", "q35"))} == machines.KNOWN


@pytest.mark.parametrize(
    ("machine", "nearest"),
    [
        ("pc-q35-rhel9.4.0", "pc-q35-8.2"),
        ("pc-q35-rhel8.1.0", "pc-q35-3.1"),
        ("pc-q35-rhel10.0.0", "pc-q35-9.1"),
        ("pc-i440fx-rhel7.6.0", "pc-i440fx-2.12"),
        ("rhel6.6.0", "pc-i440fx-2.6"),
        ("pc-q35-10.2", "pc-q35-10.0"),
        ("pc-0.14", "pc-i440fx-2.6"),
        ("pc-q35-jammy-hpb", "pc-q35-6.2"),
        ("pc-i440fx-plucky", "pc-i440fx-10.0"),
        ("ubuntu-q35", "pc-q35-10.0"),
        ("pc-q35-" + "9" * 5000 + ".1", "pc-q35-10.0"),
        ("microvm", None),
        ("pcx", None),
    ],
    ids=lambda name: str(name)[:20],
)
def test_nearest_machine_keeps_the_chipset_and_the_age(machine, nearest):
    assert machines.nearest(machine) == nearest
