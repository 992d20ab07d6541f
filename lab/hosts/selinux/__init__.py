# SPDX-License-Identifier: GPL-2.0-or-later
"""SELinux in two halves: libvirt's real driver on a kernel without it (see stand-in.c), and
Debian's real policy for the nested host's kernel.
"""

import bz2
import os
from pathlib import Path

from lab.cache import cached
from lab.host import run
from lab.hosts.libvirt_host import LibvirtHost
from lab.packages import unpacked

_SOURCE = Path(__file__).with_name("stand-in.c")
_POLICY = {
    "config": "SELINUX=enforcing\nSELINUXTYPE=lab\n",
    "lab/contexts/virtual_domain_context": "system_u:system_r:svirt_t:s0\n" * 2,
    "lab/contexts/virtual_image_context": "system_u:object_r:svirt_image_t:s0\n"
    "system_u:object_r:virt_content_t:s0\n",
    "lab/contexts/files/file_contexts": "/.* system_u:object_r:virt_image_t:s0\n",
}


def switch_to_selinux(host: LibvirtHost) -> None:
    """Until its libvirtd next restarts."""

    def build(folder: Path) -> None:
        run("gcc", "-shared", "-fPIC", "-o", folder / "stand-in.so", _SOURCE)

    library = cached("selinux-stand-in", [_SOURCE], build) / "stand-in.so"
    for name, text in _POLICY.items():
        path = host.path(f"/etc/selinux/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    settings = host.path("/etc/libvirt/qemu.conf")
    settings.write_text(settings.read_text().replace('driver = "none"', 'driver = "selinux"'))
    host.stop_libvirtd()
    host.start_libvirtd("env", f"LD_PRELOAD={library}")


def debian_policy() -> Path:
    """With all its modules, as the kernel loads it."""
    package, tools = unpacked("selinux-policy-default"), unpacked("semodule-utils") / "usr/bin"

    def build(folder: Path) -> None:
        for packed in package.glob("usr/share/selinux/default/*.pp.bz2"):
            (folder / packed.stem).write_bytes(bz2.decompress(packed.read_bytes()))
        modules = sorted(folder.glob("*.pp"), key=lambda path: (path.stem != "base", path))
        run(tools / "semodule_link", "-o", folder / "linked", *modules)
        run(tools / "semodule_expand", "-a", folder / "linked", folder / "policy")
        for each in (*modules, folder / "linked"):
            each.unlink()

    return cached("selinux-policy", [package.name], build) / "policy"


def label_of(path: Path) -> str | None:
    if "security.selinux" not in os.listxattr(path):
        return None
    return os.getxattr(path, "security.selinux").rstrip(b"\0").decode()
