# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's own apt under `specvm try --allow`."""

import hashlib
from contextlib import closing

import pytest

from lab.guests.debian import SSH_PORT, boot_debian, root_disk
from lab.guests.qemu_ga import QemuGa, qemu_ga_files
from lab.host import run, wait_for
from lab.machines.machine import Machine
from lab.network.lan import LanNic, network
from lab.network.mirror import mirror
from tests.support.guests.commanded import has_agent
from tests.support.guests.ruled import run_on
from tests.support.specvm_command import SPECVM

CONTROL = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: test\n"
INSTALL = "apt-get -o Acquire::Languages=none update && apt-get install -y greeting"


def publish_package(www, folder):
    for path, text in {"DEBIAN/control": CONTROL, "opt/greeting": "hello\n"}.items():
        (folder / path).parent.mkdir(parents=True, mode=0o755)
        (folder / path).write_text(text)
    run("dpkg-deb", "--root-owner-group", "--build", folder, www / "greeting.deb")
    package = (www / "greeting.deb").read_bytes()
    digest = hashlib.sha256(package).hexdigest()
    place = f"Filename: greeting.deb\nSize: {len(package)}\nSHA256: {digest}\n"
    (www / "Packages").write_text(CONTROL + place)


@pytest.mark.long
def test_apt_installs_a_package_from_the_allowed_mirror(tmp_path):
    # Apart from Debian's own libraries.
    libraries = {f"/opt/qga/{path.name}": path for path in qemu_ga_files().values()}
    start = tmp_path / "qemu-ga"
    start.write_text(
        '#!/bin/sh\nexec /opt/qga/ld-*.so.2 --library-path /opt/qga /opt/qga/qemu-ga "$@"'
    )
    with network() as net, mirror(net.client, tmp_path) as served:
        publish_package(served.folder, tmp_path / "package")
        machine = Machine(
            memory_mib=512,
            devices=[root_disk(tmp_path), LanNic("lan", host=net.servers[0]), QemuGa()],
            files={**libraries, "/usr/local/bin/qemu-ga": start},
            speculation={"allow": ["agent", "qga"], "journal-size": 64 << 20},
        )
        with boot_debian(machine) as vm:
            # As deb.debian.org does, this name sends apt elsewhere with an SRV record.
            vm.agent.run(f"""
                echo nameserver {net.client.address} >/etc/resolv.conf
                rm -f /etc/apt/sources.list.d/*
                echo 'deb [trusted=yes] http://apt.test/ ./' >/etc/apt/sources.list
            """)
            wait_for(lambda: has_agent(vm), "qemu-guest-agent")

            def attempt(*options):
                words = [SPECVM, "try", vm.spare_qmp, *options, "--", "sh", "-c", INSTALL]
                done = run_on(net.client, *words)
                return done, vm.agent.run("cat /opt/greeting 2>/dev/null; true")

            done, greeting = attempt("--allow", "http://other.test", "--deadline", "20s")
            assert (done.returncode, greeting, served.requests) == (1, "", [])

            with closing(net.client.connect(SSH_PORT)) as ssh:
                assert ssh.receive().startswith("SSH-")
                done, greeting = attempt("--allow", "http://apt.test/", "--dry-run")
                assert "Setting up greeting" in done.stdout, done.stderr
                assert (greeting, served.requests.count("/greeting.deb")) == ("", 1)
                assert ssh.ask("no client").startswith("Invalid SSH")

            done, greeting = attempt("--allow", "apt.test:80")
            assert (done.returncode, greeting) == (0, "hello"), done.stderr
            assert served.requests.count("/greeting.deb") == 2
