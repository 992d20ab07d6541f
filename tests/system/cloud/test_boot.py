# SPDX-License-Identifier: GPL-2.0-or-later
"""A cloud image with cloud-init and without a guest agent, from its first boot to its removal."""

import json
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

import specvm
from lab.guests.cloud import cloud_image
from lab.host import run
from lab.machines.machine import uses_kvm
from specvm.cloud.image import examine
from tests.support.specvm_command import SPECVM, command
from tests.system.project.test_docs import blocks

pytestmark = [pytest.mark.long, pytest.mark.guest, pytest.mark.downloads, pytest.mark.timeout(1800)]


def succeed(*arguments):
    done = command(*arguments)
    assert done.returncode == 0, done.stderr
    return done


def test_cloud_image_is_ready_for_try_and_keeps_what_was_committed(vms, tmp_path):
    (image := tmp_path / "Debian, latest.qcow2").symlink_to(cloud_image())
    before = examine(image)
    words = ["run", image, *([] if uses_kvm() else ["--tcg"]), "--offline"]

    first = succeed(*words, "--memory", "1G", "--disk-size", "8G")
    (domain,) = first.stdout.splitlines()

    def sh(script, *options):
        return succeed("try", domain, *options, "--", "sh", "-ec", script).stdout.strip()

    def root_gib():
        return int(sh("df -BG --output=size / | tail -n 1 | tr -dc 0-9"))

    sh("test ! -e /usr/sbin/qemu-ga; test ! -e /sys/firmware/efi; echo kept >/root/note; sync")
    sh("rm -r /root/note /etc", "--dry-run")
    assert sh("cat /root/note; hostname").split() == ["kept", "Debian-latest"]
    assert root_gib() == 8
    assert succeed(*words).stdout == first.stdout

    ssh = shlex.split(first.stderr.rpartition("To log in: ")[2])
    assert run(*ssh, "id -un; cloud-init status --wait >/dev/null; cloud-id").split() == [
        "root",
        "nocloud",
    ]
    assert run(*ssh, "systemctl is-system-running --wait") == "running\n"
    assert run(*ssh, "systemctl show --value -p NeedDaemonReload specvm-qga") == "no\n"
    assert "passwordauthentication no" in run(*ssh, "sshd -T")
    assert "169.254.169.254" not in run(*ssh, "cat /var/log/cloud-init.log")

    assert json.loads(succeed("stop", domain, "--json").stdout) == {"clean": True}
    again = json.loads(succeed(*words, "--uefi", "--disk-size", "12G", "--json").stdout)
    assert again["domain"] == domain
    assert sh("test -e /sys/firmware/efi; cat /root/note", "--dry-run") == "kept"
    assert root_gib() == 12
    assert run(*again["ssh"], "cat note") == "kept\n"

    specvm.stop(domain, remove=True)
    assert not Path(again["folder"]).exists()
    assert examine(image) == before


def test_readme_example_with_a_guest_that_is_online(tmp_path):
    """On a network of its own, where there is only one web server."""
    (example,) = blocks("README.md", "specvm run")
    (tmp_path / "page").write_text("from the host")
    get = "import urllib.request as u; print(u.urlopen('http://10.0.2.2:8000/page').read())"
    fetch = f'specvm try "$vm" --allow 10.0.2.2:8000 -- python3 -c "{get}"\n'
    with tempfile.TemporaryDirectory() as state:
        start = f"""
            export XDG_STATE_HOME={shlex.quote(state)} PATH={shlex.quote(str(SPECVM.parent))}:$PATH
            curl() {{ ln -s {shlex.quote(str(cloud_image()))} "${{2##*/}}"; }}
            ip link set lo up
            {shlex.quote(sys.executable)} -m http.server --bind 127.0.0.1 8000 &
        """
        alone = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        script = start + example.replace("specvm stop", fetch + "specvm stop")
        shown = run(*alone, "bash", "-euc", script, cwd=tmp_path).splitlines()
        assert list(Path(state, "specvm/vms").iterdir()) == []
    assert {"passwd", "b'from the host'"} <= set(shown)
