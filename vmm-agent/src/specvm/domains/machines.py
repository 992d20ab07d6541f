# SPDX-License-Identifier: GPL-2.0-or-later
"""The machine types of our QEMU, and which of them is most like one that it lacks.

The nearest keeps the hardware that the guest knows. With the newest, Windows may take its NICs
for new ones and forget their addresses.
"""

import re

# Oldest first.
VERSIONS = (
    *("2.4", "2.5", "2.6", "2.7", "2.8", "2.9", "2.10", "2.11", "2.12", "3.0", "3.1"),
    *(f"{major}.{minor}" for major in range(4, 10) for minor in range(3)),
    "10.0",
)
KNOWN = frozenset(
    ["pc", "q35", "pc-q35-4.0.1"]
    + [f"pc-{chipset}-{version}" for chipset in ("i440fx", "q35") for version in VERSIONS]
)
WITHOUT_GENERATION_ID = "-2.4"

# From which release on RHEL's types rest on which of QEMU's.
_RHEL = {
    "0": "2.6",
    "7.4": "2.9",
    "7.5": "2.10",
    "7.6": "2.12",
    "8.0": "3.1",
    "8.2": "4.2",
    "8.4": "5.2",
    "8.5": "6.0",
    "8.6": "6.2",
    "9.2": "7.2",
    "9.4": "8.2",
    "9.6": "9.1",
    "10.2": VERSIONS[-1],
}
_UBUNTU = {
    "trusty": "2.0",
    "xenial": "2.5",
    "bionic": "2.11",
    "focal": "4.2",
    "jammy": "6.2",
    "noble": "8.2",
}
_OLDEST_CHOICE = "2.6"
_PC = re.compile(r"pc-.*|rhel\d.*|ubuntu(-q35)?")


def nearest(machine: str) -> str | None:
    """None if it is no PC with PCI."""
    if machine in KNOWN:
        return machine
    if not _PC.fullmatch(machine):
        return None
    version = next((_UBUNTU[word] for word in machine.split("-") if word in _UBUNTU), VERSIONS[-1])
    if found := re.search(r"(rhel|-)(\d{1,4}\.\d{1,4})", machine):
        version = _RHEL[_latest(list(_RHEL), found[2])] if found[1] == "rhel" else found[2]
    version = _latest(list(VERSIONS[VERSIONS.index(_OLDEST_CHOICE) :]), version)
    return f"pc-{'q35' if 'q35' in machine else 'i440fx'}-{version}"


def _latest(versions: list[str], limit: str) -> str:
    """The last one up to `limit`, or else the first."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")]

    return [versions[0], *(each for each in versions if numbers(each) <= numbers(limit))][-1]
