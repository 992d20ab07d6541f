# SPDX-License-Identifier: GPL-2.0-or-later
"""specvm-guest for the small guest: `Tracker` among its devices, then 'specvm-guest start'."""

import functools
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from lab.cache import cached
from lab.host import REPOSITORY, run
from lab.machines.devices import Wiring

# For Machine.kernel_args. It is in Debian's default, which the lab trims.
BPF_LSM = "lsm=capability,bpf"

_TOOLS = REPOSITORY / "guest-tools"
_OPTIONS = ("-Dprefer_static=true", "-Dc_link_args=-static -s", "-Dwerror=true", "-Doptimization=2")


@functools.cache
def guest_command() -> Path:
    """Linked statically, so that it runs in any guest."""
    patterns = (
        "meson.build",
        "agent/list.*",
        "cli/*.[ch]",
        "include/*.h",
        "lib/*.[ch]",
        "tracker/**/*",
    )
    sources = sorted(path for each in patterns for path in _TOOLS.glob(each) if path.is_file())

    def build(folder: Path) -> None:
        run(Path(sys.executable).with_name("meson"), "setup", *_OPTIONS, folder / "obj", _TOOLS)
        run("ninja", "-C", folder / "obj", "cli/specvm-guest")
        (folder / "obj/cli/specvm-guest").rename(folder / "specvm-guest")
        shutil.rmtree(folder / "obj")

    return cached("specvm-guest", [*_OPTIONS, *sources], build) / "specvm-guest"


@dataclass(frozen=True)
class Tracker:
    """Adds /bin/specvm-guest. With `start`, the tracker runs once the guest has booted."""

    start: bool = True

    def plug(self, wiring: Wiring) -> None:
        wiring.files["/bin/specvm-guest"] = guest_command()
        if self.start:
            wiring.setup.append("specvm-guest start")
