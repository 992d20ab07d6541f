# SPDX-License-Identifier: GPL-2.0-or-later
"""specvm's AppArmor rules, under Debian's libvirt profiles in a nested host that enforces them."""

import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from xml.sax.saxutils import quoteattr

import pytest

from lab.host import LabError
from lab.hosts.nested import nested_host
from lab.packages import unpacked
from specvm.domains.apparmor import rules, with_rules
from specvm.virt.document import parse
from tests.support.installing import installed

IMAGES = "/var/lib/libvirt/images"
# libvirt's own helper takes no more than this.
IMAGE = f"{IMAGES}/web 1, 'new'.img"
HOOK = "/etc/libvirt/hooks/qemu.d/specvm"
OTHER_JOURNAL = f"{IMAGES}/other.specvm-journal"

# Any QEMU 10 looks at tunables that an older libvirt's rules lack, and does without them.
_OPTIONAL_READ = re.compile(r'name="/(proc|sys)/.* denied_mask="r"')

# Only its firmware runs. What needs a rule is QEMU's work, not the guest's.
DOMAIN = f"""
    <domain type='qemu'>
      <name>web1</name>
      <memory unit='MiB'>64</memory>
      <os><type arch='x86_64' machine='q35'>hvm</type></os>
      <features><acpi/></features>
      <devices>
        <emulator>/usr/bin/qemu-system-x86_64</emulator>
        <disk type='file'><source file={quoteattr(IMAGE)}/><target dev='vda' bus='virtio'/></disk>
        <controller type='usb' model='none'/>
        <memballoon model='none'/>
      </devices>
    </domain>"""


@pytest.fixture
def prefix():
    # Not under tmp_path, which QEMU's user cannot enter.
    with tempfile.TemporaryDirectory(prefix="specvm prefix, ", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        installed(PREFIX=folder, DESTDIR="/")
        yield Path(folder)


@pytest.mark.long
@pytest.mark.root
@pytest.mark.timeout(3600)
@pytest.mark.own_host
def test_confined_domain_speculates_and_reaches_only_its_own_files(prefix):
    packages = [str(unpacked(name)) for name in ("apparmor", "libvirt-daemon-system")]
    with nested_host(apparmor=True) as host:

        def sh(script):
            path = shlex.quote(f"{prefix}/bin")
            return host.run("sh", "-ec", f"unset SPECVM_QEMU; PATH={path}:$PATH; {script}")

        def hmp(line):
            return sh(shlex.join(["virsh", "qemu-monitor-command", "web1", "--hmp", line]))

        def denials(profile):
            """Since the last call."""
            denied = f'apparmor="DENIED".* profile="{profile}'
            found = [line for line in sh("dmesg -c").splitlines() if re.search(denied, line)]
            print(*found, sep="\n")
            return [line for line in found if not _OPTIONAL_READ.search(line)]

        host.run("tests/support/apparmor-host.sh", *packages)
        sh(f"""
            truncate -s 16M {shlex.quote(IMAGE)}
            install -o libvirt-qemu /dev/null {OTHER_JOURNAL}; truncate -s 1M {OTHER_JOURNAL}
            echo {shlex.quote(DOMAIN)} >/var/tmp/web1.xml; virsh define /var/tmp/web1.xml
        """)
        assert sh("cat /proc/$(cat /run/libvirtd.pid)/attr/current") == "libvirtd (enforce)"

        # The controls: without the daemon's rules, and then without the hook.
        with pytest.raises(LabError, match="Permission denied"):
            sh('virsh domcapabilities --emulatorbin "$(command -v specvm-qemu)"')
        assert denials("libvirtd")
        sh(shlex.join([f"{prefix}/lib/specvm/set-up-host", "add"]))
        sh(f"chmod -x {HOOK}; specvm enable web1 --xsync --journal-size 32M")
        with pytest.raises(LabError, match="Permission denied"):
            sh("virsh start web1")
        assert denials("libvirt-")

        sh(f"chmod +x {HOOK}; virsh start web1")
        label = sh("cat /proc/$(cat /run/libvirt/qemu/web1.pid)/attr/current")
        assert label == f"libvirt-{sh('virsh domuuid web1')} (enforce)"
        sh("virsh qemu-monitor-command web1 speculation-begin; specvm fail web1 1")
        hmp('qemu-io -d /machine/peripheral/virtio-disk0/virtio-backend "write -P 107 0 512"')
        # Only a driver that has been loaded can miss its options.
        assert "portal" in hmp("drive_add 0 if=none,driver=iscsi")
        assert "is missing" in hmp("drive_add 0 if=none,driver=rbd")
        assert denials("libvirt-") == []

        sh("specvm keep web1 clean; specvm rewind web1 clean")
        fork = sh("specvm fork web1 --from clean")
        sh(f"specvm keep {fork} own; specvm rewind {fork} own; specvm stop $(specvm fork {fork})")
        sh(f"virsh destroy {fork}; specvm export web1 clean /var/tmp/clean.qcow2")
        assert sh(f"find {IMAGES} -name '*-fork'") == ""
        assert denials("libvirt") == []

        assert "Permission denied" in hmp(f"drive_add 0 if=none,file={OTHER_JOURNAL}")
        assert any(OTHER_JOURNAL in line for line in denials("libvirt-"))

        sh("virsh destroy web1")
        assert denials("libvirt-") == []
        assert sh(f"head -c 4 {shlex.quote(IMAGE)}") == "kkkk"
        assert sh(f"cat {shlex.quote(IMAGE)}.specvm-marker") == ""

        # The confined daemon's hook recovers a crash.
        sh("virsh start web1")
        assert sh(f"cat {shlex.quote(IMAGE)}.specvm-marker") != ""
        sh("""
            kill -KILL $(cat /run/libvirt/qemu/web1.pid)
            until [ "$(virsh domstate web1)" = 'shut off' ]; do sleep 1; done
        """)
        assert sh(f"cat {shlex.quote(IMAGE)}.specvm-marker") == ""


def domain_with(journal):
    option = "speculation,id=spec,journal=" + journal.replace(",", ",,")
    return parse(f"""
        <domain xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
          <devices>
            <emulator>/opt/specvm-qemu</emulator>
            <disk><source file='/srv/a.img'/></disk>
            <disk><source file='/srv/b.iso'/><readonly/></disk>
          </devices>
          <qemu:commandline>
            <qemu:arg value='-object'/>
            <qemu:arg value={quoteattr(option)}/>
          </qemu:commandline>
        </domain>""")


def test_paths_stay_text_for_apparmors_parser(tmp_path):
    lines = rules(domain_with('/srv/**/{a,b} [c]?" rw,\n/** rw, @{HOME}^\\x2aü'))
    (tmp_path / "profile").write_text(with_rules("profile web1 {\n}\n", lines))
    parser = next(unpacked("apparmor").glob("**/apparmor_parser"))
    words = [parser, "--config-file=/dev/null", "-QK", "--dump=rule-exprs", tmp_path / "profile"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    # A pattern compiles to a class of characters, and the only ones are in our own rules.
    ours = r"qemu-bundle/.*|\.replica\\\..*|\\\.\(history.*"
    assert "[^" not in re.sub(ours, "", done.stderr)
    assert "[^" in done.stderr
    assert done.stderr.count("rule: ") == len(lines)
    assert "/srv/a.img.specvm-marker" in done.stderr
    assert "b.iso" not in done.stderr


def test_administrators_rules_stay_and_ours_are_replaced():
    theirs = "profile web1 {\n  /srv/{a,b} r,\n  ^hat {\n  }\n}\n"
    first = with_rules(theirs, rules(domain_with("/one")))
    second = with_rules(first, rules(domain_with("/two")))
    assert ('"/one' in first, '"/one' in second, '"/two' in second) == (True, False, True)
    assert second.endswith("# END specvm\n}\n")
    assert with_rules(second, []) == theirs
