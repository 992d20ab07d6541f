# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's own qemu-guest-agent, for the small guest.

machine = Machine(devices=[QemuGa()], files=qemu_ga_files(), speculation={"allow": [...]})
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from lab.cache import cached
from lab.host import REPOSITORY, run
from lab.machines.devices import Wiring, escape
from lab.packages import unpacked

PORT_NAME = "org.qemu.guest_agent.0"

# A script for the guest. It has no udev to give the port its name.
START_QEMU_GA = f"""
    mkdir -p /run
    until port=$(grep -l {PORT_NAME} /sys/class/virtio-ports/*/name); do sleep 0.1; done
    port=/dev/$(basename "$(dirname "$port")")
    qemu-ga --path "$port" --statedir /run </dev/null >/run/qemu-ga.log 2>&1 &
"""
_AWAIT_QEMU_GA = "until ls -l /proc/$!/fd | grep -q vport; do sleep 0.05; done"


@functools.cache
def qemu_ga_files() -> dict[str, Path]:
    """The agent, and the host's libraries that it needs, by their paths in the guest."""
    binary = unpacked("qemu-guest-agent") / "usr/sbin/qemu-ga"
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", binary))
    return {"/bin/qemu-ga": binary} | {library: Path(library) for library in libraries}


def files_that_start_qemu_ga() -> dict[str, Path]:
    """The same, and an init that starts it at each boot."""
    init = (REPOSITORY / "lab/programs/agent/init").read_text()
    script = init.replace("\nwait\n", f"\n{START_QEMU_GA}\nwait\n")

    def write(folder: Path) -> None:
        (folder / "init").write_text(script)

    return qemu_ga_files() | {"init": cached("qemu-ga-init", [script], write) / "init"}


@dataclass(frozen=True)
class QemuGa:
    """The agent's port, on a socket that the lab leaves to `VM.run`."""

    id: str = "qga"

    def plug(self, wiring: Wiring) -> None:
        path = escape(wiring.folder / f"{self.id}.sock")
        wiring.args += ["-chardev", f"socket,id={self.id},path={path},server=on,wait=off"]
        wiring.add("-device", {"driver": "virtserialport", "chardev": self.id, "name": PORT_NAME})
        wiring.setup.append(START_QEMU_GA + _AWAIT_QEMU_GA)
