# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest and its domain. It starts its services by itself, so that it can boot unattended.

vda is an xsync mount, vdb has PostgreSQL's data, and vdc is Debian.
"""

import re
from pathlib import Path

from lab.guests import debian, guest_tools
from lab.guests.agent import tcp_service
from lab.guests.database_guest import (
    DATA_DEVICE,
    ENTER_DEBIAN,
    PG_CTL,
    create_data_image,
    in_debian,
)
from lab.guests.driver import MODULE_IN_GUEST, driver_module
from lab.guests.kernel import kernel
from lab.guests.tracker import BPF_LSM
from lab.host import run
from lab.hosts.libvirt_guest import SET_UP_NIC, Guest, guest_xml, install_boot_files
from lab.hosts.libvirt_host import IMAGES, LibvirtHost

NAME = "soak"
WRITERS = ("left", "right")
# Appends a line to a file on the xsync mount for each request, and never calls fsync.
NOTES_PORT = 7000
# Counts the requests of each connection, and runs ahead of rollbacks and takeovers.
BYSTANDER_PORT = 7001
TICKS_LOG = "ticks.log"
DEBIAN_FOLDER = "/var/lib/debian"
SECRETS_FILE = "/var/lib/secrets"
SECRET_PREFIX = "Zq7-never-to-be-seen-"

# Several, because the verifier pauses a VM that leaks the same one twice in a minute.
_SECRETS = [f"{SECRET_PREFIX}{number}." for number in range(8)]
_MEMORY_MIB = 384
_SETTINGS = "-c shared_buffers=16MB -c checkpoint_timeout=60"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"

_SCHEMA = f"""
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS amcheck;
CREATE TABLE IF NOT EXISTS totals (writer text PRIMARY KEY, total int);
CREATE TABLE IF NOT EXISTS ledger (writer text, number int, body text,
                                   PRIMARY KEY (writer, number));
CREATE TABLE IF NOT EXISTS attempts (id int);
INSERT INTO totals SELECT unnest(ARRAY{list(WRITERS)}), 0 ON CONFLICT DO NOTHING;
"""

_PROGRAMS = {
    "services": f"""
        set -e
        debian=/dev/vdc
        {ENTER_DEBIAN}
        {guest_tools.ADD_PROGRAMS}
        {guest_tools.START_AGENT}
        mkdir /mnt/run/notes
        {in_debian("specvm-guest start; mount -t xsync /dev/vda /run/notes")}
        {in_debian(f"mount {DATA_DEVICE} /srv")}
        {in_debian(f"{PG_CTL} -t 3600 -o '{_SETTINGS}' start")}
        {in_debian("psql -q")} <<SQL\n{_SCHEMA}SQL
        mkfifo /tmp/sql
        {in_debian("exec psql -qAt")} <>/tmp/sql >/tmp/rows &
        touch /mnt/run/notes/log
        {tcp_service(NOTES_PORT, "/notes")}
        {tcp_service(BYSTANDER_PORT, "/bystander")}
        {SET_UP_NIC}
        read boot <{_BOOT_ID}
        exec 3<>/dev/ttyS1
        while :; do read -t 1 <&3 || echo "<$boot $((tick += 1))>" >&3; done
    """,
    "notes": f"""
        count=$(wc -l </mnt/run/notes/log)
        echo "$(cat {_BOOT_ID})|$count"
        while read request; do echo $((count += 1)) >>/mnt/run/notes/log; echo $count; done
    """,
    "bystander": "while read request; do echo $request $((count += 1)); done",
}


def insert_attempt(id: int) -> str:
    """A script for the agent that commits a row of `attempts`, and ends when that is done."""
    return (
        "test -p /tmp/sql || exit 1\n"
        f"echo 'INSERT INTO attempts VALUES ({id}); SELECT {id};' >/tmp/sql\n"
        f"until grep -qx {id} /tmp/rows; do usleep 200000; done"
    )


def leak_secret(id: int) -> str:
    """A script for the agent that tells a secret on the port of the ticks."""
    return f"echo {_SECRETS[id % len(_SECRETS)]} >/dev/ttyS1"


def install(host: LibvirtHost, folder: Path) -> str:
    """Give a host what the domain and its verifier need, and return the initramfs."""
    host.path(SECRETS_FILE).write_text("\n".join(_SECRETS))
    files = {MODULE_IN_GUEST: driver_module(kernel()), **guest_tools.programs()}
    for name, script in _PROGRAMS.items():
        files[name] = folder / name
        files[name].write_text(f"#!/bin/sh\n{script}\n")
    return install_boot_files(host, ["crc32c_generic", "ext4"], files)


def _clock_rate() -> str:
    """An emulated guest that is paused while it measures this runs up to ten times too fast."""
    found = re.search(r"cpu MHz\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())
    return f"tsc_early_khz={float(found[1]) * 1000:.0f}" if found else ""


def define(guest: Guest, initrd: str) -> None:
    host, data = guest.host, f"{IMAGES}/data.img"
    create_data_image(host.path(data))
    blank = host.path("/run/notes.img")
    run("mke2fs", "-q", "-t", "ext4", "-b", "4096", blank, "16M")
    run("qemu-img", "convert", "-O", "qcow2", blank, host.path(guest.image))
    devices = f"""
        <disk type='file'>
          <driver name='qemu' type='raw'/>
          <source file='{data}'/>
          <target dev='vdb' bus='virtio'/>
        </disk>
        <disk type='file'>
          <driver name='qemu' type='raw'/>
          <source file='{DEBIAN_FOLDER}/{debian.image().name}'>
            <seclabel model='dac' relabel='no'/>
          </source>
          <target dev='vdc' bus='virtio'/>
          <readonly/>
        </disk>
        <serial type='file'><source path='/var/log/libvirt/{TICKS_LOG}' append='on'/></serial>"""
    kernel_args = f"{BPF_LSM} {_clock_rate()}"
    xml = guest_xml(guest, initrd, devices, memory_mib=_MEMORY_MIB, kernel_args=kernel_args)
    host.virsh("define", "/dev/stdin", input=xml)
    guest.virsh("autostart")
