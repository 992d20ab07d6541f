# SPDX-License-Identifier: GPL-2.0-or-later
"""A real Ceph cluster or iSCSI target with one disk, on the loopback of a libvirt host.

Both demand a login, whose secret libvirt has. They end with their host.
"""

import base64
import uuid
from dataclasses import dataclass

from lab.host import wait_for
from lab.hosts.libvirt_host import LibvirtHost

SIZE_MIB = 16

_FOLDER = "/var/lib/storage"
_TARGET = "iqn.2001-01.test.lab:disks"


@dataclass(frozen=True)
class NetworkDisk:
    """`source` goes into a <disk>. The journal calls it `address`; `login` has the secret too."""

    host: LibvirtHost
    source: str
    address: str
    login: str
    secret: str
    _export: tuple[str, ...]

    def start(self, length: int) -> bytes:
        """What the server has, without QEMU."""
        self.host.path(f"{_FOLDER}/copy").unlink(missing_ok=True)
        self.host.run(*self._export, f"{_FOLDER}/copy")
        return self.host.path(f"{_FOLDER}/copy").read_bytes()[:length]


def _define_secret(host: LibvirtHost, usage: str, in_base64: str) -> None:
    id = str(uuid.uuid4())
    xml = f"<secret private='yes'><uuid>{id}</uuid>{usage}</secret>"
    host.virsh("secret-define", "/dev/stdin", input=xml)
    host.virsh("secret-set-value", id, "--file", "/dev/stdin", input=in_base64)


def iscsi_disk(host: LibvirtHost) -> NetworkDisk:
    image, password = f"{_FOLDER}/lun", "open-sesame-1234"
    host.run("mkdir", "-p", _FOLDER)
    host.run("truncate", "-s", f"{SIZE_MIB}M", image)
    host.start("tgtd", "tgtd", "--foreground", "--iscsi", "portal=127.0.0.1:3260")
    wait_for(lambda: not host.attempt("tgtadm", "--mode=sys", "--op=show").returncode, "tgtd")
    for words in (
        f"--mode=target --op=new --tid=1 --targetname={_TARGET}",
        f"--mode=logicalunit --op=new --tid=1 --lun=1 --backing-store={image}",
        f"--mode=account --op=new --user=vm --password={password}",
        "--mode=account --op=bind --tid=1 --user=vm",
        "--mode=target --op=bind --tid=1 --initiator-address=127.0.0.1",
    ):
        host.run("tgtadm", "--lld=iscsi", *words.split())
    usage = "<usage type='iscsi'><target>lab</target></usage>"
    _define_secret(host, usage, base64.b64encode(password.encode()).decode())
    source = f"""
        <source protocol='iscsi' name='{_TARGET}/1'><host name='127.0.0.1'/>
        <auth username='vm'><secret type='iscsi' usage='lab'/></auth></source>"""
    address = f"iscsi://127.0.0.1:3260/{_TARGET}/1"
    login = f"iscsi://vm%{password}@127.0.0.1/{_TARGET}/1"
    return NetworkDisk(host, source, address, login, password, ("cp", image))


def rbd_disk(host: LibvirtHost) -> NetworkDisk:
    """One monitor, and one OSD that keeps its objects in memory."""
    keyring = f"{_FOLDER}/keyring"
    host.run("mkdir", "-p", "/etc/ceph", "/run/ceph", f"{_FOLDER}/mon", f"{_FOLDER}/osd")
    host.path("/etc/ceph/ceph.conf").write_text(
        f"""
        [global]
        fsid = {uuid.uuid4()}
        mon host = [v2:127.0.0.1:3300,v1:127.0.0.1:6789]
        keyring = {keyring}
        osd pool default size = 1
        osd crush chooseleaf type = 0
        log file = /dev/null
        [mon]
        mon data = {_FOLDER}/mon
        mon data avail crit = 0
        mon cluster log file = /dev/null
        [osd]
        osd data = {_FOLDER}/osd
        osd objectstore = memstore
        public addr = 127.0.0.1
        cluster addr = 127.0.0.1
        """.replace("\n        ", "\n")
    )
    host.run("install", "-m", "0600", "/dev/null", keyring)
    for name, rights in (
        ("mon.", {"mon": "allow *"}),
        ("client.admin", {"mon": "allow *", "osd": "allow *"}),
        ("osd.0", {"mon": "allow profile osd", "osd": "allow *"}),
        ("client.vm", {"mon": "profile rbd", "osd": "profile rbd"}),
    ):
        caps = [word for pair in rights.items() for word in ("--cap", *pair)]
        host.run("ceph-authtool", keyring, "--gen-key", "--name", name, *caps)
    host.run("ceph-mon", "--mkfs", "--id", "a", "--keyring", keyring)
    host.start("ceph-mon", "ceph-mon", "-f", "--id", "a")
    osd = str(uuid.uuid4())
    host.run("ceph", "osd", "create", osd)
    host.run("ceph-osd", "--mkfs", "--id", "0", "--osd-uuid", osd)
    host.start("ceph-osd", "ceph-osd", "-f", "--id", "0")
    host.run("ceph", "osd", "pool", "create", "vms", "1")
    host.run("rbd", "create", "--size", f"{SIZE_MIB}M", "vms/one")

    key = host.run("ceph-authtool", keyring, "--print-key", "--name", "client.vm")
    _define_secret(host, "<usage type='ceph'><name>lab</name></usage>", key)
    source = """
        <source protocol='rbd' name='vms/one'>
        <host name='127.0.0.1' port='6789'/><host name='127.0.0.1' port='3300'/>
        <auth username='vm'><secret type='ceph' usage='lab'/></auth></source>"""
    address = r"rbd:vms/one:id=vm:mon_host=127.0.0.1\:3300;127.0.0.1\:6789"
    export = ("rbd", "export", "--no-progress", "vms/one")
    return NetworkDisk(host, source, address, f"{address}:key={key}", key, export)
