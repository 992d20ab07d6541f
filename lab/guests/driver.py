# SPDX-License-Identifier: GPL-2.0-or-later
"""The hint device, and its driver for the small guest."""

from dataclasses import dataclass
from pathlib import Path

from lab.guests.kbuild import build_module
from lab.guests.kernel import Kernel, kernel
from lab.host import REPOSITORY
from lab.machines.devices import Wiring

SOURCES = (REPOSITORY / "guest-tools/driver", REPOSITORY / "guest-tools/include")
MODULE_IN_GUEST = "/modules/99-specvm.ko"


def driver_module(target: Kernel) -> Path:
    return build_module(target, *SOURCES)


@dataclass(frozen=True)
class HintDevice:
    """-device specvm-pci. With `driver`, the small guest loads that at each boot."""

    id: str = "hints"
    driver: bool = True
    predictions: bool = False

    def plug(self, wiring: Wiring) -> None:
        more = {"predictions": True} if self.predictions else {}
        wiring.add("-device", {"driver": "specvm-pci", "id": self.id, **more})
        if self.driver:
            wiring.files[MODULE_IN_GUEST] = driver_module(kernel(wiring.kernel_series))
