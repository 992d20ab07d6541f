# SPDX-License-Identifier: GPL-2.0-or-later
"""The guests' kernels: Debian's stock Linux, by default 6.12, and its modules."""

import functools
import lzma
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lab.guests import backports
from lab.host import LabError
from lab.packages import package_fields, unpacked

DEFAULT_SERIES = "6.12"
NEWEST = "newest"  # in place of a series; only for tests marked "long"

# Debian 12 has 6.12 beside its own 6.1; in Debian 13 it is the default.
_METAPACKAGES = ("linux-image-6.12-amd64", "linux-image-amd64")
_SIGNATURE_END = b"~Module signature appended~\n"


@dataclass(frozen=True)
class Kernel:
    release: str
    image: Path
    modules: Path  # as /lib/modules/RELEASE, without depmod's files
    is_backport: bool

    def load_order(self, names: Iterable[str]) -> dict[str, bytes]:
        """The named modules, each after those that it needs, ready for insmod."""
        files = {_module_name(path.name): path for path in self.modules.rglob("*.ko*")}
        built_in = (self.modules / "modules.builtin").read_text().split()
        present = {_module_name(Path(path).name) for path in built_in}
        if self.is_backport:
            present.add("crc32c_generic")  # ext4 has a library in its place
        ordered: dict[str, bytes] = {}

        def add(name: str) -> None:
            if name in ordered or name in present:
                return
            if name not in files:
                raise LabError(f"Linux {self.release} has no module {name}")
            module = _read_module(files[name])
            needs = re.search(rb"\0depends=([\w,-]+)\0", module)
            for needed in needs[1].decode().split(",") if needs else ():
                add(_module_name(needed))
            ordered[name] = module

        for name in names:
            add(_module_name(name))
        return ordered


@functools.cache
def _packages() -> dict[str, str]:
    depends = filter(None, (package_fields(name).get("Depends") for name in _METAPACKAGES))
    names = [each.split()[0] for each in depends]
    return {".".join(name.removeprefix("linux-image-").split(".")[:2]): name for name in names}


def available_series() -> list[str]:
    """Those that the host's Debian has, such as "6.12" and "6.1"."""
    return list(_packages())


@functools.cache
def kernel(series: str = DEFAULT_SERIES) -> Kernel:
    if series != NEWEST and series not in _packages():
        raise LabError(f"apt knows no Linux {series}. Run 'apt-get update'.")
    root = backports.root() if series == NEWEST else unpacked(_packages()[series])
    (built_in,) = root.glob("**/modules.builtin")
    modules = built_in.parent
    (image,) = (*root.glob("boot/vmlinuz-*"), *modules.glob("vmlinuz"))
    return Kernel(modules.name, image, modules, is_backport=series == NEWEST)


def _module_name(file_name: str) -> str:
    return file_name.split(".")[0].replace("-", "_")


def _read_module(path: Path) -> bytes:
    """Unpacking a module and checking its signature are slow in an emulated guest."""
    module = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    if module.endswith(_SIGNATURE_END):
        module = module.removesuffix(_SIGNATURE_END)
        (signature_size,) = struct.unpack(">8xI", module[-12:])
        module = module[: -12 - signature_size]
    return module
