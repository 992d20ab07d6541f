# SPDX-License-Identifier: GPL-2.0-or-later
"""Devices that the small guest sets up by itself, so that they work again after a reboot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.cache import cached
from lab.machines.devices import Device, Wiring


@dataclass(frozen=True)
class EachBoot:
    """The scripts `before` and `after` run around the devices' own set-up."""

    devices: Sequence[Device]
    before: str = ""
    after: str = ""

    def plug(self, wiring: Wiring) -> None:
        others = len(wiring.setup)
        for device in self.devices:
            device.plug(wiring)
        lines = ["#!/bin/sh", self.before, *wiring.setup[others:], self.after, "touch /is-up"]

        def write(folder: Path) -> None:
            (folder / "services").write_text("\n".join(lines))

        wiring.files["/services"] = cached("services", lines, write) / "services"
        wiring.setup[others:] = ["until [ -e /is-up ]; do sleep 0.05; done"]
