# SPDX-License-Identifier: GPL-2.0-or-later
"""kvm-module/ and its selftest, built for the lab's guests. It is never loaded here."""

from pathlib import Path

from lab.guests.initramfs import static_program
from lab.guests.kbuild import build_module
from lab.guests.kernel import Kernel
from lab.host import REPOSITORY

SOURCE = REPOSITORY / "kvm-module"
IN_GUEST = "/specvm-cow.ko"


def host_module(kernel: Kernel, source: Path = SOURCE) -> Path:
    return build_module(kernel, source)


def selftest() -> Path:
    return static_program("selftest", SOURCE / "selftest")
