# SPDX-License-Identifier: GPL-2.0-or-later
"""The same under systemd, with Debian's own sshd, su, tar and shells."""

import json

import pytest

from lab.guests.debian import SSH_PORT, boot_debian, root_disk
from lab.guests.dropbear import client_key
from lab.guests.qemu_ga import PORT_NAME, qemu_ga_files
from lab.host import PATIENCE, wait_for
from lab.machines.devices import GUEST_ADDRESS, Args, Nic
from lab.machines.machine import Machine
from lab.packages import unpacked
from tests.support.guests.commanded import has_agent
from tests.support.guests.served import Served
from tests.support.terminal import on_terminal
from tests.support.trees import assert_round_trip

# Apart from Debian's own libraries. There is no udev to name the port.
START = f"""#!/bin/sh
ip link set eth0 up && ip address add {GUEST_ADDRESS}/24 dev eth0
port=/dev/$(basename "$(dirname "$(grep -l {PORT_NAME} /sys/class/virtio-ports/*/name)")")
exec /opt/qga/ld-*.so.2 --library-path /opt/qga /opt/qga/qemu-ga --path "$port" --statedir /run
"""
UNIT = "[Service]\nExecStart=/opt/qga/start\n[Install]\nWantedBy=multi-user.target\n"
SET_UP = """
    systemctl enable --now qga; systemctl disable --now postgresql
    useradd -ms /bin/bash ann; cp -r /root/.ssh /home/ann
    install -m 4755 /usr/bin/sudo /usr/local/bin  # each boot copies the first anew
    echo 'ann ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers
"""


@pytest.mark.long
@pytest.mark.guest
@pytest.mark.parametrize(("shell", "login"), [("dash", "root"), ("bash", "ann")])
def test_debian(tmp_path, shell, login):
    """The second case is as on RHEL: /bin/sh is bash, and the login needs sudo."""
    (tmp_path / "start").write_text(START)
    (tmp_path / "unit").write_text(UNIT)
    files = {f"/opt/qga/{path.name}": path for path in qemu_ga_files().values()} | {
        "/opt/qga/start": tmp_path / "start",
        "/etc/systemd/system/qga.service": tmp_path / "unit",
        "/root/.ssh/authorized_keys": client_key().with_suffix(".pub"),
    }
    sudo = unpacked("sudo")
    for path in [sudo / "usr/bin/sudo", sudo / "etc/pam.d/sudo", *sudo.glob("usr/libexec/sudo/*")]:
        files[str(path.relative_to(sudo))] = path
    port = ["-chardev", f"socket,id=qga,path={tmp_path}/qga,server=on,wait=off"]
    port += [
        "-device",
        json.dumps({"driver": "virtserialport", "chardev": "qga", "name": PORT_NAME}),
    ]
    machine = Machine(
        memory_mib=512,
        devices=[root_disk(tmp_path), Nic("net", forward=[SSH_PORT]), Args(port)],
        files=files,
        speculation={"allow": ["agent", "qga"], "journal-size": 256 << 20},
    )
    with boot_debian(machine) as vm:
        guest = Served(vm, None)
        vm.agent.run(f"ln -sf {shell} /bin/sh; {SET_UP}")
        wait_for(lambda: has_agent(vm), "qemu-guest-agent")

        done = guest.attempt("echo a; systemctl restart qga; echo b; kill $$", "--json")
        assert [json.loads(done.stdout)[key] for key in ("stdout", "returncode")] == ["a\nb\n", -15]
        assert_round_trip(tmp_path, vm.spare_qmp)
        for way in ("agent", "ssh"):
            options = [*guest.by(way, login), "--user", "nobody", "--cwd", "/usr", "--env", "A=-b"]
            done = guest.attempt('echo "$(id -un) $PWD $A"', *options)
            assert (done.returncode, done.stdout) == (0, "nobody /usr -b\n"), done.stderr
            with on_terminal(
                "try", vm.spare_qmp, *guest.by(way, login), "--shell", "--user", "root"
            ) as terminal:
                terminal.expect("root@debian:~# ")
                terminal.type("stty size; tr a b\r")
                terminal.expect("31 101")
                terminal.type("aaa\r")
                terminal.expect("bbb")
                terminal.type("\x03")
                terminal.expect("~# ")
                terminal.type("exit\r")
                terminal.expect("exited with 130. Commit?")
                terminal.type("n\r")
                assert terminal.process.wait(PATIENCE) == 130

        old = guest.boot_id()
        for way, status in ("ssh", 3), ("agent", 0):
            check = f"systemctl is-active ssh && cat /made && exit {status}"
            options = [*guest.by(way, login), "--user", "root", "--reboot", "--check", check]
            done = guest.attempt("echo it >/made", *options)
            assert (done.returncode, done.stdout) == (status, "active\nit\n"), done.stderr
            assert (guest.boot_id() == old, guest.has("/made")) == (bool(status), not status)
