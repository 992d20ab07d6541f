# SPDX-License-Identifier: GPL-2.0-or-later
"""Our labels, under Debian's SELinux policy in the nested host.

failover/test_protect_files.py has libvirt's half, on a kernel without SELinux.
"""

from pathlib import Path

import pytest

from lab.hosts.nested import nested_host
from lab.hosts.selinux import debian_policy


@pytest.mark.long
@pytest.mark.root
@pytest.mark.own_host
@pytest.mark.timeout(3600)
def test_policy_lets_a_confined_standby_work():
    policy = debian_policy()
    with nested_host(selinux=True, cpus=1) as host:
        host.run("mount", "-t", "selinuxfs", "selinuxfs", "/sys/fs/selinux")
        host.run("dd", f"if={policy}", "of=/sys/fs/selinux/load", "bs=16M", "iflag=fullblock")
        host.pytest(str(Path(__file__).with_name("under_selinux.py")), timeout=3000)
