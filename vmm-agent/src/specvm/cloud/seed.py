# SPDX-License-Identifier: GPL-2.0-or-later
"""What cloud-init finds on the seed, a disk for its data source NoCloud.

With that disk present, cloud-init asks no metadata service. Nothing here needs a network.
"""

import json
import re
from pathlib import Path

from specvm.cloud import iso
from specvm.cloud.login import Keys
from specvm.guest.port import PORT_NAME

MAC_ADDRESS = "52:54:00:12:34:56"

_AGENT = "/usr/local/lib/specvm-qga.py"
# After cloud-config, which sets up apt. cloud-final would make a cycle with multi-user.target.
_UNIT = f"""\
[Unit]
Description=specvm's stand-in for qemu-guest-agent
ConditionPathExists=!/usr/sbin/qemu-ga
After=cloud-config.service ssh.service
StartLimitIntervalSec=0

[Service]
ExecStart=/usr/bin/python3 -I -X utf8 {_AGENT} /dev/virtio-ports/{PORT_NAME}
User=root
Restart=always
RestartSec=1
KillMode=process
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""
# At every boot, so that the agent is mended if need be, and is upgraded with specvm.
_INSTALL = f"""\
put() {{ printf %s "$2" | cmp -s - "$1" || printf %s "$2" >"$1"; }}
put {_AGENT} "$1"
put /etc/systemd/system/specvm-qga.service "$2"
systemctl --quiet is-enabled specvm-qga.service || systemctl --quiet enable specvm-qga.service
systemctl --no-block start specvm-qga.service
"""
# QEMU's user network. Not by DHCP, which a speculation holds: a reboot in one would wait for it.
_NETWORK = {
    "version": 1,
    "config": [
        {
            "type": "physical",
            "name": "eth0",
            "mac_address": MAC_ADDRESS,
            "accept-ra": False,
            "subnets": [
                {
                    "type": "static",
                    "address": "10.0.2.15/24",
                    "gateway": "10.0.2.2",
                    "dns_nameservers": ["10.0.2.3"],
                }
            ],
        }
    ],
}


def seed(id: str, name: str, keys: Keys) -> bytes:
    """The files are JSON, which is YAML too, and in which text stays text."""
    agent = Path(__file__).with_name("qga.py").read_text()
    user_data = {
        "bootcmd": [["sh", "-ec", _INSTALL, "specvm", agent, _UNIT]],
        "manage_etc_hosts": "localhost",
        "locale": False,  # generating one is slow under TCG
        "disable_root": False,
        "ssh_pwauth": False,
        "ssh_authorized_keys": [keys.client_public],
        "ssh_keys": {"ed25519_private": keys.host_private, "ed25519_public": keys.host_public},
    }
    meta_data = {"instance-id": id, "local-hostname": re.sub(r"[._]", "-", name).rstrip("-")}
    files = {
        "user-data": f"#cloud-config\n{json.dumps(user_data)}\n",
        "meta-data": json.dumps(meta_data),
        "network-config": json.dumps(_NETWORK),
    }
    return iso.volume("cidata", {name: text.encode() for name, text in files.items()})
