# SPDX-License-Identifier: GPL-2.0-or-later
"""test_selinux.py runs this in the nested host, where it starts QEMU as libvirt would.

The host's system files have no labels, so the kernel only logs what the policy denies.
"""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import specvm
from lab.host import PATIENCE, run, wait_for
from lab.machines.vm import qemu_binary
from specvm.domains.selinux import label_files
from specvm.virt.document import parse

_UUID = "5e110000-0000-4000-8000-000000000001"
_HARMLESS = (
    # libvirt's daemon would have set these up, or the host's own labels would allow them.
    r'dev="(overlay|9p|devtmpfs|pipefs)"|kernel_t',
    # Any QEMU tries these. It needs the last only for TCG.
    r'dev="(proc|sysfs)"|io_uring|\{ execmem \}',
    # The one rule that docs/install.md has Debian's users add.
    r"\{ map \}.*svirt_tmpfs_t",
)


def set_label(path, kind, level="s0"):
    label = f"system_u:object_r:{kind}:{level}"
    os.setxattr(path, "security.selinux", label.encode(), follow_symlinks=False)


def denials():
    """Since the last call."""
    lines = run("dmesg", "--read-clear").splitlines()
    found = [line for line in lines if re.search(r"avc: +denied.* scontext=\S+:svirt_t", line)]
    print(*found, sep="\n")
    return [line for line in found if not re.search("|".join(_HARMLESS), line)]


class Site:
    """A folder of images, as `protect` leaves it."""

    def __init__(self, folder):
        self.image, self.socket = folder / "disk.raw", folder / "run/qmp"
        self.journal = folder / f"libvirt-{_UUID}.specvm/journal"
        self.emulator = folder / "specvm-qemu"
        folder.mkdir()
        set_label(folder, "virt_image_t")
        for each in (self.journal, self.socket):
            each.parent.mkdir()
        set_label(self.socket.parent, "svirt_image_t")
        self.image.write_bytes(bytes(1 << 20))
        for each in (self.journal, Path(f"{self.image}.specvm-marker")):
            each.touch()
        shutil.copy(qemu_binary(), self.emulator)
        set_label(self.emulator, "lib_t")
        (folder / "qemu-bundle").symlink_to(qemu_binary().resolve().with_name("qemu-bundle"))
        set_label(folder / "qemu-bundle", "lib_t")
        folder.chmod(0o111)  # as root's is to libvirt's QEMU

    @contextmanager
    def started(self, level=None, hook=True):
        option = f"speculation,id=spec,xsync=on,journal={self.journal},journal-size=4M"
        words = [self.emulator, "-S", "-nodefaults", "-display", "none", "-m", "16"]
        words += ["-object", option, "-drive", f"if=virtio,format=raw,file={self.image}"]
        words += ["-qmp", f"unix:{self.socket},server=on,wait=off"]
        if level:
            label = f"system_u:system_r:svirt_t:{level}"
            words = ["sh", "-ec", 'printf %s "$0" >/proc/self/attr/exec; exec "$@"', label, *words]
            words = ["setpriv", "--bounding-set=-all", *words]
            set_label(self.image, "svirt_image_t", level)
        if level and hook:
            label_files(
                parse(f"""
                <domain xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
                  <devices><emulator>{self.emulator}</emulator>
                  <disk type='file'><source file='{self.image}'/></disk></devices>
                  <seclabel model='selinux'><label>{label}</label></seclabel>
                  <qemu:commandline>
                    <qemu:arg value='-object'/><qemu:arg value='{option}'/>
                  </qemu:commandline>
                </domain>""")
            )
        self.socket.unlink(missing_ok=True)
        with subprocess.Popen(words, stdin=subprocess.DEVNULL) as process:
            try:
                wait_for(lambda: process.poll() or self.socket.exists(), "QEMU's monitor")
                with specvm.connect(str(self.socket), timeout=PATIENCE) as vm:
                    yield vm
            finally:
                process.kill()


def test_standby_takes_over_and_starts_again_with_other_categories(tmp_path):
    Path("/proc/sys/kernel/printk_ratelimit").write_text("0")
    here, there = Site(tmp_path / "here"), Site(tmp_path / "there")
    link = {"uri": "tcp:127.0.0.1:7400"}
    with here.started() as primary, there.started("s0:c1,c2") as standby:
        standby.qmp("speculation-standby", link | {"from-paused": True})
        primary.qmp("speculation-replicate", link | {"timeout-ms": 120000})
        wait_for(lambda: primary.status().replication.state == "protected", "the sync")
        standby.qmp("speculation-takeover")
        standby.keep("clean")
        standby.begin().fail()
    assert denials() == []

    with there.started("s0:c3,c4") as vm:
        assert [point.name for point in vm.history().points] == ["clean"]
    assert denials() == []

    # The control.
    with there.started("s0:c5,c6", hook=False):
        pass
    assert any('name="journal"' in line for line in denials())
