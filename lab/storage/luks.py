# SPDX-License-Identifier: GPL-2.0-or-later
"""Encrypted images.

Our own QEMU makes them: the qemu-img of Debian 12 fails now and then on a fast CPU, where its
trial run of the key derivation ends before the clock has ticked.
"""

import shutil
from pathlib import Path
from typing import Literal

from lab.cache import cached
from lab.host import LabError, wait_for
from lab.machines.devices import Args, escape
from lab.machines.machine import Machine
from lab.machines.vm import start


def secret_object(passphrase: str) -> list[str]:
    """For QEMU and its tools. Its id is "key"."""
    return ["--object", f"secret,id=key,data={escape(passphrase)}"]


def create_encrypted_image(
    path: Path, size_mib: int, format: Literal["luks", "qcow2"], passphrase: str
) -> Path:
    """Making one takes seconds, so those with the same arguments are copies, with one key."""
    inputs = [str(size_mib), format, passphrase]
    made = cached("luks", inputs, lambda to: _create(to / "image", size_mib, format, passphrase))
    shutil.copyfile(made / "image", path)
    return path


def _create(path: Path, size_mib: int, format: str, passphrase: str) -> None:
    key = {"key-secret": "key", "iter-time": 10}
    encryption = key if format == "luks" else {"encrypt": {"format": "luks", **key}}
    options = {"driver": format, "file": "file", "size": size_mib << 20, **encryption}
    path.write_bytes(b"")
    file = ["-blockdev", f"driver=file,node-name=file,filename={escape(path)}"]
    arguments = Args([*secret_object(passphrase), *file, "-S"])
    with start(Machine(devices=[arguments], speculation=None)) as vm:
        vm.qmp("blockdev-create", {"job-id": "create", "options": options})
        wait_for(lambda: vm.qmp("query-jobs")[0]["status"] == "concluded", "the image")
        if error := vm.qmp("query-jobs")[0].get("error"):
            raise LabError(f"cannot create {path}: {error}")
        vm.quit()
