# SPDX-License-Identifier: GPL-2.0-or-later
"""What the user chooses about a VM, and what it keeps from one start to the next."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from specvm.units import format_size

_LEAST_MEMORY = 256 << 20
_MOST_CPUS = 255
_LARGEST_DISK = 64 << 40
_LONGEST_NAME = 63


@dataclass(frozen=True)
class Forward:
    """From a port of the host's loopback to one of the guest."""

    protocol: str
    host: int
    guest: int

    @classmethod
    def parse(cls, text: str) -> Self:
        pattern = r"(?:(?:127\.0\.0\.1|localhost):)?(\d{1,5})(?::(\d{1,5}))?(?:/(tcp|udp))?"
        found = re.fullmatch(pattern, text.strip().lower())
        ports = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not found or not all(0 < port < 65536 for port in ports):
            raise ValueError(
                f"{text!r} is not a pair of ports. Write the host's and then the guest's, like "
                "8080:80 or 5353:53/udp. They listen on 127.0.0.1 only"
            )
        return cls(found[3] or "tcp", *ports)


@dataclass(frozen=True)
class Settings:
    """Sizes are in bytes."""

    memory: int = 2 << 30
    cpus: int = 2
    disk_size: int = 20 << 30
    forward: tuple[Forward, ...] = ()
    uefi: bool = False
    offline: bool = False

    def __post_init__(self) -> None:
        most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if not _LEAST_MEMORY <= self.memory <= max(most, Settings.memory):
            raise ValueError(
                f"{format_size(self.memory)} of memory will not do. Give from "
                f"{format_size(_LEAST_MEMORY)} to this host's {format_size(most)}, like 2G"
            )
        if not 1 <= self.cpus <= _MOST_CPUS:
            raise ValueError(f"a VM has 1 to {_MOST_CPUS} CPUs, not {self.cpus}")
        if self.disk_size > _LARGEST_DISK:
            raise ValueError(f"a disk has {format_size(_LARGEST_DISK)} at most")
        if len({(each.protocol, each.host) for each in self.forward}) < len(self.forward):
            raise ValueError("a port of the host is forwarded twice. Give each once")


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"{name!r} will not do as a name. Use up to {_LONGEST_NAME} ASCII letters, digits "
            "and . _ -, and start with a letter or digit"
        )
    return name


def default_name(image: str | os.PathLike[str]) -> str:
    words = re.sub(r"[^A-Za-z0-9._-]+", "-", Path(image).stem)
    return words.strip("._-")[:_LONGEST_NAME] or "vm"
