# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm enable` and `disable`, on a real libvirt."""

import base64
import json
import re
import stat

import pytest

import specvm
from lab.hosts.libvirt_guest import AGENT_CHANNEL, KERNEL, Guest, install_boot_files
from lab.hosts.libvirt_host import EMULATOR, IMAGES, QEMU_USER
from lab.machines.machine import KERNEL_ARGS
from specvm.domains.selinux import image_label
from specvm.virt.document import parse
from specvm.virt.settings import Settings, read_settings
from tests.support.domains import (
    assert_rollback_works,
    complaint,
    edit,
    enable,
    one_line_error,
    settled_xml,
    without_hooks,
)
from tests.support.observe import open_ids

AWKWARD = "a, b=c 'd\" &<é>"


def files(host):
    return sorted(host.path(IMAGES).rglob("*"))


def settings(guest):
    return read_settings(parse(guest.xml()))


@pytest.fixture
def install(libvirt):
    """install(*options) defines what virt-install writes."""
    guest = Guest(libvirt, "installed")

    def install(*options):
        libvirt.run("qemu-img", "create", "-q", "-f", "qcow2", guest.image, "64M")
        xml = libvirt.run(
            *("env", "DISPLAY=:0", "virt-install", "--name", guest.name, "--memory", "256"),
            *("--import", "--disk", guest.image, "--network", "bridge=lan", "--print-xml"),
            *options,
        )
        libvirt.virsh("define", "/dev/stdin", input=xml)
        return guest

    yield install
    guest.remove()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("--osinfo debian11", marks=pytest.mark.quick),
        pytest.param("--osinfo generic", marks=pytest.mark.long),
        pytest.param("--osinfo win10", marks=pytest.mark.long),
        pytest.param("--osinfo debian11 --graphics vnc", marks=pytest.mark.long),
        pytest.param("--osinfo debian11 --graphics none", marks=pytest.mark.long),
        pytest.param("--osinfo debian11 --boot uefi", marks=pytest.mark.long),
    ],
)
def test_what_virt_install_writes_starts_in_the_sandbox_and_comes_back(libvirt, install, options):
    guest = install(*options.split())
    original, before = settled_xml(guest), files(libvirt)
    assert "/usr/bin/qemu-system-x86_64" in original

    said = libvirt.specvm("enable", guest.name, "--xsync")
    assert "generation ID" in said
    assert ("USB redirection" in said) == ("<redirdev" in original)
    assert ("qxl" in said) == ("qxl" in original)
    assert libvirt.specvm("check", guest.name) == f"{guest.name} can speculate."

    guest.virsh("start")
    status = (libvirt.qemu_process(guest.name) / "status").read_text()
    assert re.search(rf"^Uid:\s+{QEMU_USER}\s", status, re.MULTILINE)
    assert re.search(r"^Seccomp:\s+2$", status, re.MULTILINE)
    assert re.search(r"^CapEff:\s+0+$", status, re.MULTILINE)
    first = libvirt.specvm("begin", guest.name)
    libvirt.specvm("fail", guest.name, first)
    libvirt.specvm("commit", guest.name, libvirt.specvm("begin", guest.name))
    assert json.loads(libvirt.specvm("status", guest.name, "--json"))["xsync"] is True
    guest.virsh("destroy")

    libvirt.specvm("disable", guest.name)
    assert (guest.xml(), files(libvirt)) == (original, before)


@pytest.mark.long
def test_linux_rolls_back_among_virt_installs_devices(libvirt, install):
    boot = f"kernel={KERNEL},initrd={install_boot_files(libvirt)},kernel_args='{KERNEL_ARGS}'"
    socket = Guest(libvirt, "installed").agent_socket
    port = f"unix,mode=bind,path={socket},target.type=virtio,target.name=agent,alias.name=ua-agent"
    guest = install(
        *("--osinfo", "debian11", "--boot", boot, "--channel", port, "--channel", "spicevmc")
    )
    enable(guest, xsync=True)
    guest.start()
    for _ in range(5):
        assert_rollback_works(guest)
    guest.virsh("screenshot", f"{IMAGES}/installed.png")
    guest.virsh("shutdown")
    guest.wait_state("shut off")


@pytest.mark.long
@pytest.mark.parametrize("uri", ["qemu:///session", "qemu+tcp://127.0.0.1/system"])
def test_an_operator_needs_no_root(libvirt, uri):
    """The test's Python may be root's alone, so it keeps the right to read."""
    home = "/run/lab/home"
    user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    user += ["env", f"HOME={home}", f"LIBVIRT_DEFAULT_URI={uri}"]
    folder = home if "session" in uri else IMAGES
    guest = Guest(libvirt, "theirs", folder)
    libvirt.run("install", "-d", "-o", "65534", home)
    libvirt.run("qemu-img", "create", "-q", "-f", "qcow2", guest.image, "64M")
    libvirt.run("chown", "65534", guest.image)
    xml = f"""
        <domain type='qemu'>
          <name>theirs</name><memory>65536</memory><os><type arch='x86_64'>hvm</type></os>
          <devices><disk type='file'>
            <driver type='qcow2'/><source file='{guest.image}'/><target dev='vda'/>
          </disk></devices>
        </domain>"""
    libvirt.path(f"{home}/theirs.xml").write_text(xml)
    try:
        libvirt.run(*user, "virsh", "define", f"{home}/theirs.xml")
        libvirt.run(*user, "specvm", "enable", "theirs")
        libvirt.run(*user, "virsh", "start", "theirs")
        assert libvirt.run(*user, "specvm", "begin", "theirs") == "1"
        libvirt.run(*user, "virsh", "destroy", "theirs")
        libvirt.run(*user, "specvm", "disable", "theirs")
        assert not list(libvirt.path(folder).glob("*specvm*"))
    finally:
        guest.remove()


def test_harmless_fixes_are_made_named_and_undone(libvirt, define):
    qxl = "<video><model type='qxl'/></video>"
    guest = define(devices=f"<graphics type='vnc' passwd='hush'/>{qxl}{qxl}")
    edit(guest, "model='none'/>", "model='qemu-xhci'/><redirdev bus='usb' type='null'/>")
    original = settled_xml(guest)

    change = enable(guest)
    for word in ("video 0: model 'qxl'", "video 1", "USB redirection", "generation ID"):
        assert word in "".join(change.notes)
    (generation,) = (note for note in change.notes if "generation ID" in note)
    assert "Fixed" not in generation
    assert "vmgenid driver" in generation
    root = parse(guest.xml())
    assert root.xpath("devices/video/model/@type") == ["vga", "virtio"]
    assert not root.xpath("devices/interface/driver/@name")
    assert root.xpath("genid")
    assert not root.xpath("//redirdev")

    assert root.xpath("devices/graphics/@passwd") == ["hush"]
    assert "hush" not in change.diff
    assert b"hush" not in base64.b64decode(root.find("metadata")[0].text)
    specvm.disable(guest.name, uri=libvirt.uri)
    assert guest.xml() == original


def test_dry_run_shows_the_change_and_makes_none(libvirt, define):
    guest = define()
    before = guest.xml(), files(libvirt)
    diff = libvirt.specvm("enable", "--dry-run", guest.name).splitlines()
    assert "-    <emulator>/usr/bin/qemu-system-x86_64</emulator>" in diff
    assert f"+    <emulator>{EMULATOR}</emulator>" in diff
    assert (guest.xml(), files(libvirt)) == before

    enable(guest)
    before = guest.xml(), files(libvirt)
    diff = libvirt.specvm("disable", "-n", guest.name).splitlines()
    assert f"-    <emulator>{EMULATOR}</emulator>" in diff
    assert (guest.xml(), files(libvirt)) == before


def test_enabling_again_changes_only_the_options_that_are_given(libvirt, define):
    guest = define()
    original = settled_xml(guest)
    assert enable(guest, xsync=True, hints=False).changed
    libvirt.specvm("libvirt-hook", "add")
    enabled = guest.xml()
    assert libvirt.specvm("enable", guest.name) == f"{guest.name} is already enabled."
    assert guest.xml() == enabled

    libvirt.specvm(
        *("enable", guest.name, "--held-limit", "1.5 MiB", "--allow", "serial0, net0"),
        *("--early-replica", "443,80"),
    )
    now = settings(guest)
    assert (now.xsync, now.others["held-limit"]) == (True, "1572864")
    assert now.allow == ("charua-specvm-agent", "charserial0", "hostnet0")
    assert now.early_replica == ("80", "443")
    libvirt.specvm("enable", guest.name, "--no-xsync", "--allow", "none", "--early-replica=none")
    now = settings(guest)
    assert (now.xsync, now.allow, now.early_replica) == (False, ("charua-specvm-agent",), ())

    assert specvm.disable(guest.name, uri=libvirt.uri).changed
    assert libvirt.specvm("disable", guest.name) == f"{guest.name} is not enabled."
    assert guest.xml() == original


def test_what_others_wrote_before_and_since_is_kept(libvirt, define):
    guest = define()
    foreign = """
        <metadata><app:x xmlns:app='urn:app' a='1'><app:y>text</app:y></app:x></metadata>
        <commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>
          <arg value='-object'/><arg value='iothread,id=theirs'/><env name='A' value='b'/>
        </commandline>
        </domain>"""
    edit(guest, "</domain>", foreign)
    original = settled_xml(guest)
    enable(guest)
    for text in ("<app:y>text</app:y>", "iothread,id=theirs", "env name='A'"):
        assert text in guest.xml()

    guest.virsh("desc", "--config", "later")
    specvm.disable(guest.name, uri=libvirt.uri)
    assert guest.xml().replace("  <description>later</description>\n", "", 1) == original
    assert "later" in guest.xml()


def test_a_device_that_was_edited_since_stays_as_it_is(libvirt, define):
    guest = define(devices="<video><model type='qxl'/></video>")
    enable(guest)
    edit(guest, "type='vga' vram='16384'", "type='virtio'")
    specvm.disable(guest.name, uri=libvirt.uri)
    assert parse(guest.xml()).xpath("devices/video/model/@type") == ["virtio"]
    assert "specvm" not in guest.xml()


def test_journal_and_markers_belong_to_qemu_in_a_folder_of_root(libvirt, define):
    guest = define()
    enable(guest)
    journal = libvirt.path(settings(guest).journal)
    marker = libvirt.path(f"{guest.image}.specvm-marker")
    assert stat.S_IMODE(libvirt.path(IMAGES).stat().st_mode) == 0o711
    for path, mode in ((journal.parent, 0o700), (journal, 0o600), (marker, 0o644)):
        assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) == (QEMU_USER, mode)

    libvirt.run("chown", "0:0", settings(guest).journal)
    marker.unlink()
    assert "marker" in libvirt.specvm("check", guest.name)
    libvirt.specvm("enable", guest.name)
    assert (journal.stat().st_uid, marker.stat().st_uid) == (QEMU_USER, QEMU_USER)


def test_a_domain_with_a_user_of_its_own_gets_the_journal(libvirt, define):
    guest = define()
    label = "<seclabel type='static' model='dac' relabel='yes'><label>+701:+702</label></seclabel>"
    edit(guest, "</domain>", f"{label}</domain>")
    enable(guest)
    status = libvirt.path(settings(guest).journal).stat()
    assert (status.st_uid, status.st_gid) == (701, 702)


@pytest.mark.parametrize(
    ("seclabel", "level"),
    [
        ("model='selinux'><label>u:r:t:s0:c3</label><imagelabel>{}s0:c3</imagelabel>", "s0:c3"),
        ("model='selinux' relabel='no'><label>u:r:svirt_t:s0:c1,c2</label>", "s0:c1,c2"),
        ("model='selinux' type='none'>", None),
        ("model='dac'><label>+1:+1</label>", None),
    ],
)
def test_selinux_label_follows_the_domain(seclabel, level):
    kind = "system_u:object_r:svirt_image_t:"
    root = parse(f"<domain><seclabel {seclabel.format(kind)}</seclabel></domain>")
    assert image_label(root) == (level and kind + level)


def test_awkward_names_and_paths_stay_text_and_need_no_metadata(libvirt, define):
    folder = f"{IMAGES}/{AWKWARD}"
    libvirt.run("install", "-d", "-m", "0711", folder)
    guest = define(AWKWARD, folder=folder)
    libvirt.specvm("enable", AWKWARD, "--allow", AGENT_CHANNEL)
    guest.virsh("metadata", "--config", "--remove", "--uri", "urn:specvm:domain:1")
    guest.start()
    assert_rollback_works(guest)
    id = libvirt.specvm("begin", guest.virsh("domuuid"))
    with guest.connect() as vm:
        assert open_ids(vm) == [int(id)]
        assert vm.status().journal.path.startswith(f"{folder}/libvirt-")
    libvirt.kill_qemu(AWKWARD)

    libvirt.specvm("disable", AWKWARD)
    assert settings(guest) is None
    assert "<emulator>/usr/bin/qemu-system-x86_64</emulator>" in guest.xml()
    assert [path.name for path in libvirt.path(folder).iterdir()] == [f"{AWKWARD}.qcow2"]


def test_a_clone_gets_a_journal_of_its_own(libvirt, define):
    first, second = define("first"), define("second")
    enable(first)
    theirs = settings(first).journal
    command_line = re.search(r"<qemu:commandline>.*</qemu:commandline>", first.xml(), re.DOTALL)[0]
    namespace = "xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'"
    edit(second, "</domain>", command_line.replace(">", f" {namespace}>", 1) + "</domain>")

    assert "another domain's" in libvirt.attempt("specvm", "check", "second").stdout
    edit(second, ",allow=charua-specvm-agent", "")
    edit(second, "/usr/bin/qemu-system-x86_64", EMULATOR)
    libvirt.specvm("enable", "first")
    assert "as after virt-clone" in complaint(second.virsh, "start", "--paused")
    # It has run on that journal all the same, and crashed.
    with without_hooks(libvirt):
        second.virsh("start", "--paused")
        libvirt.kill_qemu("second")
    assert "undrained" in libvirt.specvm("journal", "inspect", theirs)
    enable(second)
    assert "clean" in libvirt.specvm("journal", "inspect", theirs)
    assert settings(second).journal != theirs
    specvm.disable("second", uri=libvirt.uri)
    assert libvirt.path(theirs).exists()


@pytest.mark.parametrize(
    "written",
    [
        "speculation,id=spec,xsync=on,journal=/a,,b,allow=x,allow=y",
        "qom-type=speculation,id=spec,journal=/a,,b,allow=x,xsync=yes,allow=y,",
        '{"qom-type": "speculation", "id": "spec", "xsync": true, "journal": "/a,b",'
        ' "allow": ["x", "y"]}',
    ],
)
def test_the_object_is_read_in_each_of_qemus_notations(written):
    root = parse(
        "<domain><commandline xmlns='http://libvirt.org/schemas/domain/qemu/1.0'>"
        f"<arg value='--object'/><arg value='{written}'/></commandline></domain>"
    )
    assert read_settings(root) == Settings(journal="/a,b", xsync=True, allow=("x", "y"))


def test_errors_are_one_line_and_leave_nothing_half_made(libvirt, define):
    guest = define()
    libvirt.run("install", "-d", "-m", "0700", "/run/closed")
    libvirt.run("ln", "-sf", EMULATOR, "/run/closed/qemu")
    before = guest.xml(), files(libvirt), libvirt.virsh("pool-list", "--all")
    for words, cause in [
        (["enable", "nobody"], "no such domain"),
        (["disable", "nobody"], "no such domain"),
        (["begin", "web1"], "not running"),
        (["enable", "./web1.xml"], "virsh define"),
        (["enable", "web1", "-c", "qemu+tcp://127.0.0.1:1/system"], "cannot connect"),
        (["enable", "web1", "--emulator", "/nowhere/qemu"], "--emulator"),
        (["enable", "web1", "--emulator", "/run/closed/qemu"], "'/run/closed' keeps"),
        (["enable", "web1", "--journal", "relative"], "absolute"),
        (["enable", "web1", "--journal", "/nowhere/journal"], "/nowhere"),
        (["enable", "web1", "--journal", "/run/closed"], "not specvm's"),
        (["enable", "web1", "--journal", guest.image], "not specvm's"),
        (["enable", "web1", "--journal-size", "1K"], "out of range"),
        (["enable", "web1", "--allow", "net7"], "serial0"),
    ]:
        assert cause in one_line_error(libvirt, *words)
    assert (guest.xml(), files(libvirt), libvirt.virsh("pool-list", "--all")) == before


def test_files_are_removed_again_if_libvirt_refuses_the_xml(libvirt, define):
    guest = define()
    # The alias that the guest agent's channel would get.
    edit(guest, "ua-agent", "ua-specvm-agent")
    before = guest.xml(), files(libvirt)
    assert "libvirt refuses" in one_line_error(libvirt, "enable", guest.name)
    assert (guest.xml(), files(libvirt)) == before


def test_a_running_domain_is_told_to_restart(libvirt, define):
    guest = define()
    guest.virsh("start", "--paused")
    assert "virsh shutdown" in libvirt.specvm("enable", guest.name)
    assert "specvm enable" in one_line_error(libvirt, "begin", guest.name)
    guest.virsh("destroy")
    guest.virsh("start", "--paused")
    assert libvirt.specvm("begin", guest.name) == "1"
