# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm check` names what QEMU would refuse; and XML that a person wrote."""

import json

import pytest

import specvm
from lab.host import REPOSITORY
from lab.hosts.libvirt_guest import Guest
from lab.hosts.libvirt_host import EMULATOR, IMAGES
from tests.support.domains import complaint, edit, enable, one_line_error

EXAMPLES = sorted((REPOSITORY / "examples").glob("*.xml"))

SECOND_DISK = f"""
    <disk type='file'><source file='{IMAGES}/web1.second'/><target dev='sdb' bus='{{}}'/></disk>"""
USB = "<controller type='usb' index='1' model='qemu-xhci'/>"

# Each with a word of its finding.
UNSUPPORTED = {
    "qxl": "<video><model type='qxl'/></video>",
    "cirrus": "<video><model type='cirrus'/></video>",
    "ne2k_pci": "<interface type='user'><model type='ne2k_pci'/></interface>",
    "lsilogic": "<controller type='scsi' model='lsilogic'/>",
    "es1370": "<sound model='es1370'/>",
    "ib700": "<watchdog model='ib700'/>",
    "iommu": "<iommu model='intel'/>",
    "filesystem": "<filesystem accessmode='mapped'><source dir='/run/lab'/><target dir='x'/>"
    "</filesystem>",
    "bus 'usb'": USB + SECOND_DISK.format("usb"),
    "USB redirection": f"{USB}<redirdev bus='usb' type='null'/>",
}
SUPPORTED = f"""
    {USB}{SECOND_DISK.format("scsi")}
    <controller type='scsi' model='virtio-scsi'/>
    <disk type='file' device='cdrom'><target dev='sdc' bus='sata'/></disk>
    <interface type='user'><model type='e1000e'/></interface>
    <input type='tablet' bus='usb'/><hub type='usb'/>
    <graphics type='spice'/><graphics type='vnc'/><video><model type='virtio'/></video>
    <sound model='ich9'/><sound model='ac97'/>
    <channel type='spicevmc'><target type='virtio' name='com.redhat.spice.0'/></channel>
    <console type='pty'><target type='virtio'/></console>
    <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
    <watchdog model='i6300esb'/><panic model='isa'/>"""


def add_devices(guest, devices):
    guest.host.run("truncate", "-s", "1M", f"{IMAGES}/web1.second")
    edit(guest, "<controller type='usb' index='0' model='none'/>", "")
    edit(guest, "</devices>", f"{devices}</devices>")


def blocking(guest):
    return [each for each in specvm.check(guest.name, uri=guest.host.uri) if each.blocking]


@pytest.mark.parametrize(
    "word",
    [pytest.param(word, marks=() if word == "qxl" else pytest.mark.long) for word in UNSUPPORTED],
)
def test_what_check_names_does_not_start(define, word):
    guest = define()
    enable(guest)
    add_devices(guest, UNSUPPORTED[word])
    (finding,) = blocking(guest)
    assert word in f"{finding.device} {finding.reason}"
    assert "speculation: device" in complaint(guest.virsh, "start", "--paused")


def test_what_check_passes_starts_and_rolls_back(define):
    guest = define()
    add_devices(guest, SUPPORTED)
    assert blocking(guest) == []
    enable(guest, allow=["console1", "channel1", "display"])
    guest.virsh("start")
    with guest.connect() as vm:
        vm.begin().fail()
        allowed = {each.name for each in vm.status().channels if each.allow}
    assert allowed == {"charconsole1", "charchannel1", "display", "charua-specvm-agent"}


def test_every_unsupported_device_is_named_and_enable_changes_nothing(libvirt, define):
    guest = define()
    add_devices(guest, "".join(UNSUPPORTED[word] for word in ("qxl", "ne2k_pci", "filesystem")))
    edit(guest, "</domain>", "<memoryBacking><locked/></memoryBacking></domain>")
    before = guest.xml()

    done = libvirt.attempt("specvm", "check", guest.name)
    assert done.returncode == 1
    for fix in ("<model type='vga'/>, or run 'specvm enable'", "<model type='virtio'/>", "a disk"):
        assert f"Use {fix}." in done.stdout
    report = json.loads(libvirt.attempt("specvm", "check", guest.name, "--json").stdout)
    assert report["supported"] is False
    assert sum(each["blocking"] for each in report["findings"]) == 4

    refusal = one_line_error(libvirt, "enable", guest.name)
    assert all(word in refusal for word in ("ne2k_pci", "filesystem x", "--no-rollback"))
    assert "locked" not in one_line_error(libvirt, "enable", guest.name, "--no-rollback")
    assert guest.xml() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_checked_without_libvirt(tmp_path, encoding):
    path = tmp_path / "domain.xml"
    devices = "<!-- old -->\r\n<shmem/><vsock/><hostdev/><interface type='vhostuser'/>"
    devices += "<disk><transient/></disk><disk><source protocol='http'/></disk>"
    path.write_text(f"<domain type='kvm'><devices>{devices}</devices></domain>", encoding)
    names = [each.device for each in specvm.check(path)]
    assert names[:4] == ["shmem", "vsock", "hostdev", "interface: type 'vhostuser'"]
    assert names[4:] == ["disk 0", "disk 1: source protocol 'http'"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not well-formed"),
        ("<domain>\n<devices></domain>", "line 2"),
        ("<network/>", "no <domain>"),
        ("<a>" * 5000, "not well-formed"),
        (" " * (11 << 20), "larger than 10 MiB"),
        (
            "<domain><commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>"
            "<arg value='-object'/><arg value='{oops'/></commandline></domain>",
            "not valid JSON",
        ),
    ],
    ids=["empty", "unclosed", "other", "deep", "huge", "json"],
)
def test_malformed_xml_is_a_clear_error(tmp_path, text, cause):
    path = tmp_path / "domain.xml"
    path.write_text(text)
    with pytest.raises(specvm.DomainError, match=cause):
        specvm.check(path)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_works_with_define_and_start_alone(libvirt, example):
    guest = Guest(libvirt, example.stem)
    # All that its comments tell the reader to adapt.
    xml = example.read_text().replace("/usr/bin/specvm-qemu", EMULATOR)
    xml = xml.replace("<domain type='kvm'", "<domain type='qemu'")
    libvirt.run("qemu-img", "create", "-q", "-f", "qcow2", guest.image, "64M")
    try:
        libvirt.virsh("define", "--validate", "/dev/stdin", input=xml)
        guest.virsh("start")
        with guest.connect() as vm:
            vm.begin().fail()
            assert vm.qmp("query-speculation")["journal"]["state"] == "active"
        assert specvm.check(example) == []
    finally:
        guest.remove()
